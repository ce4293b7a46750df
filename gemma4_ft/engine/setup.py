"""How a model will be run: the memory plan, and the planner's and engine's settings that follow from it."""

import os
from typing import Any

import torch
import torch.distributed as dist

from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.kernels import compiler_works
from gemma4_ft.engine.memory import GIB, Footprint, MemoryPlan, free_memory, usable
from gemma4_ft.engine.plan.blocks import Sight
from gemma4_ft.engine.plan.passes import Layout
from gemma4_ft.model.structure import first_shared_layer
from gemma4_ft.recipe.memory_options import MemoryOptions

_WORTH_COMPILING = 512  # hidden size


def capacity(options: MemoryOptions, device: torch.device, in_use: int = 0) -> float:
    """Bytes for the whole job, of which `in_use` are allocated already. All ranks agree on the least."""
    if options.limit_gib is not None:
        return usable(options.limit_gib * GIB)
    free = torch.tensor(free_memory(device, int(os.environ.get("LOCAL_WORLD_SIZE", "1"))) + in_use)
    if dist.is_initialized():
        dist.all_reduce(free := free.to(device), dist.ReduceOp.MIN)
    return int(free)


def make_layout(footprint: Footprint, plan: MemoryPlan, rank: int = 0, ranks: int = 1, sharded: bool = False) -> Layout:
    config = footprint.config
    return Layout(
        windows={kind: config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types},
        budget=plan.budget,
        carry=plan.carry,
        shares_kv=first_shared_layer(config) < config.num_hidden_layers,
        scored_cost=footprint.scored_cost,
        group_pairs=footprint.group_pairs,
        rank=rank,
        ranks=ranks,
        lockstep=sharded,
        sights=_sights(config),
    )


def _sights(config: Any) -> dict[str, Sight]:
    """As in transformers: 12B sees a whole image in every layer, and 26B-A4B and 31B both ways in the sliding ones."""
    if config.use_bidirectional_attention != "vision":
        return {}
    if config.model_type.startswith("gemma4_unified"):
        return dict.fromkeys(config.layer_types, "whole")
    return {"sliding_attention": "window"}


def make_engine(footprint: Footprint, plan: MemoryPlan, device: torch.device, compile: bool | None = None) -> Engine:
    """By default kernels are compiled for every published size, and not for toy models, which would only wait."""
    wanted = footprint.config.hidden_size >= _WORTH_COMPILING if compile is None else compile
    return Engine(plan.recomputed, wanted and compiler_works(device))
