"""Seconds an optimizer step, beside TRL in the same run.

python -m benchmarks.train [E2B] [31B] [26B-A4B] [--workloads tools,agent] [--checkpointing] [--patience 600]
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from transformers import AutoTokenizer

from benchmarks.chart import write_chart
from benchmarks.common import GIB, WORKLOADS, published, table, workload
from gemma4_ft import MemoryOptions
from gemma4_ft.check.baseline import Baseline, tokens
from gemma4_ft.check.checks import machine
from gemma4_ft.check.meters import clock, quiet
from gemma4_ft.check.shapes import Shape
from gemma4_ft.check.timing import Row, rows_per_conversation, rows_per_step, time_ours, trees_of, with_adapters
from gemma4_ft.engine.plan.forest import merge
from gemma4_ft.model.device import Device
from gemma4_ft.model.structure import first_shared_layer

DEVICE = Device.best()
ON_CPU = {"E2B": Shape("E2B"), "31B": Shape("31B", 2), "26B-A4B": Shape("26B-A4B", 3)}
ON_GPU = {"E2B": Shape("E2B"), "31B": Shape("31B", 12), "26B-A4B": Shape("26B-A4B", 12)}
HEADER = (
    "Workload",
    "Ours, s",
    "TRL, s",
    "Ratio",
    "Arithmetic: GPU (CPU)",
    "Ratio to plain TRL",
    "Matrix rate: ours, TRL",
    "Peak GiB: ours, TRL",
    "Start-up, s: ours, TRL",
    "TRL's best, and the share timed",
)


class Arithmetic:
    """Operations in the products with frozen weights, forward and backward. Attention is left out on both sides."""

    def __init__(self, model: Any) -> None:
        decoder = model.get_base_model().model.language_model
        config, shared_from = decoder.config, first_shared_layer(decoder.config)

        def count(layers: Any) -> float:
            used = (getattr(config, "top_k_experts", 1) or 1) / (getattr(config, "num_experts", 1) or 1)
            weights = [(name, weight) for name, weight in layers.named_parameters() if not weight.requires_grad]
            return 4 * sum(weight.numel() * (used if ".experts." in name else 1) for name, weight in weights)

        self.early, self.late = count(decoder.layers[:shared_from]), count(decoder.layers[shared_from:])
        self.head = 4 * decoder.embed_tokens.weight.numel()

    def of_trees(self, trees: Sequence[Any]) -> float:
        forest, _ = merge(trees)
        return (
            self.early * len(forest) + self.late * len(set(forest.targets.node)) + self.head * len(forest.targets.node)
        )

    def of_rows(self, rows: Sequence[Row], on_gpu: bool) -> float:
        """TRL runs the head on every position on a CPU, and on labelled ones on a GPU."""
        labelled = sum(label != -100 for row in rows for label in row["labels"])
        return (self.early + self.late) * tokens(rows) + self.head * (labelled if on_gpu else tokens(rows))


def matrix_rate() -> float:
    """Floating-point operations a second in a large bf16 product: the best of several."""
    size = 2048 if DEVICE.is_cpu else 8192
    a, b = torch.randn(2, size, size, device=DEVICE.where, dtype=torch.bfloat16)
    times = []
    for _ in range(20):
        start = clock(DEVICE)
        a @ b.T
        times.append(clock(DEVICE) - start)
    return 2 * size**3 / min(times)


def compare(
    shape: Shape, jobs: dict[str, list[Any]], checkpoint: Path, checkpointing: bool = False, patience: float = 0
) -> dict[str, float]:
    """Print the table and return the ratios. Sizes with the empty channel give TRL one row per step."""
    on_gpu, rate, ratios = torch.cuda.is_available(), matrix_rate(), {}
    model, tokenizer = with_adapters(shape.model(device=DEVICE.where)), AutoTokenizer.from_pretrained(checkpoint)
    arithmetic, per_step = Arithmetic(model), not shape.size.startswith("E")
    warm_up = trees_of(
        [{"prompt": "Count to sixty.", "completion": " ".join(map(str, range(60)))}], checkpoint, shape.vocabulary
    )
    baseline = Baseline(model, tokenizer, rows_per_step(warm_up)[0], patience)
    memory = MemoryOptions(recompute_layers=shape.config().text_config.num_hidden_layers if checkpointing else None)
    timed = {}

    def rows() -> Iterator[Sequence[str]]:
        for name, records in jobs.items():
            trees = trees_of(records, checkpoint, shape.vocabulary)
            plain = rows_per_conversation(records, tokenizer, shape.vocabulary)
            theirs = rows_per_step(trees) if per_step else plain
            ours, _ = time_ours(model, tokenizer, [trees] * 4 if on_gpu else [warm_up, trees], memory)
            best = baseline.best(theirs, 1 if checkpointing else None)
            trl, work, timed[name] = best.timing, arithmetic.of_trees(trees), (theirs, ours)
            ratios[name] = trl.seconds / ours.seconds
            yield (
                name,
                f"{ours.seconds:.3g}",
                f"{trl.seconds:.4g}",
                f"**{ratios[name]:.2f}**",
                f"{arithmetic.of_rows(theirs, True) / work:.2f} ({arithmetic.of_rows(theirs, False) / work:.2f})",
                f"{ratios[name] * tokens(plain) / tokens(theirs):.2f}",
                f"{work / ours.seconds / rate:.0%}, {arithmetic.of_rows(theirs, on_gpu) / trl.seconds / rate:.0%}",
                f"{ours.peak / GIB:.1f}, {trl.peak / GIB:.1f}",
                f"{ours.start_up:.0f}, {trl.start_up:.0f}",
                f"{best.settings}; {best.sampled:.1%}",
            )

    count = len(next(iter(jobs.values())))
    against = "TRL with one row per step" if per_step else "TRL"
    table(f"{shape} against {against}, {count} conversations, {rate / 1e9:,.0f} GFLOP/s in bf16", HEADER, rows())
    print(f"\nGeometric mean {geometric_mean(ratios.values()):.2f}, worst {min(ratios.values()):.2f}.")
    for name, (theirs, ours) in timed.items():
        if liger := baseline.with_liger(theirs):
            print(f"{name}: {liger.timing.seconds / ours.seconds:.2f} times as fast as TRL with Liger.")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(ON_CPU))
    parser.add_argument("--workloads", default=",".join(WORKLOADS))
    parser.add_argument("--checkpointing", action="store_true", help="recompute every layer, on both sides")
    parser.add_argument("--patience", type=float, default=0, help="time TRL on whole steps of up to so many seconds")
    parser.add_argument("--chart", type=Path, help="write the ratios as an SVG")
    args, on_gpu = parser.parse_args(), torch.cuda.is_available()
    quiet()
    print(machine(DEVICE))
    jobs = {name: workload(name)[: 16 if on_gpu else 8] for name in args.workloads.split(",")}
    shapes = [(ON_GPU if on_gpu else ON_CPU)[size] for size in args.sizes]
    ratios = {
        str(shape): compare(shape, jobs, published(shape.size), args.checkpointing, args.patience) for shape in shapes
    }
    if args.chart:
        write_chart(args.chart, ratios)


if __name__ == "__main__":
    main()
