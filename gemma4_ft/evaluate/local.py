"""Losses and replies from the run's own model, with its adapter and without."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import torch

from gemma4_ft.conversation import Json
from gemma4_ft.encode.masks import MarkedStep
from gemma4_ft.encode.tree import build_tree
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.evaluate.cases import Cases
from gemma4_ft.format.options import Author
from gemma4_ft.generate.decoding import Generator
from gemma4_ft.generate.replies import Reply, read_reply
from gemma4_ft.model.device import Device
from gemma4_ft.model.served import Served
from gemma4_ft.model.structure import base_model
from gemma4_ft.model.tuned import load_tuned
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.train.supervised import token_weights

_TOGETHER = 64  # conversations in one plan
_WRITTEN = (Author.THOUGHT, Author.ANSWER, Author.CALL)
_BUDGET = 2048  # tokens in one pass


def run_models(
    served: Served,
    cases: Cases,
    limits: list[int],
    *,
    base: bool,
    quantize: bool | None,
    batch_size: int,
    on_done: Callable[[], object],
) -> Iterator[tuple[str, list[Reply], dict[str, Json]]]:
    """The name, replies and losses of each model."""
    model, tokenizer = load_tuned(served, quantize), served.checkpoint.tokenizer
    prompts = [case.prompt for case in cases.steps]
    names = ["base"] if base or served.adapter is None else []
    names += ["tuned"] if served.adapter else []
    for name in names:
        try:
            with model.disable_adapter() if name == "base" and served.adapter else nullcontext():
                losses = losses_by_kind(model, cases.trained)
                completions = Generator(model, tokenizer, batch_size=batch_size).complete(prompts, limits, on_done)
        except torch.OutOfMemoryError as error:
            raise Gemma4Error("The device ran out of memory. Lower --batch-size, or pass --quantize.") from error
        replies = [
            read_reply(tokenizer.decode(ids), case.style.thinking, case.thought_opened)
            for case, ids in zip(cases.steps, completions, strict=True)
        ]
        yield name, replies, losses


def losses_by_kind(model: Any, conversations: list[list[MarkedStep]]) -> dict[str, Json]:
    """The mean loss of each kind of token that the model writes, whether the run trained it or not."""
    device = Device.of(base_model(model).lm_head.weight.device)
    config, dtype = base_model(model).config.text_config, base_model(model).lm_head.weight.dtype
    paths = FastPaths.best(device, config, dtype, compile=False)  # compiling would take longer than scoring
    longest = max(step.size.length for steps in conversations for step in steps)
    memory = Footprint(model, device, paths).plan(device.free_memory(), longest, MemoryOptions(token_budget=_BUDGET))
    engine, layout = Engine(model, device, paths), make_layout(model, memory.budget, memory.carry)

    totals, tokens = np.zeros((2, len(Author)))
    for together in batched(conversations, _TOGETHER):
        trees = [build_tree([_all_written(step) for step in steps]) for steps in together]
        authors = np.concatenate([tree.trained[tree.trained > 0] for tree in trees])
        log_probs = engine.log_probs(plan_batch(trees, layout)).cpu().numpy()
        weights = token_weights(trees)
        totals -= np.bincount(authors, weights * log_probs, len(Author))
        tokens += np.bincount(authors, weights, len(Author))
    return {
        author.name.lower(): {"loss": float(totals[author] / tokens[author]), "tokens": round(tokens[author])}
        for author in _WRITTEN
        if tokens[author]
    }


def _all_written(step: MarkedStep) -> MarkedStep:
    """The same step, with all that the model writes marked as trained."""
    first = len(step.spans) - step.completion_spans
    return replace(step, trained=[n >= first and span.author in _WRITTEN for n, span in enumerate(step.spans)])
