"""Tree attention through `scaled_dot_product_attention`, which runs on any device.

Each block of queries gathers the keys that it sees, and blocks with about as many keys run as one batch. Gathered keys
are copies, so the backward pass gathers them again instead of keeping them.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from gemma4_ft.engine.plan.visibility import BLOCK, Visibility, padded_queries, sees

_KEY_MULTIPLE = 64  # key counts are rounded up, so that kernels meet few distinct shapes
_FEW_KEYS = 4 * BLOCK


class Batch(NamedTuple):
    """Blocks of queries that are computed in one call."""

    blocks: Any  # [blocks]: which they are
    queries: Any  # [2, blocks, BLOCK]: node and position
    rows: Any  # [blocks, keys]: the keys that each gathers
    keys: Any  # [3, blocks, keys]: their first, end and expiry


class OneBlock(NamedTuple):
    """A pass so small that gathering would cost more than it saves."""

    visible: Any  # [1, queries, keys]


class Sdpa:
    """A batch holds at most `most_pairs` pairs of query and key, unless it is a single block."""

    name = "SDPA"

    def __init__(self, most_pairs: int) -> None:
        self.most_pairs = most_pairs

    def plan(self, visibility: Visibility) -> OneBlock | list[Batch]:
        queries, keys, seen = visibility
        if len(seen) == 1 and keys.shape[1] <= _FEW_KEYS:
            return OneBlock(sees(*queries[:, :, None], *keys[:, None])[None])
        queries = padded_queries(queries, len(seen) * BLOCK).reshape(2, -1, BLOCK)
        batches = []
        for blocks, width in self._similar([len(rows) for rows in seen]):
            rows, real = np.zeros((len(blocks), width), np.int64), np.zeros((len(blocks), width), bool)
            for number, block in enumerate(blocks):
                rows[number, : len(seen[block])] = seen[block]
                real[number, : len(seen[block])] = True
            # Padding gets an empty subtree, so no query sees it.
            batches.append(Batch(np.array(blocks), queries[:, blocks], rows, keys[:, rows] * real))
        return batches

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, plan: OneBlock | list[Batch]) -> Tensor:
        if isinstance(plan, OneBlock):
            return masked_attention(query[None], key[None], value[None], plan.visible.bool())[0].flatten(1)
        return _GatheredAttention.apply(query, key, value, plan).flatten(1)

    def _similar(self, lengths: list[int]) -> list[tuple[list[int], int]]:
        """Batches of blocks and their padded key count. No block is padded to more than twice its keys."""
        batches: list[tuple[list[int], int]] = []
        for block in sorted(range(len(lengths)), key=lambda block: -lengths[block]):
            width = -(-lengths[block] // _KEY_MULTIPLE) * _KEY_MULTIPLE
            blocks, widest = batches[-1] if batches else ([], 0)
            if blocks and 2 * width > widest and (len(blocks) + 1) * BLOCK * widest <= self.most_pairs:
                blocks.append(block)
            else:
                batches.append(([block], width))
        return batches


def without_cudnn() -> AbstractContextManager[Any]:
    """cuDNN builds a graph for every new shape, and here shapes hardly ever repeat."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """States are [batch, tokens, heads, size], and `visible` is [batch, queries, keys].

    The query heads of one key head are folded into the query axis, since a mask with `enable_gqa` is slow on CUDA.
    """
    queries, key_heads = query.shape[1], key.shape[2]
    folded = query.unflatten(2, (key_heads, -1)).transpose(1, 2)  # [batch, key heads, queries, group, size]
    key, value, visible = key.transpose(1, 2), value.transpose(1, 2), visible[:, None, :, None]
    if query.is_cpu and query.dtype == torch.bfloat16:
        # The CPU's fused kernel does not use the bf16 matrix instructions that plain products do.
        scores = (folded.flatten(2, 3) @ key.mT).unflatten(2, (queries, -1))
        bias = torch.where(visible, 0.0, -torch.inf).to(query.dtype)
        output = (scores + bias).softmax(-1).flatten(2, 3) @ value
    else:
        visible = visible.expand(-1, -1, -1, folded.shape[3], -1).flatten(2, 3)
        output = scaled_dot_product_attention(folded.flatten(2, 3), key, value, visible, scale=1.0)
    return output.unflatten(2, (queries, -1)).transpose(1, 2).flatten(2, 3)


class _GatheredAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, batches: list[Batch]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.batches = batches
        blocks = _in_blocks(query)
        output = torch.empty_like(blocks)
        for batch, states, visible in _gathered(blocks, key, value, batches):
            output[batch.blocks] = masked_attention(*states, visible)
        return output.flatten(0, 1)[: len(query)]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        grad_blocks = _in_blocks(grad)
        grad_query = torch.empty_like(grad_blocks)
        grad_key_and_value = key.new_zeros(2, *key.shape, dtype=torch.float32)  # many blocks add to one key
        for batch, states, visible in _gathered(_in_blocks(query), key, value, ctx.batches):
            with torch.enable_grad():
                for each in states:
                    each.requires_grad_()
                output = masked_attention(*states, visible)
            grad_query[batch.blocks], *grads = torch.autograd.grad(output, states, grad_blocks[batch.blocks])
            for total, part in zip(grad_key_and_value, grads, strict=True):
                total.index_add_(0, batch.rows.flatten().long(), part.flatten(0, 1).float())
        return grad_query.flatten(0, 1)[: len(query)], *grad_key_and_value.to(key.dtype), None


def _in_blocks(states: Tensor) -> Tensor:
    return pad(states, (0, 0, 0, 0, 0, -len(states) % BLOCK)).unflatten(0, (-1, BLOCK))


def _gathered(
    blocks: Tensor, key: Tensor, value: Tensor, batches: list[Batch]
) -> Iterator[tuple[Batch, tuple[Tensor, Tensor, Tensor], Tensor]]:
    for batch in batches:
        keys, values = (
            each.index_select(0, batch.rows.flatten()).unflatten(0, batch.rows.shape) for each in (key, value)
        )
        visible = sees(*batch.queries[..., None], *batch.keys[:, :, None])
        yield batch, (blocks.index_select(0, batch.blocks), keys, values), visible
