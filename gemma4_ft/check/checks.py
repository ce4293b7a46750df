"""The checks, and their report. Nothing is downloaded."""

import json
import math
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

from gemma4_ft.check.baseline import Baseline
from gemma4_ft.check.memory import measured, worst_case
from gemma4_ft.check.meters import release_memory
from gemma4_ft.check.shapes import Shape
from gemma4_ft.check.timing import rows_per_step, time_ours, trees_of, with_adapters
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.paths import NAMES, FastPaths
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.reference import Result, plain_result, result_error
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.files import bundled
from gemma4_ft.model.device import GIB, Device
from gemma4_ft.model.placement import place
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.report.markdown import table_lines
from gemma4_ft.version import VERSION

_LAYERS = {"E2B": 7, "E4B": 7, "12B": 3, "26B-A4B": 3, "31B": 3}  # the fewest that have every kind of layer
_LENGTH = 1200  # beyond every window
_FP32_TOLERANCE = 1e-3
_MEMORY_TOLERANCE = 0.15

type Row = tuple[str, str, bool]
"""What was checked, the figure, and whether it passed."""


def machine(device: Device) -> str:
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "transformers", "peft", "trl", "bitsandbytes")
    )
    cuda = ", sm{}{}, CUDA {}".format(*device.capability, torch.version.cuda) if device.is_cuda else ""
    return f"{device}{cuda}. Python {platform.python_version()}, gemma4-ft {VERSION}, {libraries}."


