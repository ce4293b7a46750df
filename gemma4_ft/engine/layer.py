"""The arithmetic of a Gemma 4 decoder layer, as functions of plain tensors with one row for each token.

A layer is `before_attention`, attention, and `after_attention`. Attention stays outside, so that one compiled graph
serves a tree, a KV cache and any kernel. The experts of 26B-A4B cut the second half in two in the same way.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, rms_norm

type Project = Callable[[Tensor, Tensor | None], Sequence[Tensor]]


class Weights(NamedTuple):
    """Those of one layer, under their names in transformers and in `projection_groups`."""

    tensors: dict[str, Tensor]
    projections: dict[str, Project]
    eps: float
    top_k: int

    def norm(self, name: str | None, x: Tensor) -> Tensor:
        """RMSNorm. Without a name it has no scale."""
        return rms_norm(x, x.shape[-1:], self.tensors[name] if name else None, self.eps)


def before_attention(
    hidden: Tensor, cos: Tensor, sin: Tensor, dropout_keys: Tensor | None, weights: Weights
) -> tuple[Tensor, ...]:
    """The query, key and value as [tokens, heads, size]. A layer that shares keys and values gives the query alone."""
    projected = weights.projections["qkv"](weights.norm("input_layernorm", hidden), dropout_keys)
    query, *key_and_value = (states.unflatten(1, (-1, cos.shape[1])) for states in projected)
    query = _rotate(weights.norm("self_attn.q_norm", query), cos, sin)
    if not key_and_value:
        return (query,)
    # In the global layers of the larger sizes, one projection gives both.
    key, value = key_and_value[0], key_and_value[-1]
    return query, _rotate(weights.norm("self_attn.k_norm", key), cos, sin), weights.norm(None, value)


def after_attention(
    hidden: Tensor, attended: Tensor, per_layer_input: Tensor | None, dropout_keys: Tensor | None, weights: Weights
) -> Tensor:
    """`attended` is [tokens, heads * size]."""
    hidden, update = _mlp(hidden, attended, dropout_keys, weights)
    return _finish(hidden, update, per_layer_input, dropout_keys, weights)


def before_experts(
    hidden: Tensor, attended: Tensor, dropout_keys: Tensor | None, weights: Weights
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The residual stream, the dense MLP's output, the experts' input, and each token's experts and their shares."""
    hidden, update = _mlp(hidden, attended, dropout_keys, weights)
    routed = weights.norm(None, hidden) * weights.tensors["router.scale"] * hidden.shape[1] ** -0.5
    (scores,) = weights.projections["router"](routed, dropout_keys)
    shares, chosen = scores.softmax(-1, dtype=torch.float32).topk(weights.top_k)
    shares = shares / shares.sum(-1, keepdim=True) * weights.tensors["router.per_expert_scale"][chosen]
    return hidden, update, weights.norm("pre_feedforward_layernorm_2", hidden), chosen, shares


def after_experts(
    hidden: Tensor,
    dense: Tensor,
    sparse: Tensor,
    per_layer_input: Tensor | None,
    dropout_keys: Tensor | None,
    weights: Weights,
) -> Tensor:
    update = weights.norm("post_feedforward_layernorm_1", dense) + weights.norm("post_feedforward_layernorm_2", sparse)
    return _finish(hidden, update, per_layer_input, dropout_keys, weights)


def _mlp(hidden: Tensor, attended: Tensor, dropout_keys: Tensor | None, weights: Weights) -> tuple[Tensor, Tensor]:
    """The residual stream after attention, and what the MLP makes of it."""
    (mixed,) = weights.projections["output"](attended, dropout_keys)
    hidden = hidden + weights.norm("post_attention_layernorm", mixed)
    gate, up = weights.projections["gate_up"](weights.norm("pre_feedforward_layernorm", hidden), dropout_keys)
    (update,) = weights.projections["down"](gelu(gate, approximate="tanh") * up, dropout_keys)
    return hidden, update


def _finish(
    hidden: Tensor, update: Tensor, per_layer_input: Tensor | None, dropout_keys: Tensor | None, weights: Weights
) -> Tensor:
    hidden = hidden + weights.norm("post_feedforward_layernorm", update)
    if per_layer_input is not None:  # E2B and E4B give each layer an embedding of its own
        (gate,) = weights.projections["per_layer_gate"](hidden, dropout_keys)
        gated = gelu(gate, approximate="tanh") * per_layer_input
        (update,) = weights.projections["per_layer_output"](gated, dropout_keys)
        hidden = hidden + weights.norm("post_per_layer_input_norm", update)
    return (hidden * weights.tensors["layer_scalar"]).to(hidden.dtype)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding of [tokens, heads, size]. `cos` and `sin` are [tokens, size].

    The first half of `sin` comes negated, so that swapping the halves of `states` is all that is left to do.
    """
    swapped = states.unflatten(2, (2, -1)).flip(2).flatten(2)
    return states * cos[:, None] + swapped * sin[:, None]
