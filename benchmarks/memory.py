"""Planned beside measured peak memory, and the least memory beside TRL with checkpointing.

python -m benchmarks.memory
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer

from benchmarks.common import GIB, device, peak_memory, published, quiet, table, workload
from benchmarks.shapes import Shape
from benchmarks.sides import rows_per_conversation, time_ours, time_trl, trees_of, with_adapters
from gemma4_ft import MemoryOptions
from gemma4_ft.encode.masks import StepSize
from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint, MemoryPlan
from gemma4_ft.engine.plan.passes import plan_step
from gemma4_ft.engine.setup import make_engine, make_layout
from gemma4_ft.model.loading import empty_model
from gemma4_ft.model.placement import place

TARGETS = (("E2B", 2048, 4), ("E4B", 2048, 6), ("26B-A4B", 2048, 16), ("31B", 2048, 22), ("31B", 16384, 40))


def worst_case(length: int, vocabulary: int, seed: int = 0) -> Tree:
    """One step in which every token is trained."""
    ids = np.random.default_rng(seed).integers(3, vocabulary, length, np.int32)
    ids[0] = 2
    return Tree(ids, (np.arange(length) > 0).astype(np.uint8), [StepSize(0, 1, length)])


def optimizer_step(model: Any, engine: Engine, footprint: Footprint, plan: MemoryPlan, longest: int) -> None:
    """With the optimizer's state and the gradients in place from the start, as in the middle of a run."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    state = [torch.zeros_like(weight) for weight in weights * 2]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    whole, rest = divmod(max(plan.budget, longest), longest)
    lengths = [longest] * whole + [rest] * (rest > 1)
    trees = [worst_case(length, footprint.config.vocab_size, seed) for seed, length in enumerate(lengths)]
    planned = plan_step(trees, make_layout(footprint, plan))
    engine.loss(model, planned, lambda part: (part / planned.weight).backward())
    model.zero_grad()
    del state


def measured(model: Any, plan: MemoryPlan, longest: int) -> int:
    """Peak allocated bytes, the stored weights included."""
    footprint = Footprint(model, device().type)
    with peak_memory(sampled=True) as peak:
        optimizer_step(model, make_engine(footprint, plan, device()), footprint, plan, longest)
    return int(peak.bytes + sum(weight.nbytes for weight in model.parameters()))


class _LiveTensors(TorchDispatchMode):
    """The peak size of all tensors that are alive on the meta device, where any model fits."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: dict[StorageWeakRef, int] = {}
        self.peak = self.at_most = 0

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), settings: Any = None) -> Any:
        result = function(*arguments, **settings or {})
        inputs = {StorageWeakRef(each.untyped_storage()) for each in tree_leaves(arguments) if torch.is_tensor(each)}
        for each in tree_leaves(result):
            if torch.is_tensor(each) and (key := StorageWeakRef(each.untyped_storage())) not in inputs:
                self.alive[key] = each.untyped_storage().nbytes()
                self.at_most += self.alive[key]
        if self.at_most > self.peak:
            self.alive = {key: size for key, size in self.alive.items() if not key.expired()}
            self.at_most = sum(self.alive.values())
            self.peak = max(self.peak, self.at_most)
        return result


def traced() -> Iterator[Sequence[str]]:
    for size, longest, target in TARGETS:
        model = with_adapters(empty_model(Shape(size).config(), torch.bfloat16))
        footprint = Footprint(model, "cuda", quantize=True)
        plan = footprint.plan(target * GIB, longest, MemoryOptions())
        with _LiveTensors() as live:
            optimizer_step(model, Engine(plan.recomputed), footprint, plan, longest)
        rest = plan.parts["weights"] + 4 * footprint.trainable + footprint.unpacked_bytes
        how = f"{plan.budget:,} tokens, {plan.recomputed} layers recomputed"
        yield size, f"{longest:,}", str(target), f"{plan.total / GIB:.1f}", f"{(rest + live.peak) / GIB:.1f}", how


def against_the_plan(model: Any) -> Iterator[Sequence[str]]:
    footprint = Footprint(model, device().type)
    for budget, recomputed, longest in ((1024, 0, 1024), (1024, 35, 1024), (512, 0, 1024)):
        plan = footprint.estimate(budget, recomputed, budget < longest, longest)
        found = measured(model, plan, longest)
        above = [(size - plan.parts["weights"]) / GIB for size in (plan.total, found)]
        job = f"{longest:,} tokens in micro-batches of {budget:,}, {recomputed} layers recomputed"
        yield (
            job,
            f"{plan.total / GIB:.2f}",
            f"{found / GIB:.2f}",
            f"{plan.total / found - 1:+.0%}",
            "{:.2f}, {:.2f}".format(*above),
        )


def against_trl(model: Any, shape: Shape) -> Iterator[Sequence[str]]:
    checkpoint = published(shape.size)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    for name in ("instruct", "tools"):
        sized = zip(
            rows_per_conversation(records := workload(name)[:8], tokenizer, shape.vocabulary), records, strict=True
        )
        row, record = max(sized, key=lambda pair: len(pair[0]["input_ids"]))
        trees, first = trees_of([record], checkpoint, shape.vocabulary), worst_case(16, shape.vocabulary)
        ours, _ = time_ours(model, tokenizer, [[first], trees], MemoryOptions(limit="1GB"))
        trl = time_trl(model, tokenizer, [[{key: part[-16:] for key, part in row.items()}], [row]], 1, 1)
        yield name, f"{len(row['input_ids']):,}", f"{ours.peak / GIB:.2f}", f"{trl.peak / GIB:.2f}"


def main() -> None:
    quiet()
    header = ("Size", "Longest step", "Target GiB", "Planned", "Traced", "Plan")
    table("4 bits at rank 16, traced on the meta device", header, traced())
    shape = Shape("E2B")
    model = with_adapters(shape.model(device=device()))
    place(model, device())
    header = ("Job", "Planned GiB", "Measured", "Error", "Above the weights: planned, measured")
    table("E2B in bf16, every token trained", header, against_the_plan(model))
    header = ("Longest row of", "Tokens", "Ours, least memory", "TRL, checkpointing")
    table("E2B, peak GiB above the weights", header, against_trl(model, shape))


if __name__ == "__main__":
    main()
