"""The output head: each target's log-probability and its gradient, in one sweep over the vocabulary.

With capped logits z = cap * tanh(h @ W.T / cap), slopes s = dz / d(h @ W.T), e = exp(z - m) and the target t:

    others   = sum of e[v]               over v != t
    weighted = sum of e[v] * s[v] * W[v] over v != t
    log p    = z[t] - m - log(others + e[t])
    d log p / dh = (others * s[t] * W[t] - weighted) / (others + e[t])

Both sums grow tile by tile, as in an online softmax: when the running maximum m rises, they are scaled down. So no
logits are kept, and the backward pass only scales a row. Keeping the target out of the sums keeps 1 - p exact in bf16
when p is close to 1.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemma4_ft.engine.compiling import call_compiled, call_eager

ROWS = 2048


def tile_elements(on_cpu: bool) -> int:
    """Logits computed at a time: few enough for a CPU's cache, or enough to keep a GPU busy."""
    return 1 << (22 if on_cpu else 25)


def target_log_probs(
    hidden: Tensor, weight: Tensor, tokens: Tensor, cap: float | None, compile: bool = False
) -> Tensor:
    """The log-probability of `tokens[i]` after `hidden[i]`, in fp32. `weight` is frozen."""
    return _Head.apply(hidden, weight, tokens, cap, compile, torch.is_grad_enabled() and hidden.requires_grad)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, cap: float | None, compile: bool, train: bool
    ) -> Tensor:
        parts = -(-len(hidden) // ROWS)
        swept = [
            _sweep(rows.detach(), weight.detach(), targets, cap, compile, train)
            for rows, targets in zip(hidden.tensor_split(parts), tokens.tensor_split(parts), strict=True)
        ]
        if train:
            ctx.save_for_backward(torch.cat([gradient for _, gradient in swept]))
        return torch.cat([log_probs for log_probs, _ in swept])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient * grad[:, None]).to(gradient.dtype), None, None, None, None, None


class _Tile(NamedTuple):
    weight: Tensor  # [part of the vocabulary, hidden]
    cap: float | None


def _sweep(
    hidden: Tensor, weight: Tensor, tokens: Tensor, cap: float | None, compile: bool, train: bool
) -> tuple[Tensor, Any]:
    target_rows = weight.index_select(0, tokens).float()
    target_logit, target_slope = _soft_capped((hidden.float() * target_rows).sum(1), cap)
    maximum, others = target_logit, torch.zeros_like(target_logit)
    weighted = torch.zeros_like(target_rows) if train else None
    column = tokens.to(torch.int32, copy=True)

    call = call_compiled if compile else call_eager
    for tile in weight.split(tile_elements(hidden.is_cpu) // ROWS):
        column, maximum, others, weighted = call(
            _add_tile, (), hidden, column, maximum, others, weighted, _Tile(tile.detach(), cap)
        )

    total = others + (target_logit - maximum).exp()
    log_probs = target_logit - maximum - total.log()
    if weighted is None:
        return log_probs, None
    gradient = ((others * target_slope)[:, None] * target_rows - weighted) / total[:, None]
    return log_probs, gradient.to(hidden.dtype)


def _add_tile(
    hidden: Tensor, column: Tensor, maximum: Tensor, others: Tensor, weighted: Tensor | None, tile: _Tile
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Move the running values on by one tile. `column` is the target's, counted from the start of the tile."""
    raw = hidden @ tile.weight.T
    new_maximum = torch.maximum(maximum, _soft_capped(raw.amax(1), tile.cap)[0])  # the cap keeps the order
    rescale = (maximum - new_maximum).exp()
    logits, slopes = _soft_capped(raw, tile.cap)
    is_target = torch.arange(raw.shape[1], device=raw.device, dtype=column.dtype) == column[:, None]
    exponentials = torch.where(is_target, 0.0, (logits - new_maximum[:, None]).exp())
    others = others * rescale + exponentials.sum(1)
    if weighted is not None:
        weighted = weighted * rescale[:, None] + (exponentials * slopes).to(raw.dtype) @ tile.weight
    return column - raw.shape[1], new_maximum, others, weighted


def _soft_capped(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """The capped logits in fp32, and the slope of the cap."""
    if cap is None:
        return logits.float(), 1.0
    squashed = (logits.float() / cap).tanh()
    return squashed * cap, 1 - squashed.square()
