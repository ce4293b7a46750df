"""The keys and values that are carried from one pass to another, and their gradients.

The queries of a pass also see its ancestors, which lie in other passes. Those ancestors are one path from the root, so
their keys and values form a stack that is indexed by depth. For each layer:

1. A fill pass computes them without gradients, and pushes them.
2. Each pass that sees them adds their gradient to the stack.
3. The pass that holds those tokens runs later. It adds the stack's gradient to that of its own keys and values, and
   backpropagates the sum. By the chain rule that is the gradient of the uncut tree.
"""

from typing import Any

import torch
from torch import Tensor

from gemma4_ft.engine.plan.passes import Handover


class CarriedKV:
    """For each layer that makes keys and values, a stack of shape [2, depth, heads, size]."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.states: dict[int, Tensor] = {}
        self.gradients: dict[int, Tensor] = {}

    def push(self, layer: int, depth: int, key: Tensor, value: Tensor) -> None:
        if layer not in self.states:
            self.states[layer] = key.new_empty(2, self.depth, *key.shape[1:])
        self.states[layer][0, depth : depth + len(key)] = key
        self.states[layer][1, depth : depth + len(key)] = value

    def join(self, layer: int, depths: slice, handover: Handover | None, key: Tensor, value: Tensor) -> Any:
        """The carried keys and values at these `depths`, followed by those of the pass."""
        if depths.start == depths.stop and handover is None:
            return key, value
        return _Join.apply(key, value, self, layer, depths, handover)

    def add_gradient(self, layer: int, depths: slice, grads: list[Tensor]) -> None:
        """Keep the gradients of carried keys and of carried values, for the pass that holds their tokens."""
        if layer not in self.gradients:
            self.gradients[layer] = torch.zeros_like(self.states[layer])
        for total, grad in zip(self.gradients[layer], grads, strict=True):
            total[depths].add_(grad)

    def take_gradient(self, layer: int, handover: Handover, grads: list[Tensor]) -> list[Tensor]:
        """Add what the stack has kept for a pass to the gradients of its keys and values.

        Passes run last first, so the sum is complete. Those depths are then free for the tokens of another branch.
        """
        if layer not in self.gradients:  # the window hid them from every pass
            return grads
        kept = self.gradients[layer][:, handover.depth : handover.depth + len(handover.rows)]
        grads = [grad.index_add(0, handover.rows, part) for grad, part in zip(grads, kept, strict=True)]
        kept.zero_()
        return grads


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, key: Tensor, value: Tensor, stack: CarriedKV, layer: int, depths: slice, handover: Handover | None
    ) -> tuple[Tensor, Tensor]:
        ctx.settings = stack, layer, depths, handover
        keys, values = stack.states[layer][:, depths]
        return torch.cat([keys, key]), torch.cat([values, value])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        stack, layer, depths, handover = ctx.settings
        carried = depths.stop - depths.start
        own = [grad[carried:] for grad in grads]
        # Taking comes first: this pass's ancestors may lie at the same depths as the tokens that it takes over.
        if handover is not None:
            own = stack.take_gradient(layer, handover, own)
        if carried:
            stack.add_gradient(layer, depths, [grad[:carried] for grad in grads])
        return *own, None, None, None, None
