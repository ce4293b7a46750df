"""The output head and the loss in one sweep over the vocabulary, which also forms the gradient. No logits are kept."""

from typing import Any

import torch
from torch import Tensor

from gemma4_ft.engine.kernels import rival_scores, soft_capped

ROWS = 2048


def tile_elements(device_type: str) -> int:
    """Logits computed at a time: few enough for a CPU's cache, or enough to keep a GPU busy."""
    return 1 << (22 if device_type == "cpu" else 25)


def token_losses(hidden: Tensor, weight: Tensor, tokens: Tensor, cap: float | None) -> Tensor:
    """The negative log-likelihood of `tokens[i]` after `hidden[i]`, in fp32. `weight` is frozen."""
    return _Head.apply(hidden, weight, tokens, cap, torch.is_grad_enabled() and hidden.requires_grad)


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, tokens: Tensor, cap: float | None, train: bool) -> Tensor:
        parts = -(-len(hidden) // ROWS)
        swept = [
            _sweep(rows, weight, targets, cap, train)
            for rows, targets in zip(hidden.tensor_split(parts), tokens.tensor_split(parts), strict=True)
        ]
        ctx.save_for_backward(torch.cat([gradient for _, gradient in swept]))
        return torch.cat([losses for losses, _ in swept])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        return (gradient * grad[:, None]).to(gradient.dtype), None, None, None, None


def _sweep(hidden: Tensor, weight: Tensor, tokens: Tensor, cap: float | None, train: bool) -> tuple[Tensor, Tensor]:
    """The target is kept apart from its rivals, so that 1 - p stays exact in bf16 when p is close to 1."""
    wanted = weight[tokens].float()
    logit, slope = soft_capped((hidden.float() * wanted).sum(1, keepdim=True), cap)
    peak = logit[:, 0].clone()
    rivals, pull = torch.zeros_like(peak), torch.zeros_like(wanted)
    width = tile_elements(hidden.device.type) // ROWS
    tokens = tokens.int()
    for start in range(0, len(weight), width):
        tile = weight[start : start + width]
        new_peak, scores, slopes = rival_scores(hidden @ tile.T, tokens - start, peak, cap)
        shrink, peak = (peak - new_peak).exp(), new_peak
        rivals = torch.addcmul(scores, rivals, shrink)
        if train:
            pull.mul_(shrink[:, None]).add_(slopes @ tile)
    total = rivals + (logit[:, 0] - peak).exp()
    gradient = (pull - rivals[:, None] * slope * wanted) / total[:, None]
    return total.log() + peak - logit[:, 0], gradient.to(hidden.dtype)
