"""Attention over a prefix tree, registered with transformers' `AttentionInterface`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from gemma4_ft.engine.plan.blocks import BLOCK, AttentionPlan, Group
from gemma4_ft.engine.plan.passes import Pass
from gemma4_ft.engine.stack import Stack

NAME = "gemma4_ft_tree"
# Not cuDNN, which builds a graph for every new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True, slots=True)
class TreeMask:
    """What one layer gets in place of an attention mask. Its keys and values are those of layer `source`."""

    plan: AttentionPlan
    current: Pass
    stack: Stack
    source: int
    owns_keys: bool

    @property
    def carried(self) -> slice:
        return slice(self.plan.carried_from, self.current.carried)


def tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if mask.current.scoring is None:
        mask.stack.push(mask.source, mask.current.carried, key, value)
    return _TreeAttention.apply(query, key, value, mask, scaling)[None], None


class _TreeAttention(torch.autograd.Function):
    """All tensors are [tokens, heads, size]. Gathered keys are copies, so the backward pass gathers them again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: TreeMask, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.mask, ctx.scale = mask, scale
        output = torch.empty_like(blocks := _blocks(query))
        for group, inputs in _gathered(blocks, key, value, mask):
            output[group.blocks] = attend(inputs, _visible(group, mask.plan.window), scale)
        return output.flatten(0, 1)[: len(query)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value), mask = ctx.saved_tensors, ctx.mask
        carried = mask.carried.stop - mask.carried.start
        grad_blocks = _blocks(grad)
        grad_query = torch.empty_like(grad_blocks)
        grad_states = key.new_zeros(2, carried + len(key), *key.shape[1:], dtype=torch.float32)
        for group, inputs in _gathered(_blocks(query), key, value, mask):
            with torch.enable_grad():
                inputs = [tensor.detach().requires_grad_() for tensor in inputs]
                output = attend(inputs, _visible(group, mask.plan.window), ctx.scale)
            grad_query[group.blocks], *grads = torch.autograd.grad(output, inputs, grad_blocks[group.blocks])
            for total, part in zip(grad_states, grads, strict=True):
                total.index_add_(0, group.keys[0].flatten(), part.flatten(0, 1).float())

        mask.stack.credit(mask.source, mask.carried, grad_states[:, :carried])
        own = grad_states[:, carried:]
        if mask.owns_keys and mask.source in mask.stack.owed:
            own.index_add_(1, mask.current.owed_rows, mask.stack.owed.pop(mask.source).float())
        return grad_query.flatten(0, 1)[: len(query)], *own.to(key.dtype), None, None


def attend(inputs: list[Tensor], visible: Tensor, scale: float) -> Tensor:
    """The query is [blocks, BLOCK, heads, size], the key and the value [blocks, keys, key heads, size].

    The query heads of one key head are folded into the query axis, since a mask with `enable_gqa` is slow on CUDA.
    """
    query, key, value = inputs
    heads = key.shape[2]
    folded = query.unflatten(2, (heads, -1)).transpose(1, 2)  # [blocks, key heads, BLOCK, group, size]
    key, value, visible = key.transpose(1, 2), value.transpose(1, 2), visible[:, None, :, None]
    if query.device.type == "cpu" and query.dtype == torch.bfloat16:
        # The CPU's fused kernel does not use the bf16 matrix instructions that plain products do.
        scores = (folded.flatten(2, 3) @ key.mT).unflatten(2, (BLOCK, -1))
        bias = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
        output = torch.add(bias, scores, alpha=scale).softmax(-1).flatten(2, 3) @ value
    else:
        visible = visible.expand(-1, -1, -1, folded.shape[3], -1).flatten(2, 3)
        with sdpa_kernel(_KERNELS):
            output = scaled_dot_product_attention(folded.flatten(2, 3), key, value, visible, scale=scale)
    return output.unflatten(2, (BLOCK, -1)).transpose(1, 2).flatten(2, 3)


def _blocks(states: Tensor) -> Tensor:
    return pad(states, (0, 0, 0, 0, 0, -len(states) % BLOCK)).unflatten(0, (-1, BLOCK))


def _gathered(blocks: Tensor, key: Tensor, value: Tensor, mask: TreeMask) -> Iterator[tuple[Group, list[Tensor]]]:
    joined = mask.stack.join(mask.source, mask.carried, key, value)
    for group in mask.plan.groups:
        rows = group.keys[0]
        states = [each.index_select(0, rows.flatten()).unflatten(0, rows.shape) for each in joined]
        yield group, [blocks.index_select(0, group.blocks), *states]


def _visible(group: Group, window: int | None) -> Tensor:
    node, position = group.queries[..., None]
    _, first, end, key_position = group.keys[:, :, None]
    visible = (first <= node) & (node < end)
    return visible if window is None else visible & (position - window < key_position)
