"""Score models side by side on held-out steps."""

__lazy_modules__ = ["gemma4_ft.evaluate.local"]

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gemma4_ft.conversation import Conversation, Json
from gemma4_ft.encode.tokenizer import Tokenizer
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.evaluate.cases import Case, Cases, load_cases
from gemma4_ft.evaluate.local import run_models
from gemma4_ft.evaluate.scoring import Verdict, judge, lengths, share
from gemma4_ft.format.control import spell
from gemma4_ft.format.render import render_steps, text_of
from gemma4_ft.generate.client import Server
from gemma4_ft.generate.replies import Reply
from gemma4_ft.model.served import Served, open_model
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.run import Run

_LEAST_LIMIT, _WORST, _SHOWN_PROMPT = 512, 25, 300  # tokens, steps, tokens


@dataclass
class Column:
    """One model's reply to each step. A server tells no losses."""

    cases: list[Case]
    replies: list[Reply]
    losses: dict[str, Json] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.verdicts = [judge(reply, case.expected) for case, reply in zip(self.cases, self.replies, strict=True)]

    def to_json(self, tokenizer: Tokenizer) -> dict[str, Json]:
        numbers = [case.conversation for case in self.cases]
        pairs = list(zip(self.cases, self.replies, strict=True))
        outcomes = dict(zip(Verdict._fields, zip(*self.verdicts, strict=True), strict=True))
        outcomes["stray_channel"] = tuple(not good for good in outcomes.pop("no_stray_channel"))
        outcomes["prompt_differs"] = tuple(case.differs_from(reply.prompt_tokens) for case, reply in pairs)
        thoughts = [len(tokenizer.ids(reply.thought)) for case, reply in pairs if case.style.thinking]
        return {
            "loss": self.losses,
            **{name: share(zip(numbers, values, strict=True)) for name, values in outcomes.items()},
            "thought_tokens": lengths(thoughts),
        }


@dataclass
class Evaluation:
    """`models` are `base` and `tuned`, or a server's. The last is the one whose worst steps are shown."""

    served: Served
    cases: Cases
    models: dict[str, Column]

    def to_json(self) -> dict[str, Json]:
        tokenizer, steps = self.served.checkpoint.tokenizer, self.cases.steps
        thoughts = [len(tokenizer.ids(case.expected.thought.strip())) for case in steps if case.style.thinking]
        return {
            "conversations": len(self.cases.trained),
            "steps": len(steps),
            "trained_steps_left_out": self.cases.trained_on,
            "expected_thought_tokens": lengths(thoughts),
            "models": {name: column.to_json(tokenizer) for name, column in self.models.items()},
            "warnings": list(self._warnings()),
            "worst": [self._example(number) for number in self._worst()],
        }

    def _worst(self) -> list[int]:
        *_, last = self.models.values()
        faults = [[outcome is False for outcome in verdict] for verdict in last.verdicts]
        faulty = [number for number, each in enumerate(faults) if any(each)]
        return sorted(faulty, key=faults.__getitem__, reverse=True)[:_WORST]  # a verdict has its gravest fault first

    def _example(self, number: int) -> dict[str, Json]:
        case = self.cases.steps[number]
        *_, step = render_steps(Conversation([*case.before.messages, case.expected], case.before.tools), case.style)
        prompt = spell(self.served.checkpoint.tokenizer.decode(case.prompt[-_SHOWN_PROMPT:]))
        replies = {
            name: {
                "text": column.replies[number].failure or column.replies[number].text,
                "failed": [key for key, good in column.verdicts[number]._asdict().items() if good is False],
            }
            for name, column in self.models.items()
        }
        if len(case.prompt) > _SHOWN_PROMPT:
            prompt = "…" + prompt
        return {"place": case.place, "prompt": prompt, "expected": text_of(step.completion), "replies": replies}

    def _warnings(self) -> Iterator[str]:
        if count := self.cases.trained_on:
            yield f"Steps that the model was trained on are left out: {count:,}."
        if self.cases.training_unknown:
            yield "The run's training data is gone or has changed, so steps that it was trained on may be scored."
        if count := self.cases.with_media:
            yield f"Records with images or audio are left out, as eval scores text only: {count:,}."
        if count := self.cases.summary.statuses["rejected"] + self.cases.summary.statuses["dropped"]:
            yield f"Records that cannot be used are left out: {count:,}. `gemma4-ft validate` tells why."
        for name, column in self.models.items():
            pairs = list(zip(self.cases.steps, column.replies, strict=True))
            if failures := [reply.failure for reply in column.replies if reply.failure]:
                yield f"Requests to {name} failed and count as wrong: {len(failures):,}. {failures[0]}"
            for case, reply in pairs:
                if case.differs_from(reply.prompt_tokens):
                    yield (
                        f"{name} is not prompted as in training. At {case.place} the server counts"
                        f" {reply.prompt_tokens:,} tokens and we count {len(case.prompt):,}. See the model card."
                    )
                    break
        for (first, a), (second, b) in combinations(self.models.items(), 2):
            if [reply.text for reply in a.replies] == [reply.text for reply in b.replies]:
                yield f"{first} and {second} wrote the same in every step. The adapter may have no effect."


def evaluate_run(
    run: Served | Run | str | Path,
    data: Any = None,
    *,
    server: str | None = None,
    served_models: Sequence[str] = (),
    base: bool = True,
    model: str | Path | None = None,
    quantize: bool | None = None,
    format: dict[str, Json] | None = None,
    reading: ReadOptions | None = None,
    limit: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    skip_invalid: bool = False,
    include_trained: bool = False,
    progress: bool = False,
) -> Evaluation:
    """Generate every step of `data` greedily from its true history. Without `data`, use the rows the run held out.

    With `server`, its models are scored in place of the local ones. `format` overrules the run's format options, and
    `limit` counts conversations. Steps that the model was trained on are left out, unless `include_trained`.
    """
    if served_models and server is None:
        raise UsageError("--served-model names a model of a server. Add --server URL.")
    served = open_model(run, model)
    client = None if server is None else Server(server, served.thinking)
    if client:
        names = list(served_models) or [client.only_model()]
    elif served.adapter is None:
        names = ["base"]
    else:
        names = ["base", "tuned"] if base else ["tuned"]
    cases = load_cases(served, data, reading, format, limit, skip_invalid, include_trained)
    limits = [max_new_tokens or max(2 * case.expected_tokens, _LEAST_LIMIT) for case in cases.steps]
    with tqdm(total=len(names) * len(limits), unit="step", leave=False, disable=None if progress else True) as bar:
        if client:
            ask = partial(_ask, client, cases.steps, limits, batch_size or 4, bar.update)
            return Evaluation(served, cases, {name: Column(cases.steps, ask(name)) for name in names})

        served.check_weights()
        results = run_models(
            served, cases, limits, base=base, quantize=quantize, batch_size=batch_size or 64, on_done=bar.update
        )
        columns = {name: Column(cases.steps, replies, losses) for name, replies, losses in results}
    return Evaluation(served, cases, columns)


def _ask(
    server: Server, steps: list[Case], limits: list[int], at_once: int, on_done: Callable[[], object], model: str
) -> list[Reply]:
    def ask(case: Case, limit: int) -> Reply:
        return server.reply(model, case.before, case.style.thinking, limit)

    replies = []
    with ThreadPoolExecutor(at_once) as pool:
        for reply in pool.map(ask, steps, limits):
            replies.append(reply)
            on_done()
    if all(reply.failure for reply in replies):
        raise Gemma4Error(f"{replies[0].failure}\nIt refused every request. Start it by the model card's command.")
    return replies
