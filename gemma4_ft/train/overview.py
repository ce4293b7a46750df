"""A recipe's job before any weights are loaded: its data, its length, and whether it fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.memory import Footprint, MemoryPlan
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.engine.setup import capacity
from gemma4_ft.errors import UsageError
from gemma4_ft.model.adapters import add_adapters, has_expert_adapters, lora_config, saved_config, targeted_towers
from gemma4_ft.model.device import GIB, Device, usable
from gemma4_ft.model.loading import empty_model, load_config
from gemma4_ft.model.structure import has_experts, tower_adapters
from gemma4_ft.recipe.data import Trees, join, longest_step
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.recipe.schema import Recipe
from gemma4_ft.recipe.stored_media import longest_media
from gemma4_ft.train.arguments import RECIPE_DEFAULTS
from gemma4_ft.train.batching import epoch_size
from gemma4_ft.train.job_data import data_lines, data_warnings


def start_folder(recipe: Recipe) -> Path | None:
    if recipe.lora.start_from is None:
        return None
    folder = Path(recipe.lora.start_from)
    return folder / "adapter" if (folder / "adapter").is_dir() else folder


def adapt(model: Any, recipe: Recipe) -> Any:
    if folder := start_folder(recipe):
        return add_adapters(model, saved_config(folder))
    settings = recipe.lora.model_dump(exclude={"experts", "towers", "start_from"})
    if settings["alpha"] == int(settings["alpha"]):
        settings["alpha"] = int(settings["alpha"])
    return add_adapters(model, lora_config(settings), recipe.lora.experts, recipe.lora.towers)


def _towers(recipe: Recipe, train: list[Trees], held_out: list[Trees]) -> frozenset[str]:
    """The kinds whose towers are loaded: those in the data, and those that have adapters."""
    if folder := start_folder(recipe):
        adapted = targeted_towers(saved_config(folder).target_modules)
    else:
        adapted = targeted_towers(getattr(recipe.lora, "target_modules", None)).union(recipe.lora.towers)
        if idle := adapted - longest_media(part.table for part in train).keys():
            raise UsageError(
                f"The training data has no {min(idle)}, so adapters on that tower would never learn. Remove them."
            )
    return adapted.union(longest_media(part.table for part in train + held_out))


@dataclass
class Overview:
    recipe: Recipe
    checkpoint: Checkpoint
    train: list[Trees]
    held_out: list[Trees]
    dtype: torch.dtype
    shapes: Any
    """The model with its adapters, on the meta device."""
    footprint: Footprint
    capacity: float
    longest: int
    plan: MemoryPlan
    towers: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        checkpoint: Checkpoint,
        train: list[Trees],
        held_out: list[Trees],
        where: torch.device,
        ranks: int,
        dry_run: bool = True,
    ) -> "Overview":
        device = Device.of(where)
        if recipe.memory.limit_gib and not device.is_cuda and dry_run:
            device = Device.planned(recipe.memory.limit_gib)
        dtype = device.dtype_for(recipe.precision, checkpoint)
        towers = _towers(recipe, train, held_out)
        shapes = adapt(empty_model(load_config(checkpoint, towers), dtype), recipe)
        paths = FastPaths.best(device, shapes.config.text_config, dtype, recipe.compile)

        tables = [part.table for part in train + held_out]
        longest, media = longest_step(tables), longest_media(tables)
        shards = ranks if recipe.parallel == "fsdp2" else 1
        footprint = Footprint(shapes, device, paths, bool(recipe.quantize), shards, media)
        room = capacity(recipe.memory, device)
        plan = footprint.plan(room, longest, recipe.memory)
        return cls(recipe, checkpoint, train, held_out, dtype, shapes, footprint, room, longest, plan, towers)

    @property
    def fits(self) -> bool:
        return self.plan.total <= self.capacity

    @property
    def optimizer_steps(self) -> int:
        settings: dict[str, Any] = RECIPE_DEFAULTS | self.recipe.trainer
        per_epoch = math.ceil(epoch_size(join(self.train)[1]) / self.recipe.batch_size)
        steps = settings.get("max_steps", -1)
        return int(steps) if steps > 0 else math.ceil(per_epoch * settings["num_train_epochs"])

    def lines(self) -> Iterator[str]:
        footprint, plan = self.footprint, self.plan
        stored = f", {footprint.quantized_share:.0%} of the weights in 4 bits" if footprint.quantized else ""
        yield f"Model     {self.recipe.model}, {str(self.dtype).removeprefix('torch.')}{stored}"
        yield footprint.paths.describe(footprint.device, self.dtype)
        experts = ""
        if has_experts(footprint.config):
            experts = ", experts adapted" if has_expert_adapters(self.shapes) else ", experts not adapted"
        yield f"Adapter   {footprint.trainable:,} parameters, rank {self.shapes.active_peft_config.r}{experts}"
        for kind in sorted(self.towers):
            state = "adapted" if tower_adapters(self.shapes.get_base_model(), kind) else "frozen"
            yield f"Tower     {kind}, {state}; the longest item has {footprint.media.get(kind, 0):,} tokens"
        yield from data_lines(self.train, self.held_out)
        yield f"Length    {self.optimizer_steps:,} optimizer steps of {self.recipe.batch_size} conversations"
        yield (
            f"Memory    {plan.total / GIB:.2f} of {self.capacity / GIB:.2f} GiB: longest step {self.longest:,} tokens,"
            f" micro-batches of {plan.budget:,}, {plan.recomputed} of {len(footprint.layers)} layers recomputed"
        )
        sizes = plan.parts | {"per-layer embeddings, on the host and not counted": 2 * footprint.host_values}
        yield from (f"          {size / GIB:6.2f} GiB {name}" for name, size in sizes.items() if size >= GIB / 200)
        yield from (f"warning: {warning}" for warning in data_warnings(self.train, self.held_out))

    def remedy(self) -> str:
        """What would make a job fit that does not."""
        free, ways = MemoryOptions(), []

        def fits(footprint: Footprint, longest: int) -> bool:
            return footprint.plan(self.capacity, longest, free).total <= self.capacity

        if fits(self.footprint, self.longest):
            ways.append("leaving memory.token_budget and memory.recompute_layers out")
        changed = partial(
            Footprint, self.shapes, self.footprint.device, self.footprint.paths, media=self.footprint.media
        )
        if not self.recipe.quantize and fits(changed(quantize=True), self.longest):
            ways.append("quantize=4bit")
        shorter = (n for n in (1 << power for power in range(18, 7, -1)) if n < self.longest)
        if (length := next((n for n in shorter if fits(self.footprint, n)), None)) and (way := self._dropping(length)):
            ways.append(way)
        shards = (n for n in (2, 4, 8) if fits(changed(shards=n), self.longest))
        if not self.recipe.quantize and (count := next(shards, None)):
            ways.append(f"parallel=fsdp2 on {count} such devices")
        least = self.footprint.plan(0, self.longest, free).total
        ways.append(f"a device with {next(n for n in range(1, 1 << 16) if usable(n * GIB) >= least)} GB")
        needs = f"The job needs {self.plan.total / GIB:.1f} GiB and has {self.capacity / GIB:.1f}."
        return f"{needs} It would fit with {', or '.join(ways)}."

    def _dropping(self, length: int) -> str | None:
        """The advice to drop longer steps, with its price. It is no advice if most of the data would go."""
        lengths = [step.length for part in self.train for tree in part.trees() for step in tree.steps]
        dropped = sum(each > length for each in lengths)
        if 2 * dropped > len(lengths):
            return None
        return f"format.max_length={length} format.overlong=drop, which drops {dropped:,} of {len(lengths):,} steps"
