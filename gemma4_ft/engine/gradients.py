"""All gradients in one flat buffer, so that summing, reducing and clipping them are a few kernels."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn


class FlatGradients:
    """There is a buffer for each dtype, which is nearly always just fp32."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        by_dtype: dict[torch.dtype, list[nn.Parameter]] = defaultdict(list)
        for weight in weights:
            by_dtype[weight.dtype].append(weight)
        self._buffers: list[Tensor] = []
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for group in by_dtype.values():
            sizes = [weight.numel() for weight in group]
            self._buffers.append(buffer := group[0].new_zeros(sum(sizes)))
            self._views += [
                (each, part.view(each.shape)) for each, part in zip(group, buffer.split(sizes), strict=True)
            ]

    def zero(self) -> None:
        self.detach()
        torch._foreach_zero_(self._buffers)

    def collect(self) -> None:
        """Move the gradients of a backward pass into the buffer. Autograd would add each with a kernel of its own."""
        found = [(view, weight.grad) for weight, view in self._views if weight.grad is not None]
        if found:  # a pass without media gives none to the adapters of a tower
            torch._foreach_add_([view for view, _ in found], [grad for _, grad in found])
        self.detach()

    def attach(self) -> None:
        """Show the sums to the optimizer."""
        for weight, view in self._views:
            weight.grad = view

    def detach(self) -> None:
        for weight, _ in self._views:
            weight.grad = None

    def sum_over_ranks(self) -> None:
        for buffer in self._buffers:
            dist.all_reduce(buffer)

    def norm(self) -> Tensor:
        return nn.utils.get_total_norm(self._buffers)

    def clip(self, most: float, norm: Tensor) -> None:
        """As `clip_grad_norm_` does."""
        factor = (most / (norm + 1e-6)).clamp(max=1.0)
        for buffer in self._buffers:
            buffer.mul_(factor)
