"""Generate for many prompts at once.

The steps of a dataset repeat each other's declarations and history. So prompts are read in sorted order, each from
where it leaves the one before, and only through the layers that make keys and values. Decoding is batched, and a
finished sequence gives its place to the next.
"""

from collections import UserDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from gemma4_ft.encode.tokenizer import Tokenizer
from gemma4_ft.encode.tree import common_length
from gemma4_ft.engine.decoder import per_layer_inputs
from gemma4_ft.engine.layers import fast_forwards
from gemma4_ft.engine.memory import free_memory
from gemma4_ft.engine.swaps import swap_attention, swap_forwards
from gemma4_ft.format.control import STOPS
from gemma4_ft.generate.kv_cache import ATTENTION, Cache, Reading, States, cached_attention
from gemma4_ft.model.structure import base_model, first_shared_layer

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
    """It remembers the last prompt, so make a new one when the weights change. A `temperature` of 0 is greedy."""

    def __init__(self, model: Any, tokenizer: Tokenizer, temperature: float = 0.0, batch_size: int = 64) -> None:
        self.model, self.temperature, self.batch_size = base_model(model), temperature, batch_size
        self.decoder, self.device = self.model.model.language_model, self.model.lm_head.weight.device
        self.stops = {tokenizer.control_ids[stop] for stop in STOPS}
        config = self.decoder.config
        self._kinds, self._shared_from = list(config.layer_types), first_shared_layer(config)
        self._windows = [config.sliding_window if kind == "sliding_attention" else None for kind in self._kinds]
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
        room = free_memory(self.device) // 3
        with self._installed():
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
            self._forward(torch.from_numpy(ids[None, start : start + _CHUNK]), cache, self._shared_from)
        self._known = ids, cache.states(0, len(ids))
        return self._visible(self._known[1])

    def _decode(self, rows: list[_Row], on_token: Callable[[int, int], object]) -> list[_Row]:
        """Go on until a quarter of the rows have ended, and give those that have not."""
        cache = Cache([row.states for row in rows], [row.length for row in rows], _ROUND, self.device)
        live = dict(enumerate(rows))
        while cache.added < _ROUND and 4 * len(live) > 3 * len(rows):
            hidden = self._forward(torch.tensor([[row.token] for row in rows]), cache, len(self._kinds))
            for place, token in zip(list(live), self._choose(hidden[list(live), 0]), strict=True):
                row = rows[place]
                row.token, row.length, row.left = token, row.length + 1, row.left - 1
                on_token(row.number, token)
                if token in self.stops or row.left <= 0:
                    del live[place]
        for place, row in live.items():
            row.states = self._visible(cache.states(place, row.length))
        return list(live.values())

    def _forward(self, ids: Tensor, cache: Cache, layers: int) -> Tensor:
        decoder, positions, sources = self.decoder, cache.positions(ids.shape[1]), {}
        hidden = decoder.embed_tokens(ids.to(self.device))
        rotations = {kind: decoder.rotary_emb(hidden, positions, kind) for kind in set(self._kinds)}
        per_layer = per_layer_inputs(decoder, ids, hidden)
        shared: UserDict[str, Any] = UserDict()
        for index, kind in enumerate(self._kinds[:layers]):
            if own := index < self._shared_from:
                sources[kind] = index
            hidden = decoder.layers[index](
                hidden,
                attention_mask=Reading(cache, sources[kind], own, self._windows[index]),
                position_embeddings=rotations[kind],
                shared_kv_states=shared,
                **({} if per_layer is None else {"per_layer_input": per_layer[:, :, index]}),
            )
        cache.advance(ids.shape[1])
        return hidden

    def _choose(self, hidden: Tensor) -> list[int]:
        logits, settings = self.model.lm_head(self.decoder.norm(hidden)), self.model.generation_config
        if self.temperature and (cap := self.decoder.config.final_logit_softcapping):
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

    @contextmanager
    def _installed(self) -> Iterator[None]:
        config, narrow = self.decoder.config, self.model.lm_head.weight.dtype == torch.bfloat16
        with ExitStack() as undo, torch.no_grad(), torch.autocast(self.device.type, torch.bfloat16, enabled=narrow):
            swap_attention(config, ATTENTION, cached_attention, undo)
            swap_forwards(fast_forwards(self.decoder), undo)
            yield
