"""`eval` beside a loop over transformers' `generate`.

GEMMA4_FT_TEST_DATA=DIR python -m benchmarks.evaluation [demo] [WORKLOAD...]

`demo` times the whole of `evaluate_run` on the demo's data, with loading, losses and scoring, against a loop that only
generates. The workloads time generation alone, with a random model of E2B's shape, so each step writes as many tokens
as the data has, up to a cap. Times are CPU seconds, or wall-clock seconds on a GPU.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from typing import Any

import torch
from peft import LoraConfig

from benchmarks.common import WORKLOADS, published, scratch, table, workload
from gemma4_ft import evaluate_run, train_recipe
from gemma4_ft.check.checks import machine
from gemma4_ft.check.meters import clock
from gemma4_ft.check.shapes import Shape
from gemma4_ft.encode.tree import build_tree
from gemma4_ft.findings import Notes
from gemma4_ft.format.control import spell
from gemma4_ft.generate.decoding import Generator
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.device import Device
from gemma4_ft.model.tuned import load_tuned
from gemma4_ft.pipeline.job import Job

DEVICE = Device.best()
HEADER = ("Data", "Steps", "Prompt tokens", "New tokens", "Loop", "Ours", "Speed-up", "Same replies")


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    now = clock if torch.cuda.is_available() else time.process_time
    start = now()
    result = work()
    return now() - start, result


def loop(model: Any, prompts: Sequence[list[int]], limits: Sequence[int], stops: set[int]) -> list[list[int]]:
    completions = []
    for prompt, limit in zip(prompts, limits, strict=True):
        ids = torch.tensor([prompt], device=DEVICE.where)
        settings = {"max_new_tokens": limit, "eos_token_id": list(stops) or None, "do_sample": False, "pad_token_id": 0}
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
        completions.append(output[0, len(prompt) :].tolist())
    return completions


def row(name: str, prompts: list[list[int]], new: int, theirs: tuple[float, list], ours: tuple[float, list]) -> list:
    same = sum(a == b for a, b in zip(theirs[1], ours[1], strict=True))
    sizes = [f"{count:,}" for count in (len(prompts), sum(map(len, prompts)), new)]
    return [name, *sizes, f"{theirs[0]:.1f} s", f"{ours[0]:.1f} s", f"{theirs[0] / ours[0]:.1f}x", f"{same}"]


def demo(cap: int) -> list:
    with redirect_stdout(StringIO()):
        run = train_recipe("demo", [f"output={scratch() / 'demo'}"])
    seconds, evaluation = timed(lambda: evaluate_run(run, max_new_tokens=cap))
    model, tokenizer = load_tuned(evaluation.served), evaluation.served.checkpoint.tokenizer
    prompts, stops = [case.prompt for case in evaluation.cases.steps], Generator(model, tokenizer).stops
    looped, completions = 0.0, []
    for adapter in (model.disable_adapter, nullcontext):
        with adapter():
            part, ids = timed(lambda: loop(model, prompts, [cap] * len(prompts), stops))
        looped, completions = looped + part, completions + ids
    theirs = [spell(tokenizer.decode(ids)) for ids in completions]
    ours = [reply.text for column in evaluation.models.values() for reply in column.replies]
    return row("demo, base and tuned", prompts * 2, sum(map(len, completions)), (looped, theirs), (seconds, ours))


def generation(name: str, shape: Shape, steps: int, cap: int) -> list:
    job, prompts, limits = Job(published("E2B")), [], []
    for record in workload(name):
        job.render(prepared := job.check(record, Notes()), Notes())
        for step, ids, _ in build_tree(prepared.steps).sequences():
            prompts.append((ids[: step.prompt] % shape.vocabulary).tolist())
            limits.append(min(step.length - step.prompt, cap))
        if len(prompts) >= steps:
            break
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    model = add_adapters(shape.model(dtype, DEVICE.where), LoraConfig(r=16)).eval()
    model.generation_config.eos_token_id = None
    generator = Generator(model, job.tokenizer)
    generator.stops = set()
    loop(model, prompts[:1], [2], set())
    theirs, ours = (
        timed(lambda: loop(model, prompts, limits, set())),
        timed(lambda: generator.complete(prompts, limits)),
    )
    return row(name, prompts, sum(limits), theirs, ours)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="*", default=["demo", *WORKLOADS])
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--narrow", type=int, default=4, help="divide the widths by this")
    parser.add_argument("--steps", type=int, default=24, help="whole conversations are taken until there are so many")
    parser.add_argument("--cap", type=int, default=48, help="new tokens in a step")
    args = parser.parse_args()
    scratch()
    shape = Shape("E2B", args.layers, args.narrow)
    rows = (demo(args.cap) if name == "demo" else generation(name, shape, args.steps, args.cap) for name in args.data)
    table(f"Evaluation; workloads on {shape}; {machine(DEVICE)}", HEADER, rows)


if __name__ == "__main__":
    main()
