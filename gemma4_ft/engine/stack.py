"""The keys and values that are carried across micro-batches, and the gradients that they are owed."""

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]


class Stack:
    """For each layer that makes keys and values, those of one path from the root, as [depth, heads, size]."""

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self._states: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        self.owed: dict[int, Tensor] = {}

    def push(self, layer: int, at: int, key: Tensor, value: Tensor) -> None:
        if layer not in self._states:
            self._states[layer] = key.new_empty(2, self.depth, *key.shape[1:])
        self._states[layer][0, at : at + len(key)] = key
        self._states[layer][1, at : at + len(key)] = value

    def join(self, layer: int, carried: slice, key: Tensor, value: Tensor) -> Pair:
        """The carried keys and values followed by those of the pass."""
        if carried.start == carried.stop:
            return key, value
        keys, values = self._states[layer][:, carried]
        return torch.cat([keys, key]), torch.cat([values, value])

    def credit(self, layer: int, carried: slice, gradient: Tensor) -> None:
        if carried.start == carried.stop:
            return
        if layer not in self._gradients:
            self._gradients[layer] = torch.zeros_like(self._states[layer])
        self._gradients[layer][:, carried] += gradient

    def settle(self, depths: slice) -> None:
        """Set aside in `owed` the gradients of these depths, which the coming pass may fill with other nodes."""
        self.owed = {}
        if depths.start < depths.stop:
            for layer, gradients in self._gradients.items():
                self.owed[layer] = gradients[:, depths].clone()
                gradients[:, depths] = 0
