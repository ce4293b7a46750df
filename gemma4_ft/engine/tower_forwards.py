"""Other forwards, with the same results, for the modules of a tower: faster if it is frozen, and leaner if not."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gemma4_ft.engine.plan.passes import BatchPlan
from gemma4_ft.engine.swaps import Forward, swap_attention
from gemma4_ft.model.structure import tower_adapters, tower_layers

_ATTENTION, _QUERIES = "gemma4_ft_patches", 512
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def tower_forwards(model: Any, plan: BatchPlan, undo: ExitStack) -> Iterator[tuple[nn.Module, Forward]]:
    """Each module whose forward is to be replaced for this plan. Any other change is taken back by `undo`."""
    weight = model.lm_head.weight
    for kind in {item.kind for item in plan.items.values()}:
        layers = tower_layers(model, kind)
        if tower_adapters(model, kind):
            # Only each layer's input is kept, for a picture has nine patches for every token of the decoder.
            yield from ((layer, partial(checkpoint, layer.forward, use_reentrant=False)) for layer in layers)
        elif layers and weight.is_cpu:
            for module in (module for layer in layers for module in layer.modules()):
                if getattr(module, "use_clipped_linears", False):
                    yield module, partial(_clipped, module.linear, [getattr(module, name).item() for name in _BOUNDS])
            if kind == "image" and weight.dtype == torch.bfloat16:
                swap_attention(model.model.vision_tower.config, _ATTENTION, _patch_attention, undo)


def _clipped(linear: Any, bounds: list[float], x: Tensor) -> Tensor:
    """A CPU clamps to numbers several times as fast as to tensors."""
    return linear(x.clamp(*bounds[:2])).clamp_(*bounds[2:])


def _patch_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **__: Any
) -> tuple[Tensor, None]:
    """The CPU's fused kernel does not use its bf16 matrix instructions. No picture is padded, so there is no mask."""
    keys, values = (states.repeat_interleave(module.num_key_value_groups, 1).flatten(0, 1) for states in (key, value))
    parts = [
        (block @ keys[head].T).softmax(-1) @ values[head]
        for head, queries in enumerate((query * scaling).flatten(0, 1))
        for block in queries.split(_QUERIES)
    ]
    return torch.cat(parts).view(query.shape).transpose(1, 2), None
