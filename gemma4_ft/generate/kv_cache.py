"""Keys and values of a batch of sequences, and attention over them."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from gemma4_ft.engine.attention.sdpa import without_cudnn
from gemma4_ft.engine.decoder import Layer
from gemma4_ft.model.device import Device

States = dict[int, Tensor]
"""One sequence's keys and values by layer, each [2, heads, tokens, width]. Layers that share them have none."""


class Cache:
    """Sequences side by side, padded on the left, with room for `room` more tokens each. It is an `Attention`.

    `lengths` counts all tokens of each sequence, though its states may hold only the last ones of a sliding layer.
    """

    def __init__(self, sequences: list[States], lengths: list[int], room: int, device: Device) -> None:
        self.room, self.added = room, 0
        self.lengths = device.send(torch.tensor(lengths))
        self._layers: dict[int, Tensor] = {}
        self._masks: dict[tuple[str, int], Tensor] = {}
        for layer in list(sequences[0]):
            parts = [states.pop(layer) for states in sequences]  # so that one layer at most is held twice
            held = max(part.shape[2] for part in parts)
            self._layers[layer] = parts[0].new_zeros(2, len(parts), parts[0].shape[1], held + room, parts[0].shape[3])
            for row, part in enumerate(parts):
                self._layers[layer][:, row, :, held - part.shape[2] : held] = part

    def positions(self, count: int) -> Tensor:
        return self.lengths[:, None] + torch.arange(self.added, self.added + count, device=self.lengths.device)

    def advance(self, count: int) -> None:
        self.added += count
        self._masks.clear()

    def states(self, row: int, length: int) -> States:
        """Views of the sequence in `row`, which has `length` tokens by now."""
        ends = {layer: self._end(layer) for layer in self._layers}
        return {layer: self._layers[layer][:, row, :, max(end - length, 0) : end] for layer, end in ends.items()}

    def extend(self, layer: Layer, key: Tensor, value: Tensor) -> Tensor:
        """Write the new tokens of each sequence, and give all that they can see: [2, sequences, heads, keys, size]."""
        index = layer.index
        keys, values = (self._by_sequence(states) for states in (key, value))
        if index not in self._layers:
            self._layers[index] = keys.new_zeros(2, *keys.shape[:2], self.room, keys.shape[3])
        start = self._end(index)
        stop = start + keys.shape[2]
        self._layers[index][0, :, :, start:stop] = keys
        self._layers[index][1, :, :, start:stop] = values
        oldest = max(start - layer.window + 1, 0) if layer.window else 0
        return self._layers[index][:, :, :, oldest:stop]

    def attend(self, layer: Layer, query: Tensor, keys_and_values: Tensor) -> Tensor:
        """The heads of a group take turns as queries of one head, so keys and values are never repeated."""
        queries, (keys, values) = self._by_sequence(query), keys_and_values
        sequences, heads, count, size = queries.shape
        group = heads // keys.shape[1]
        if (layer.kind, group) not in self._masks:
            mask = self._mask(count, keys.shape[2], layer.window)
            self._masks[layer.kind, group] = mask.repeat(1, 1, group, 1) if count > 1 else mask
        folded = queries.reshape(sequences, -1, group * count, size)
        with without_cudnn():
            output = scaled_dot_product_attention(folded, keys, values, self._masks[layer.kind, group], scale=1.0)
        return output.reshape(sequences, heads, count, size).transpose(1, 2).reshape(len(query), -1)

    def _mask(self, queries: int, keys: int, window: int | None) -> Tensor:
        """[sequences, 1, queries, keys]. Padding has negative positions."""
        query_at = self.positions(queries)[:, None, :, None]
        key_at = query_at[:, :, -1:] + torch.arange(1 - keys, 1, device=query_at.device)
        visible = (key_at >= 0) & (key_at <= query_at)
        return visible & (key_at > query_at - window) if window else visible

    def _by_sequence(self, states: Tensor) -> Tensor:
        """[sequences * tokens, heads, size] to [sequences, heads, tokens, size]"""
        return states.unflatten(0, (len(self.lengths), -1)).transpose(1, 2)

    def _end(self, layer: int) -> int:
        return self._layers[layer].shape[3] - self.room + self.added
