"""Everything that only a GPU can prove, with random weights and no network. On a CPU it runs shrunken.

python -m benchmarks.gpu_check [SIZE...]
"""

import gc
import json
import math
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from benchmarks.shapes import SIZES, Shape
from benchmarks.sides import rows_per_step, time_ours, trees_of, with_adapters
from transformers import AutoTokenizer

from benchmarks.common import GIB, device, machine, published, quiet, scratch, table, workload
from benchmarks.memory import measured, worst_case
from benchmarks.train import compare
from gemma4_ft import MemoryOptions
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.plan.passes import plan_step
from gemma4_ft.engine.setup import make_engine, make_layout
from gemma4_ft.files import bundled
from gemma4_ft.model.placement import place

ON_GPU = torch.cuda.is_available()
NARROW = 1 if ON_GPU else 16
LAYERS = {"E2B": 7, "E4B": 7, "12B": 3, "26B-A4B": 3, "31B": 3}
LENGTH = 2048 if ON_GPU else 1200


def example_records(name: str) -> list[Any]:
    folder = bundled("recipes") / "data"
    tools = {"tools": json.loads((folder / "harbour-tools.json").read_bytes())} if name != "chat" else {}
    return [json.loads(line) | tools for line in (folder / f"{name}.jsonl").read_bytes().splitlines()]


def gradient_errors(shape: Shape, trees: Sequence[Any]) -> dict[str, float]:
    """Against one sequence per step through unmodified transformers and PEFT in fp32."""

    def take(model: Any) -> torch.Tensor:
        found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
        model.zero_grad()
        return found

    def plain(model: Any) -> torch.Tensor:
        for row in rows_per_step(trees):
            ids, labels = (torch.tensor([row[key]], device=device()) for key in ("input_ids", "labels"))
            (model(input_ids=ids, labels=labels, use_cache=False).loss * (labels != -100).sum()).backward()
        return take(model)

    def ours(model: Any) -> torch.Tensor:
        footprint = Footprint(model, device().type)
        plan = footprint.estimate(budget=512, recomputed=2, carry=True, longest=LENGTH)
        make_engine(footprint, plan, device()).loss(
            model, plan_step(trees, make_layout(footprint, plan)), torch.Tensor.backward
        )
        return take(model)

    found = {}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        torch.manual_seed(0)
        model = with_adapters(shape.model(dtype, device()))
        for weight in (weight for key, weight in model.named_parameters() if "lora_B" in key):
            torch.nn.init.normal_(weight, std=0.01)
        found[f"plain {name}"], found[name] = plain(model), ours(model)
    exact = found.pop("plain fp32")
    return {name: float((gradient - exact).norm() / exact.norm()) for name, gradient in found.items()}


def check(size: str, failures: list[str]) -> Sequence[str]:
    shape, tokenizer = Shape(size, LAYERS[size], NARROW), AutoTokenizer.from_pretrained(tiny_folder())
    trees = trees_of(example_records("reasoning")[:8], tiny_folder(), shape.vocabulary)
    errors = gradient_errors(shape, [*trees[:2], worst_case(LENGTH, shape.vocabulary)])
    verdicts = {"fp32 gradients": errors["fp32"] < 1e-3, "bf16 gradients": errors["bf16"] < 2 * errors["plain bf16"]}
    cells = [f"{errors['fp32']:.1e}", f"{errors['bf16']:.1e} ({errors['plain bf16']:.1e})"]
    for quantize in (False, True):
        label, steps = ("4-bit", 3) if quantize else ("bf16", 30)
        model = with_adapters(shape.model())
        footprint = Footprint(model, device().type, quantize)
        place(model, device(), quantize)
        batches = [trees[step % 7 :][: 2 + 6 * ON_GPU] for step in range(steps)]
        losses = time_ours(model, tokenizer, batches)[0].losses
        plan = footprint.plan(float("inf"), LENGTH, MemoryOptions(None, LENGTH, len(footprint.layers) // 2))
        found = measured(model, plan, LENGTH)
        verdicts[f"{steps} finite {label} steps"] = len(losses) == steps and all(map(math.isfinite, losses))
        if ON_GPU:  # at toy widths the fixed working space drowns the rest
            verdicts[f"{label} memory plan"] = abs(plan.total / found - 1) < 0.15
        cells += [f"{losses[0]:.2f} to {losses[-1]:.2f}", f"{plan.total / GIB:.2f}, {found / GIB:.2f}"]
        del model
        gc.collect()
    failures += [f"{size}: {name}" for name, passed in verdicts.items() if not passed]
    return [str(shape), *cells]


def main() -> None:
    quiet()
    scratch()
    print(machine())
    failures: list[str] = []
    header = ["Shape", "Gradient error, fp32", "bf16 (plain bf16)"]
    header += [f"{label} {what}" for label in ("bf16", "4-bit") for what in ("loss", "GiB: planned, measured")]
    table("Gradients, finite steps and memory", header, (check(size, failures) for size in sys.argv[1:] or SIZES))
    if ON_GPU and os.environ.get("GEMMA4_FT_TEST_DATA"):
        jobs, checkpoint = (
            {name: workload(name)[:16] for name in ("instruct", "tools", "shared_tools")},
            published("E2B"),
        )
    else:
        jobs, checkpoint = {name: example_records(name)[:16] for name in ("chat", "tools")}, tiny_folder()
    compare(Shape("E2B") if ON_GPU else Shape("E2B", 7, NARROW), jobs, checkpoint)
    if failures:
        raise SystemExit(f"\nFailed: {'; '.join(failures)}")
    print("\nAll checks passed" + ("." if ON_GPU else ", shrunken on a CPU. This says nothing about a GPU."))


if __name__ == "__main__":
    main()
