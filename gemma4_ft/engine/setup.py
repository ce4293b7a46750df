"""What follows from a model and its memory: the room that a job has, and the planner's settings."""

from typing import Any

import torch
import torch.distributed as dist

from gemma4_ft.engine.plan.passes import Layout
from gemma4_ft.engine.plan.visibility import ImageAttention
from gemma4_ft.model.device import GIB, Device, usable
from gemma4_ft.model.structure import base_model, first_shared_layer, frozen_values, is_sharded, window_of
from gemma4_ft.recipe.memory_options import MemoryOptions


def capacity(options: MemoryOptions, device: Device, in_use: int = 0) -> float:
    """Bytes for the whole job, of which `in_use` are allocated already. All ranks agree on the least."""
    if options.limit_gib is not None:
        return usable(options.limit_gib * GIB)
    free = torch.tensor(device.free_memory() + in_use)
    if dist.is_initialized():
        dist.all_reduce(free := free.to(device.where), dist.ReduceOp.MIN)
    return int(free)


def make_layout(model: Any, budget: int, carry: bool = True, rank: int = 0, ranks: int = 1) -> Layout:
    base = base_model(model)
    decoder = base.model.language_model
    config, shared_from = decoder.config, first_shared_layer(decoder.config)
    early, late = frozen_values(decoder.layers[:shared_from]), frozen_values(decoder.layers[shared_from:])
    return Layout(
        windows={kind: window_of(config, kind) for kind in config.layer_types},
        budget=budget,
        carry=carry,
        shares_kv=shared_from < config.num_hidden_layers,
        scored_cost=(late + base.lm_head.weight.numel()) / early,
        rank=rank,
        ranks=ranks,
        lockstep=is_sharded(model),
        image_attention=_image_attention(config),
    )


def _image_attention(config: Any) -> dict[str, ImageAttention]:
    """As in transformers: 12B sees a whole image in every layer, and 26B-A4B and 31B both ways in the sliding ones."""
    if config.use_bidirectional_attention != "vision":
        return {}
    if config.model_type.startswith("gemma4_unified"):
        return dict.fromkeys(config.layer_types, "whole")
    return {"sliding_attention": "window"}
