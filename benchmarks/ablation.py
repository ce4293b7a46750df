"""One optimisation at a time, on E2B at a fifth of its depth.

python -m benchmarks.ablation
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.common import clock, device, published, quiet, table, workload
from benchmarks.shapes import Shape
from benchmarks.sides import rows_per_step, trees_of, with_adapters
from gemma4_ft import MemoryOptions
from gemma4_ft.engine import decoder, engine
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.plan.passes import Scoring, plan_step
from gemma4_ft.engine.setup import make_layout

SHAPE, NAMES = Shape("E2B", 7), ("instruct", "tools")


def whole_head(hidden: torch.Tensor, weight: torch.Tensor, tokens: torch.Tensor, cap: float) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(((hidden @ weight.T) / cap).tanh().float() * cap, tokens, reduction="none")


def every_row(current: Any) -> Any:
    """The same pass, with every position going through the layers that share keys and values."""
    if (scoring := current.scoring) is None:
        return current
    targets = scoring.targets._replace(node=scoring.rows[scoring.targets.node])
    return replace(current, scoring=Scoring(np.arange(len(current.ids)), current.attention, targets))


def rows() -> Iterator[Sequence[str]]:
    model = with_adapters(SHAPE.model(device=device()))
    footprint = Footprint(model, device().type)
    layout = make_layout(footprint, footprint.plan(float("inf"), 1024, MemoryOptions()))
    jobs = [trees_of(workload(name)[:8], published("E2B"), SHAPE.vocabulary) for name in NAMES]

    def separate(trees: Any) -> None:
        for row in rows_per_step(trees):
            with torch.autocast(device().type, torch.bfloat16):
                inputs = {key: torch.tensor([part], device=device()) for key, part in row.items()}
                loss = model(**inputs, use_cache=False).loss
            loss.backward()

    def tree(compile: bool = False) -> Callable[[Any], Any]:
        return lambda trees: engine.Engine(0, compile).loss(model, plan_step(trees, layout), torch.Tensor.backward)

    def seconds(run: Callable[[Any], Any]) -> list[str]:
        run(jobs[0][:2])
        marks = [clock(), *[(run(trees), clock())[1] for trees in jobs]]
        return [f"{end - start:.1f}" for start, end in pairwise(marks)]

    def unskipped(trees: Any) -> None:
        plan = plan_step(trees, layout)
        engine.Engine().loss(model, replace(plan, passes=list(map(every_row, plan.passes))), torch.Tensor.backward)

    yield "One sequence per step through transformers and PEFT", *seconds(separate)
    with patch.object(engine, "fast_forwards", lambda _: ()):
        with patch.object(decoder, "token_losses", whole_head):
            yield "Prefix tree, blocked attention, head on scored positions", *seconds(unskipped)
            yield "Skip the layers that share keys and values", *seconds(tree())
        yield "Tiled head", *seconds(tree())
    yield "Low-rank products in place, lean norms and gates", *seconds(tree())
    yield "Compiled kernels", *seconds(tree(compile=True))


if __name__ == "__main__":
    quiet()
    table(f"{SHAPE}, seconds for 8 conversations", ("Added", *NAMES), rows())
