"""What runs the batches of a trainer: a memory plan, the fast paths that passed their probe, and the engine."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint, MemoryPlan
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.engine.plan.passes import BatchPlan, Layout, plan_batch
from gemma4_ft.engine.probe import Verdict, probe
from gemma4_ft.engine.setup import capacity, make_layout
from gemma4_ft.engine.towers import with_inputs
from gemma4_ft.model.device import Device
from gemma4_ft.model.processor import Processor
from gemma4_ft.model.structure import base_model, is_sharded
from gemma4_ft.recipe.memory_options import MemoryOptions


@dataclass(frozen=True)
class Batch:
    """The conversations of one optimizer step, and their plan under `layout`."""

    trees: Sequence[Tree]
    plan: BatchPlan
    layout: Layout


@dataclass(frozen=True)
class Extent:
    """What the memory plan must know of the data."""

    longest_step: int
    longest_media: dict[str, int]


class Runner:
    """`say` gets the lines that a user should see. `rank` and `ranks` are those of this process."""

    def __init__(
        self,
        model: Any,
        device: Device,
        processor: Processor,
        extent: Extent,
        memory: MemoryOptions | MemoryPlan,
        compile: bool | None,
        rank: int,
        ranks: int,
        say: Callable[[str], None],
    ) -> None:
        self.model, self.device = model, device
        self.verdict: Verdict | None = None
        self._processor, self._extent, self._rank, self._ranks, self._say = processor, extent, rank, ranks, say
        base = base_model(model)
        self.paths = FastPaths.best(device, base.config.text_config, base.lm_head.weight.dtype, compile)
        self._options = memory if isinstance(memory, MemoryOptions) else MemoryOptions()
        if isinstance(memory, MemoryOptions):
            footprint = self._footprint()
            in_use = 0 if device.is_cpu else footprint.weight_bytes + 4 * footprint.trainable
            memory = footprint.plan(capacity(memory, device, in_use), extent.longest_step, memory)
            say(self.device_line())
        self._use(memory)
        self.engine = Engine(model, device)

    def device_line(self) -> str:
        return self.paths.describe(self.device, base_model(self.model).lm_head.weight.dtype)

    def start(self, text: np.ndarray) -> None:
        """Take the model as it is now. The first time, prove the fast paths on it, with these ids of real text."""
        if self.verdict is None and any(weight.requires_grad for weight in self.model.parameters()):
            self.verdict = probe(self.model, self.device, self.paths, text)
            self._say("\n".join(self.verdict.lines()))
            if self.verdict.refused:  # the plain paths need more memory
                self.paths = self.verdict.paths
                self._say(self.device_line())
                self._use(self._footprint().plan(self.memory.total, self._extent.longest_step, self._options))
            self.device.release_cache()
        # Nothing is proven while the adapter is switched off, so the plain paths serve until then.
        self.engine = Engine(self.model, self.device, self.paths if self.verdict else FastPaths())

    @contextmanager
    def own_engine(self, text: np.ndarray) -> Iterator[None]:
        """As `start`, but afterwards a training run that this interrupts gets its engine back."""
        before = self.engine
        self.start(text)
        try:
            yield
        finally:
            self.engine = before

    def prepare(self, trees: Sequence[Tree], seed: int = 0) -> Batch:
        """All the host's work for a batch. Another thread may do it while the batch before runs."""
        layout = self.layout
        plan = with_inputs(plan_batch(trees, layout, seed), self._processor)
        return Batch(trees, self.engine.prefetch(plan), layout)

    def run[Result](self, batch: Batch, objective: Callable[[Engine, BatchPlan, Sequence[Tree]], Result]) -> Result:
        """If the device runs out of memory, plan smaller and run the whole batch again."""
        while True:
            if batch.layout is not self.layout:
                batch = self.prepare(batch.trees, batch.plan.seed)
            self.engine.recomputed = self.memory.recomputed
            try:
                return objective(self.engine, batch.plan, batch.trees)
            except torch.OutOfMemoryError:
                smaller = self._footprint().smaller_than(self.memory, self._extent.longest_step)
                if smaller is None or is_sharded(self.model):  # the other ranks wait in the middle of a layer
                    raise
            gc.collect()  # outside the handler, whose traceback holds the activations
            self.device.release_cache()
            self._use(smaller)
            self._say(f"warning: The device ran out of memory, so the batch runs again with less: {smaller}.")

    def _use(self, memory: MemoryPlan) -> None:
        self.memory = memory
        self.layout = make_layout(self.model, memory.budget, memory.carry, self._rank, self._ranks)

    def _footprint(self) -> Footprint:
        shards = self._ranks if is_sharded(self.model) else 1
        return Footprint(self.model, self.device, self.paths, shards=shards, media=self._extent.longest_media)
