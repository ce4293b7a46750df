"""Keys and values of a batch of sequences, and attention over them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

ATTENTION = "gemma4_ft_cached"

States = dict[int, Tensor]
"""One sequence's keys and values by layer, each [2, heads, tokens, width]. Layers that share them have none."""


class Cache:
    """Sequences side by side, padded on the left, with room for `room` more tokens each.

    `lengths` counts all tokens of each sequence, though its states may hold only the last ones of a sliding layer.
    """

    def __init__(self, sequences: list[States], lengths: list[int], room: int, device: torch.device) -> None:
        self.room, self.added = room, 0
        self.lengths = torch.tensor(lengths, device=device)
        self._layers: dict[int, Tensor] = {}
        self._masks: dict[tuple[int, int], Tensor] = {}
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

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        if layer not in self._layers:
            self._layers[layer] = keys.new_zeros(2, *keys.shape[:2], self.room, keys.shape[3])
        new = slice(end := self._end(layer), end + keys.shape[2])
        self._layers[layer][0, :, :, new], self._layers[layer][1, :, :, new] = keys, values

    def attend(self, layer: int, window: int | None, queries: Tensor, scale: float) -> Tensor:
        """The heads of a group take turns as queries of one head, so keys and values are never repeated."""
        rows, heads, count, width = queries.shape
        end = self._end(layer)
        keys, values = self._layers[layer][:, :, :, max(end - window + 1, 0) if window else 0 : end + count]
        group, seen = heads // keys.shape[1], keys.shape[2]
        if (mask := self._masks.get((window or 0, group))) is None:
            asking = self.positions(count)[:, None, :, None]
            answering = asking[:, :, -1:] + torch.arange(1 - seen, 1, device=keys.device)
            mask = (answering <= asking) & (answering >= ((asking - window + 1).clamp(min=0) if window else 0))
            mask = self._masks[window or 0, group] = mask.repeat(1, 1, group, 1) if count > 1 else mask
        folded = queries.reshape(rows, -1, group * count, width)
        output = scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
        return output.reshape(rows, heads, count, width).transpose(1, 2)

    def _end(self, layer: int) -> int:
        return self._layers[layer].shape[3] - self.room + self.added


class Reading(NamedTuple):
    """What a layer gets in place of an attention mask: it reads the states of `source`, which may be itself."""

    cache: Cache
    source: int
    own: bool
    window: int | None


def cached_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, reading: Reading, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    if reading.own:
        reading.cache.write(reading.source, key, value)
    return reading.cache.attend(reading.source, reading.window, query, scaling), None
