"""One pass through the text decoder's own layers, over a piece of a prefix tree."""

from collections import UserDict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gemma4_ft.engine.attention import TreeMask
from gemma4_ft.engine.head import token_losses
from gemma4_ft.engine.plan.passes import Pass
from gemma4_ft.engine.stack import Stack
from gemma4_ft.engine.towers import Towers
from gemma4_ft.model.structure import first_shared_layer


def run_pass(model: Any, tree_pass: Pass, stack: Stack, towers: Towers, recomputed: int) -> Tensor:
    """The loss of each target. The last `recomputed` layers keep only their input for the backward pass."""
    decoder, weight = model.model.language_model, model.lm_head.weight
    config, device = decoder.config, weight.device
    with torch.autocast("cuda" if weight.is_cuda else "cpu", torch.bfloat16, enabled=weight.dtype == torch.bfloat16):
        if tree_pass.media:  # soft tokens look up the per-layer embedding of padding
            tree_pass = replace(tree_pass, ids=np.where(tree_pass.ids < 0, config.pad_token_id, tree_pass.ids))
        host_ids = torch.from_numpy(tree_pass.ids)[None]
        current = _on_device(tree_pass, device)
        hidden = towers.merge(decoder.embed_tokens(current.ids[None]), current.media)
        per_layer = per_layer_inputs(decoder, host_ids, hidden)
        positions, plans, scoring = current.positions[None], current.attention, current.scoring
        rotations = {kind: decoder.rotary_emb(hidden, positions, kind) for kind in plans}

        shared_from, sources = first_shared_layer(config), {}
        shared_states: UserDict[str, Any] = UserDict()  # FSDP would give each layer its own copy of a plain dict
        for index, (layer, kind) in enumerate(zip(decoder.layers, config.layer_types, strict=True)):
            if index == shared_from:
                if scoring is None:
                    break
                hidden, plans = hidden[:, scoring.rows], scoring.attention
                per_layer = None if per_layer is None else per_layer[:, scoring.rows]
                rotations = {kind: tuple(part[:, scoring.rows] for part in pair) for kind, pair in rotations.items()}
            if index < shared_from:
                sources[kind] = index
            inputs = {
                "attention_mask": TreeMask(plans[kind], current, stack, sources[kind], index < shared_from),
                "position_embeddings": rotations[kind],
                "shared_kv_states": shared_states,
                **({} if per_layer is None else {"per_layer_input": per_layer[:, :, index]}),
            }
            if torch.is_grad_enabled() and index >= len(decoder.layers) - recomputed:
                # Reentrant checkpointing would cut the gradient of shared keys and values.
                hidden = checkpoint(layer, hidden, use_reentrant=False, **inputs)
            else:
                hidden = layer(hidden, **inputs)

        if scoring is None:
            return hidden.new_zeros(0)
        rows = scoring.targets.node if shared_from < len(decoder.layers) else scoring.rows[scoring.targets.node]
        hidden = decoder.norm(hidden[0].index_select(0, rows))
        return token_losses(hidden, weight, scoring.targets.token, config.final_logit_softcapping)


def per_layer_inputs(decoder: Any, host_ids: Tensor, embeddings: Tensor) -> Tensor | None:
    if not getattr(decoder.config, "hidden_size_per_layer_input", 0):
        return None
    ids = host_ids.to(decoder.embed_tokens_per_layer.weight.device)
    return decoder.project_per_layer_inputs(embeddings, decoder.get_per_layer_inputs(ids, None))


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _on_device(value: Any, device: torch.device) -> Any:
    """The same structure with tensors for arrays."""
    if isinstance(value, np.ndarray):
        return to_device(value, device)
    if isinstance(value, Pass):
        return replace(value, **{name: _on_device(getattr(value, name), device) for name in value.__slots__})
    if isinstance(value, dict):
        return {key: _on_device(item, device) for key, item in value.items()}
    if isinstance(value, list):
        return [_on_device(item, device) for item in value]
    if isinstance(value, tuple):
        return type(value)(*(_on_device(item, device) for item in value))
    return value
