"""Generate for many prompts at once.

The steps of a dataset repeat each other's declarations and history. So prompts are read in sorted order, each from
where it leaves the one before, and only through the layers that make keys and values. Decoding is batched, and a
finished sequence gives its place to the next.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gemma4_ft.encode.tokenizer import Tokenizer
from gemma4_ft.encode.tree import common_length
from gemma4_ft.engine.decoder import Decoder
from gemma4_ft.format.control import STOPS
from gemma4_ft.generate.kv_cache import Cache, States
from gemma4_ft.model.device import Device
from gemma4_ft.model.experts import triton_is_faster
from gemma4_ft.model.structure import base_model, has_experts

_CHUNK = 512  # prompt tokens in a pass
_ROUND = 64  # tokens decoded before the batch is formed anew


@dataclass(slots=True)
class _Row:
    """`states` cover `length` tokens, and `token` comes next."""

    number: int
    states: States
    length: int
    token: int
    left: int


class Generator:
    """It keeps the adapters and the last prompt, so make a new one when the weights change.

    A `temperature` of 0 is greedy.
    """

    def __init__(self, model: Any, tokenizer: Tokenizer, temperature: float = 0.0, batch_size: int = 64) -> None:
        self.model, self.temperature, self.batch_size = base_model(model), temperature, batch_size
        self.device = Device.of(self.model.lm_head.weight.device)
        triton = has_experts(self.model.config.text_config) and triton_is_faster(
            self.device, self.model.lm_head.weight.dtype
        )
        self.decoder = Decoder(model, triton_experts=triton)
        with torch.no_grad():
            self._adapters = self.decoder.adapters()
        self.stops = {tokenizer.control_ids[stop] for stop in STOPS}
        self._windows = [layer.window for layer in self.decoder.layers]
        self._known: tuple[np.ndarray, States] = np.zeros(0, np.int64), {}

    def complete(
        self, prompts: Sequence[Sequence[int]], limits: Sequence[int], on_done: Callable[[], object] = lambda: None
    ) -> list[list[int]]:
        """Each completion, with its stop token unless it reached its limit first."""
        completions: list[list[int]] = [[] for _ in prompts]

        def collect(number: int, token: int) -> None:
            completions[number].append(token)
            if token in self.stops or len(completions[number]) == limits[number]:
                on_done()

        self.stream(prompts, limits, collect)
        return completions

    def stream(
        self, prompts: Sequence[Sequence[int]], limits: Sequence[int], on_token: Callable[[int, int], object]
    ) -> None:
        """Tell `on_token` of each token and the number of its prompt."""
        waiting = deque(sorted(range(len(prompts)), key=lambda number: tuple(prompts[number])))
        rows: list[_Row] = []
        room = self.device.free_memory() // 3
        with torch.no_grad():
            while waiting or rows:
                while waiting and len(rows) < self.batch_size:
                    number = waiting[0]
                    if rows and self._bytes(rows, len(prompts[number])) > room:
                        break
                    *context, last = prompts[waiting.popleft()]
                    states = self._read(np.array(context, np.int64))
                    rows.append(_Row(number, states, len(context), last, limits[number]))
                rows = self._decode(rows, on_token)

    def _read(self, ids: np.ndarray) -> States:
        (known, states), self._known = self._known, (ids[:0], {})
        shared = common_length(known, ids)
        states = {layer: part[:, :, :shared] for layer, part in states.items()}
        cache = Cache([states], [shared], len(ids) - shared, self.device)
        for start in range(shared, len(ids), _CHUNK):
            self._forward(torch.from_numpy(ids[None, start : start + _CHUNK]), cache, None)
        self._known = ids, cache.states(0, len(ids))
        return self._visible(self._known[1])

    def _decode(self, rows: list[_Row], on_token: Callable[[int, int], object]) -> list[_Row]:
        """Go on until a quarter of the rows have ended, and give those that have not."""
        cache = Cache([row.states for row in rows], [row.length for row in rows], _ROUND, self.device)
        live = dict(enumerate(rows))
        while cache.added < _ROUND and 4 * len(live) > 3 * len(rows):
            every_row = torch.arange(len(rows), device=self.device.where)
            hidden = self._forward(torch.tensor([[row.token] for row in rows]), cache, every_row)
            hidden = hidden.index_select(0, self.device.send(torch.tensor(list(live))))
            for place, token in zip(list(live), self._choose(hidden), strict=True):
                row = rows[place]
                row.token, row.length, row.left = token, row.length + 1, row.left - 1
                on_token(row.number, token)
                if token in self.stops or row.left <= 0:
                    del live[place]
        for place, row in live.items():
            row.states = self._visible(cache.states(place, row.length))
        return list(live.values())

    def _forward(self, ids: Tensor, cache: Cache, wanted: Tensor | None) -> Any:
        """`ids` is [sequences, tokens], on the host."""
        decoder, flat = self.decoder, ids.flatten()
        hidden = decoder.module.embed_tokens(self.device.send(flat))
        if (per_layer_rows := decoder.per_layer_rows(flat)) is not None:
            per_layer_rows = self.device.send(per_layer_rows)
        tokens = decoder.tokens(hidden, cache.positions(ids.shape[1]).flatten(), per_layer_rows)
        final = decoder(hidden, tokens, self._adapters, cache, wanted)
        cache.advance(ids.shape[1])
        return final

    def _choose(self, hidden: Tensor) -> list[int]:
        logits, settings = self.model.lm_head(hidden), self.model.generation_config
        if self.temperature and (cap := self.decoder.module.config.final_logit_softcapping):
            logits = (logits.float() / cap).tanh() * cap  # it keeps the order, so greedy choice needs none
        if settings.suppress_tokens:
            logits[:, settings.suppress_tokens] = -torch.inf
        if not self.temperature:
            return logits.argmax(1).tolist()
        logits = TemperatureLogitsWarper(float(self.temperature))(None, logits.float())
        logits = TopKLogitsWarper(settings.top_k or logits.shape[1])(None, logits)
        logits = TopPLogitsWarper(settings.top_p or 1.0)(None, logits)
        return logits.softmax(1).multinomial(1)[:, 0].tolist()

    def _visible(self, states: States) -> States:
        """A copy of what later tokens can still see."""
        return {layer: part[:, :, -(self._windows[layer] or 0) :].clone() for layer, part in states.items()}

    def _bytes(self, rows: list[_Row], length: int) -> int:
        """The size of the cache with one more row, of `length` tokens."""
        longest = max(length, *(row.length for row in rows))
        return (len(rows) + 1) * sum(
            part[:, :, :1].nbytes * (min(longest, self._windows[layer] or longest) + _ROUND)
            for layer, part in rows[0].states.items()
        )
