"""Losses and replies from the run's own model, with its adapter and without."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch

from gemma4_ft.conversation import Json
from gemma4_ft.encode.masks import MarkedStep
from gemma4_ft.encode.tree import build_tree
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint, free_memory
from gemma4_ft.engine.plan.passes import plan_step
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.evaluate.cases import Cases
from gemma4_ft.format.options import Author
from gemma4_ft.generate.decoding import Generator
from gemma4_ft.generate.replies import Reply, read_reply
from gemma4_ft.model.served import Served
from gemma4_ft.model.structure import base_model
from gemma4_ft.model.tuned import load_tuned
from gemma4_ft.recipe.memory_options import MemoryOptions

_TOGETHER = 64  # conversations in one plan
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
    for name in ("base", "tuned") if base else ("tuned",):
        try:
            with model.disable_adapter() if name == "base" else nullcontext():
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
    device = base_model(model).lm_head.weight.device
    footprint, longest = Footprint(model, device.type), max(s.size.length for steps in conversations for s in steps)
    memory = footprint.plan(free_memory(device), longest, MemoryOptions(token_budget=_BUDGET))
    layout, losses = make_layout(footprint, memory), {}
    for author in (Author.THOUGHT, Author.ANSWER, Author.CALL):
        trees = [build_tree([_only(step, author) for step in steps]) for steps in conversations]
        trees, total, tokens = [tree for tree in trees if tree.trained.any()], 0.0, 0
        for start in range(0, len(trees), _TOGETHER):
            plan = plan_step(trees[start : start + _TOGETHER], layout)
            total, tokens = total + float(Engine().loss(model, plan)), tokens + plan.weight
        if tokens:
            losses[author.name.lower()] = {"loss": total / tokens, "tokens": tokens}
    return losses


def _only(step: MarkedStep, author: Author) -> MarkedStep:
    first = len(step.spans) - step.completion_spans
    return replace(step, trained=[n >= first and span.author is author for n, span in enumerate(step.spans)])
