"""A recipe's job before any weights are loaded: its data, its length, and whether it fits."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gemma4_ft.conversation import Json
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.memory import GIB, Footprint, MemoryPlan, usable
from gemma4_ft.engine.setup import capacity
from gemma4_ft.engine.tower_memory import MediaFootprint
from gemma4_ft.errors import UsageError
from gemma4_ft.model.adapters import add_adapters, has_expert_adapters, lora_config, saved_config, targeted_towers
from gemma4_ft.model.loading import choose_dtype, empty_model, load_config
from gemma4_ft.model.structure import tower_adapters
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.recipe.data import Trees, join, load_trees, longest_step
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.recipe.schema import DataSource, Recipe
from gemma4_ft.recipe.source import Source
from gemma4_ft.recipe.split import split
from gemma4_ft.recipe.stored_media import longest_media
from gemma4_ft.train.arguments import RECIPE_DEFAULTS
from gemma4_ft.train.batching import epoch_size
from gemma4_ft.train.ranks import launch_id

_TELLING_TOKENS, _TELLING_CONVERSATIONS = 200, 10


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


def load_data(
    recipe: Recipe, checkpoint: Checkpoint, report: Callable[[Summary], None]
) -> tuple[list[Trees], list[Trees]]:
    """The sources to train on, and those held out."""

    def load(source: DataSource, group_by: str | None = None) -> Trees:
        described = Source(source.path, source.weight, recipe.options_of(source), recipe.reading_of(source))
        return load_trees(described, checkpoint, recipe.skip_invalid, group_by, report, launch_id())

    if isinstance(recipe.eval_data, float):
        seed = recipe.trainer.get("data_seed") or recipe.trainer.get("seed", 42)
        return split([load(source, recipe.eval_group) for source in recipe.data], recipe.eval_data, seed)
    return list(map(load, recipe.data)), list(map(load, recipe.eval_data or []))


@dataclass
class Overview:
    recipe: Recipe
    checkpoint: Checkpoint
    train: list[Trees]
    held_out: list[Trees]
    dtype: torch.dtype
    shapes: Any
    """The model with its adapters, on the meta device."""
    footprint: MediaFootprint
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
        device: torch.device,
        ranks: int,
    ) -> "Overview":
        device = torch.device("cuda") if recipe.memory.limit and not torch.cuda.is_available() else device
        dtype = choose_dtype(recipe.precision, device, checkpoint)
        towers = _towers(recipe, train, held_out)
        shapes = adapt(empty_model(load_config(checkpoint, towers), dtype), recipe)

        tables = [part.table for part in train + held_out]
        longest, media = longest_step(tables), longest_media(tables)
        shards = ranks if recipe.parallel == "fsdp2" else 1
        footprint = MediaFootprint(shapes, device.type, media=media, quantize=bool(recipe.quantize), shards=shards)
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

    def facts(self) -> dict[str, Json]:
        """What a run records of its data. `records` are the held-out row numbers, from 0."""

        def describe(part: Trees) -> dict[str, Json]:
            kept = {key: part.manifest[key] for key in ("format", "template", "counts")}
            counts = {"conversations": len(part.table), "trained_tokens": dict(part.trained_tokens())}
            return {"name": part.name, "fingerprint": part.fingerprint, "weight": part.weight, **counts, **kept}

        return {
            "data": [describe(part) for part in self.train],
            "eval_data": [describe(part) | {"records": part.column("record").tolist()} for part in self.held_out],
        }

    def lines(self) -> Iterator[str]:
        footprint, plan = self.footprint, self.plan
        stored = f", {footprint.quantized_share:.0%} of the weights in 4 bits" if footprint.quantized else ""
        yield f"Model     {self.recipe.model}, {str(self.dtype).removeprefix('torch.')}{stored}"
        experts = ", experts adapted" if has_expert_adapters(self.shapes) else ", experts not adapted"
        experts *= bool(getattr(footprint.config, "enable_moe_block", False))
        yield f"Adapter   {footprint.trainable:,} parameters, rank {self.shapes.active_peft_config.r}{experts}"
        for kind in sorted(self.towers):
            state = "adapted" if tower_adapters(self.shapes.get_base_model(), kind) else "frozen"
            yield f"Tower     {kind}, {state}; the longest item has {footprint.media.get(kind, 0):,} tokens"
        for label, parts in (("Train   ", self.train), ("Held out", self.held_out)):
            for part in parts:
                tokens = ", ".join(f"{count:,} {kind}" for kind, count in part.trained_tokens().items())
                weight = f" at weight {part.weight:g}" if part.weight != 1 and parts is self.train else ""
                lost = {kind: n for kind, n in part.manifest["records"].items() if kind != "kept"}
                left_out = "".join(f"; {count:,} {kind}" for kind, count in lost.items())
                yield f"{label}  {part.name}: {len(part.table):,} conversations{weight}; tokens: {tokens}{left_out}"
        yield f"Length    {self.optimizer_steps:,} optimizer steps of {self.recipe.batch_size} conversations"
        yield (
            f"Memory    {plan.total / GIB:.2f} of {self.capacity / GIB:.2f} GiB: longest step {self.longest:,} tokens,"
            f" micro-batches of {plan.budget:,}, {plan.recomputed} of {len(footprint.layers)} layers recomputed"
        )
        sizes = plan.parts | {"per-layer embeddings, on the host and not counted": footprint.host_bytes}
        yield from (f"          {size / GIB:6.2f} GiB {name}" for name, size in sizes.items() if size >= GIB / 200)
        yield from (f"warning: {warning}" for warning in self._warnings())

    def _warnings(self) -> Iterator[str]:
        for part in {part.name: part for part in self.held_out + self.train}.values():
            if findings := ", ".join(f"{count:,} {code}" for code, count in part.manifest["findings"].items()):
                yield f"{part.name} has findings: {findings}. `gemma4-ft validate` shows them."
        if not self.held_out:
            return
        conversations = sum(len(part.table) for part in self.held_out)
        tokens = sum(part.trained_tokens().total() for part in self.held_out)
        if conversations < _TELLING_CONVERSATIONS or tokens < _TELLING_TOKENS:
            yield f"{conversations} held-out conversations with {tokens} trained tokens are too few to tell much."
        seen, held = (np.concatenate([p.column("tree_hash") for p in parts]) for parts in (self.train, self.held_out))
        if overlap := int(np.isin(held, seen).sum()):
            yield f"{overlap:,} held-out conversations are in the training data too, so their loss will flatter."

    def remedy(self) -> str:
        """What would make a job fit that does not."""
        free, ways = MemoryOptions(), []

        def fits(footprint: Footprint, longest: int) -> bool:
            return footprint.plan(self.capacity, longest, free).total <= self.capacity

        if fits(self.footprint, self.longest):
            ways.append("leaving memory.token_budget and memory.recompute_layers out")
        changed = partial(MediaFootprint, self.shapes, self.footprint.device_type, media=self.footprint.media)
        if not self.recipe.quantize and fits(changed(quantize=True), self.longest):
            ways.append("quantize=4bit")
        shorter = (n for n in (1 << power for power in range(18, 7, -1)) if n < self.longest)
        if length := next((n for n in shorter if fits(self.footprint, n)), None):
            ways.append(f"format.max_length={length} format.overlong=drop")
        shards = (n for n in (2, 4, 8) if fits(changed(shards=n), self.longest))
        if not self.recipe.quantize and (count := next(shards, None)):
            ways.append(f"parallel=fsdp2 on {count} such devices")
        least = self.footprint.plan(0, self.longest, free).total
        ways.append(f"a device with {next(n for n in range(1, 1 << 16) if usable(n * GIB) >= least)} GB")
        needs = f"The job needs {self.plan.total / GIB:.1f} GiB and has {self.capacity / GIB:.1f}."
        return f"{needs} It would fit with {', or '.join(ways)}."
