"""What limits a GPU besides arithmetic: the host's time, kernel launches, and compilation.

python -m benchmarks.host [time] [launches] [compilation]
"""

import math
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence

import torch
from transformers import AutoTokenizer

from benchmarks.common import published, scratch, table, workload
from benchmarks.tracing import H100, Trace, launches_of, on_absent_h100
from gemma4_ft.check.memory import worst_case
from gemma4_ft.check.meters import quiet
from gemma4_ft.check.shapes import Shape
from gemma4_ft.check.timing import rows_per_step, time_ours, time_trl, trees_of, with_adapters
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.model.device import Device, usable
from gemma4_ft.model.sizes import VOCABULARY
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.train import supervised

TOY_WIDTH, SHORT_ROW, REPEATS, ROUNDS = 128, 24, 10, 3


def host_time() -> Iterator[Sequence[str]]:
    """At the real depth and toy widths, arithmetic costs next to nothing, and what is left is the host's work."""
    tokenizer, threads = AutoTokenizer.from_pretrained(tiny_folder()), torch.get_num_threads()
    torch.set_num_threads(1)  # one thread feeds a GPU, and waking others for each toy product is not that work
    for size in ("E2B", "31B"):
        shape = Shape(size, narrow=TOY_WIDTH)
        model, tree = with_adapters(shape.model(device=Device.best().where)), worst_case(SHORT_ROW, shape.vocabulary)
        ours = theirs = math.inf
        for _ in range(ROUNDS):  # in turns, so that a slow spell of the machine cannot fall on one side
            ours = min(ours, time_ours(model, tokenizer, [[tree]] * REPEATS, compile=True)[0].seconds)
            theirs = min(theirs, time_trl(model, tokenizer, [rows_per_step([tree])] * REPEATS, 1, 0).seconds)
        yield size, f"{1000 * ours:.0f}", f"{1000 * theirs:.0f}", f"{ours / theirs:.2f}"
    torch.set_num_threads(threads)


def launches() -> Iterator[Sequence[str]]:
    for size, name, quantize in (("E2B", "instruct", False), ("31B", "agent", False), ("31B", "agent", True)):
        trees = trees_of(workload(name)[:16], published(size), VOCABULARY)
        longest = max(step.length for tree in trees for step in tree.steps)
        with on_absent_h100(size, quantize) as (model, footprint, programs):
            memory = footprint.plan(usable(H100.memory), longest, MemoryOptions())
            plan = plan_batch(trees, make_layout(model, memory.budget, memory.carry))
            engine = Engine(model, H100, footprint.paths, memory.recomputed)
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            with Trace() as trace:
                supervised.backward(engine, plan, trees)
                engine.gradients.clip(1.0, engine.gradients.norm())
        # AdamW's fused kernel needs a real card. It walks four lists: weights, gradients and two moments.
        total = trace.launches.total() + programs.launches + launches_of("_fused_adamw_", [weights] * 4)
        passes = f"{len(plan.passes)} of up to {memory.budget:,} tokens, {memory.recomputed} layers recomputed"
        yield f"{size}, {'4 bits' if quantize else 'bf16'}", name, f"{total:,}", passes


def compilation() -> Iterator[Sequence[str]]:
    """Each run is a new process. The second finds the compiler's cache of the first."""
    for size in ("E2B", "31B"):
        settings = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(scratch() / f"inductor-{size}")}
        command = [sys.executable, "-m", "benchmarks.host", "first-steps", size]
        cold, warm = (subprocess.check_output(command, env=settings, text=True).split() for _ in range(2))
        yield size, cold[0], warm[0], cold[1]


def first_steps(size: str) -> None:
    """Real widths and every kind of layer. Depth adds no graph."""
    shape = Shape(size, {"E2B": 7, "31B": 2}[size])
    model = with_adapters(shape.model(device=Device.best().where))
    batches = [[worst_case(length, shape.vocabulary)] for length in (30, 128, 2, 300, 77)]
    memory = MemoryOptions(token_budget=200, recompute_layers=1)
    timing, trainer = time_ours(model, AutoTokenizer.from_pretrained(tiny_folder()), batches, memory)
    print(f"{trainer.runner.verdict.seconds:.0f}", timing.compiled_later)


def main(parts: Sequence[str]) -> None:
    quiet()
    if parts[0] == "first-steps":
        first_steps(parts[1])
    if "time" in parts:
        table("Host time of an optimizer step", ("Depth of", "Ours, ms", "TRL, ms", "Ratio"), host_time())
    if "launches" in parts:
        table(
            "Launches for 16 conversations, planned for 80 GB", ("Model", "Workload", "Launches", "Passes"), launches()
        )
    if "compilation" in parts:
        table("Compilation and probe", ("Widths of", "Cold, s", "Warm, s", "Graphs compiled later"), compilation())


if __name__ == "__main__":
    main(sys.argv[1:] or ["time", "launches", "compilation"])