@dataclass
class Check:
    """Each size at its real widths and a few layers. On a CPU the widths are shrunken too."""

    device: Device
    failures: list[str] = field(default_factory=list)

    def lines(self, sizes: Sequence[str]) -> Iterator[str]:
        """The report in Markdown, a line as soon as it is measured."""
        yield machine(self.device)
        header = ("Check", "Result", "")
        for size in sizes:
            shape = Shape(size, _LAYERS[size], self._narrow)
            yield from table_lines(str(shape), header, self._judged(size, self._of_size(shape)))
        shape = Shape("E2B", _LAYERS["E2B"], self._narrow) if self.device.is_cpu else Shape("E2B")
        yield from table_lines(f"{shape} beside TRL", header, self._judged("speed", self._speed(shape)))

    @property
    def _narrow(self) -> int:
        return 16 if self.device.is_cpu else 1

    @property
    def _dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.device.has_bf16 else torch.float32

    def _judged(self, part: str, rows: Iterator[Row]) -> Iterator[tuple[str, str, str]]:
        """A crash is a finding too, and the other parts still run."""
        try:
            for name, figure, passed in rows:
                if not passed:
                    self.failures.append(f"{part}: {name}")
                yield name, figure, "ok" if passed else "**failed**"
        except Exception as error:
            self.failures.append(f"{part}: {type(error).__name__}")
            yield "The rest", f"{type(error).__name__}: {' '.join(str(error).split()):.300}", "**failed**"
        release_memory()

    def _of_size(self, shape: Shape) -> Iterator[Row]:
        examples = trees_of(_example_records("reasoning")[:8], tiny_folder(), shape.vocabulary)
        trees = [*examples[:2], worst_case(_LENGTH, shape.vocabulary)]
        model = self._model(shape, torch.float32)
        exact = plain_result(model, trees, self.device)
        # Where the card trains in bf16, the fast paths are checked there.
        paths = self._paths(model) if self._dtype == torch.float32 else FastPaths()
        error = result_error(self._ours(model, trees, paths), exact)
        yield "Gradients in fp32, against transformers", f"{error:.1e}", error < _FP32_TOLERANCE

        tolerance = _FP32_TOLERANCE
        if self._dtype == torch.bfloat16:
            model = self._model(shape, torch.bfloat16)
            theirs = result_error(plain_result(model, trees, self.device), exact)
            error, tolerance = result_error(self._ours(model, trees, self._paths(model)), exact), 2 * theirs
            yield "Gradients in bf16, against fp32", f"{error:.1e}; transformers {theirs:.1e}", error < tolerance
        yield from self._training(model, examples, "Unquantised")

        model = self._model(shape, self._dtype, quantize=True)
        ours = self._ours(model, trees, self._paths(model))
        error = result_error(ours, plain_result(model, trees, self.device))
        yield "Gradients in 4 bits, against transformers", f"{error:.1e}", error < tolerance
        yield from self._training(model, examples, "4 bits")

    def _training(self, model: Any, trees: list[Tree], label: str) -> Iterator[Row]:
        batches = [
            trees[start : start + count]
            for start, count in enumerate((2, 1, 3) if self.device.is_cpu else (2, 1, 6) * 2)
        ]
        timing, trainer = time_ours(model, _tokenizer(), batches)
        verdict = trainer.runner.verdict
        assert verdict is not None
        refused = "; ".join(f"{NAMES[name]}: {reason}" for name, reason in verdict.refused.items())
        in_use = trainer.runner.device_line().removeprefix("Device").strip()
        yield f"{label}: fast paths", refused or f"{in_use}; probed in {verdict.seconds:.0f} s", not refused
        losses = f"loss {timing.losses[0]:.2f} to {timing.losses[-1]:.2f}, {timing.compiled_later} graphs compiled late"
        finite = len(timing.losses) == len(batches) and all(map(math.isfinite, timing.losses))
        yield f"{label}: {len(batches)} optimizer steps", losses, finite and not timing.compiled_later

        del trainer  # and its optimizer
        if not self.device.is_cpu:  # at toy widths the fixed working space drowns the rest
            footprint = Footprint(model, self.device, verdict.paths)
            plan = footprint.plan(math.inf, 2048, MemoryOptions(None, 2048, len(footprint.layers) // 2))
            found = measured(model, footprint, plan, 2048)
            figures = f"{plan.total / GIB:.2f} GiB planned, {found / GIB:.2f} measured"
            yield f"{label}: memory", figures, abs(plan.total / found - 1) < _MEMORY_TOLERANCE

    def _speed(self, shape: Shape) -> Iterator[Row]:
        model = self._model(shape, self._dtype)
        for name in ("chat",) if self.device.is_cpu else ("chat", "tools"):
            trees = trees_of(_example_records(name)[: 2 if self.device.is_cpu else 16], tiny_folder(), shape.vocabulary)
            rows = rows_per_step(trees)
            ours, _ = time_ours(model, _tokenizer(), [trees] * 3)
            theirs = Baseline(model, _tokenizer(), rows[0]).best(rows)
            ratio = theirs.timing.seconds / ours.seconds
            seconds = f"{ours.seconds:.2f} s against {theirs.timing.seconds:.2f}"
            figures = f"{ratio:.1f} times as fast: {seconds} ({theirs.settings})"
            yield f"An optimizer step of the `{name}` examples", figures, self.device.is_cpu or ratio >= 2

    def _model(self, shape: Shape, dtype: torch.dtype, quantize: bool = False) -> Any:
        """The same weights and adapters in each precision. PEFT's B of zeros would hide faults in the gradient of A."""
        model = with_adapters(shape.model(dtype, self.device.where))
        random = torch.Generator().manual_seed(0)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.detach().copy_(torch.randn(weight.shape, generator=random) * 0.01)
        place(model, self.device.where, quantize)
        return model

    def _paths(self, model: Any) -> FastPaths:
        return FastPaths.best(self.device, model.config.text_config, model.lm_head.weight.dtype)

    def _ours(self, model: Any, trees: list[Tree], paths: FastPaths) -> Result:
        """With cuts, carried keys, and some layers recomputed."""
        plan = plan_batch(trees, make_layout(model, budget=512))
        ones = np.ones(len(plan.target_of_token))
        return Result.of(model, Engine(model, self.device, paths, recomputed=2).backward(plan, ones))


def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(tiny_folder())


def _example_records(name: str) -> list[Any]:
    folder = bundled("recipes") / "data"
    tools = {} if name == "chat" else {"tools": json.loads((folder / "harbour-tools.json").read_bytes())}
    return [json.loads(line) | tools for line in (folder / f"{name}.jsonl").read_bytes().splitlines()]
