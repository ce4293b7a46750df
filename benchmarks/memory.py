"""Planned beside measured peak memory, and the least memory beside TRL with checkpointing.

python -m benchmarks.memory
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.common import GIB, published, table, workload
from benchmarks.tracing import Trace, on_absent_h100
from gemma4_ft import MemoryOptions
from gemma4_ft.check.memory import measured, run_worst_batch, worst_case
from gemma4_ft.check.meters import quiet
from gemma4_ft.check.shapes import Shape
from gemma4_ft.check.timing import rows_per_conversation, time_ours, time_trl, trees_of, with_adapters
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.model.device import Device
from gemma4_ft.model.placement import place

DEVICE = Device.best()
TARGETS = (("E2B", 2048, 4), ("E4B", 2048, 6), ("26B-A4B", 2048, 16), ("31B", 2048, 22), ("31B", 16384, 40))


def traced() -> Iterator[Sequence[str]]:
    """The compiled GPU programs at full size, with every token trained."""
    for size, longest, target in TARGETS:
        with on_absent_h100(size, quantize=True) as (model, footprint, _):
            plan = footprint.plan(target * GIB, longest, MemoryOptions())
            with Trace() as trace:
                run_worst_batch(model, footprint, plan, longest)
        peak = trace.peak + plan.parts["weights"] + 4 * footprint.trainable
        how = f"{plan.budget:,} tokens, {plan.recomputed} layers recomputed"
        yield size, f"{longest:,}", str(target), f"{plan.total / GIB:.1f}", f"{peak / GIB:.1f}", how


def against_the_plan(model: Any) -> Iterator[Sequence[str]]:
    footprint = Footprint(model, DEVICE, FastPaths.best(DEVICE, model.config.text_config, torch.bfloat16))
    run_worst_batch(model, footprint, footprint.estimate(16, 0, True, 32), 32)  # the compiler's memory is not the job's
    for budget, recomputed, longest in ((1024, 0, 1024), (1024, 35, 1024), (512, 0, 1024)):
        plan = footprint.estimate(budget, recomputed, budget < longest, longest)
        found = measured(model, footprint, plan, longest)
        job = f"{longest:,} tokens in micro-batches of {budget:,}, {recomputed} layers recomputed"
        above = ", ".join(f"{(size - plan.parts['weights']) / GIB:.2f}" for size in (plan.total, found))
        yield job, f"{plan.total / GIB:.2f}", f"{found / GIB:.2f}", f"{plan.total / found - 1:+.0%}", above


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
    model = with_adapters(shape.model(device=DEVICE.where))
    place(model, DEVICE.where)
    header = ("Job", "Planned GiB", "Measured", "Error", "Above the weights: planned, measured")
    table("E2B in bf16, every token trained", header, against_the_plan(model))
    header = ("Longest row of", "Tokens", "Ours, least memory", "TRL, checkpointing")
    table("E2B, peak GiB above the weights", header, against_trl(model, shape))


if __name__ == "__main__":
    main()
