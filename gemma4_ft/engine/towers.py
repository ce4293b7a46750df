"""The towers, which turn pictures and sounds into the embeddings of their soft tokens."""

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.plan.passes import BatchPlan, Placement
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.device import Device
from gemma4_ft.model.processor import Processor, batched
from gemma4_ft.model.structure import require_tower

CALL_TOKENS = 768
"""Items go through a tower together up to this many soft tokens."""
_LEAST_FILLED = {"image": 1.0, "audio": 0.75}  # padded images would need a mask, and so a slower attention kernel


def with_inputs(plan: BatchPlan, processor: Processor) -> BatchPlan:
    """The same plan, with the tensors that the towers take for each of its items."""
    return replace(plan, inputs={number: processor.input_of(item) for number, item in plan.items.items()})


class Towers:
    """The towers during one batch.

    A frozen tower sees each item once, and the result is kept until the last pass that needs it. A tower with adapters
    runs inside each pass that holds the item, so that the gradients of carried keys flow back into it too.
    """

    def __init__(
        self, model: Any, device: Device, plan: BatchPlan, adapters: dict[str, list[nn.Parameter]], dropout: bool
    ) -> None:
        for kind in {item.kind for item in plan.items.values()}:
            require_tower(model, kind)
        if len(plan.inputs) < len(plan.items):
            plan = with_inputs(plan, Processor(Checkpoint(model.name_or_path)))
        self._model, self._items, self._inputs = model, plan.items, plan.inputs
        self._device, self._adapters = device, adapters
        self._dropout_seed = plan.seed if dropout else None
        self._uses = Counter(placement.item for current in plan.passes for placement in current.media)
        self._kept: dict[int, Tensor] = {}

    def merge(self, embeddings: Tensor, placements: list[Placement]) -> Tensor:
        """`embeddings` is [tokens, hidden]. The rows of soft tokens are replaced."""
        if placements:
            features = self._features(list(dict.fromkeys(placement.item for placement in placements)))
            parts, done = [], 0
            for item, row, start, stop in placements:
                parts += [embeddings[done:row], features[item][start:stop].to(embeddings.dtype)]
                done = row + stop - start
                self._uses[item] -= 1
                if not self._uses[item]:
                    self._kept.pop(item, None)
            embeddings = torch.cat([*parts, embeddings[done:]])
        adapters = [weight for weights in self._adapters.values() for weight in weights]
        if adapters and torch.is_grad_enabled():
            # With this empty sum, passes without media can use the same compiled graphs.
            embeddings = embeddings + adapters[0][:0].sum()
        return embeddings

    def _features(self, numbers: list[int]) -> dict[int, Tensor]:
        features: dict[int, Tensor] = {}
        for kind, adapters in self._adapters.items():
            wanted = [number for number in numbers if self._items[number].kind == kind]
            if adapters and torch.is_grad_enabled():
                features.update(self._run(kind, wanted))
            else:
                self._kept.update(self._run(kind, [number for number in wanted if number not in self._kept]))
                features.update({number: self._kept[number] for number in wanted})
        return features

    def _run(self, kind: str, numbers: list[int]) -> Iterator[tuple[int, Tensor]]:
        model = self._model.model
        # With dropout an item runs alone and under its own seed, so that every pass finds it with the same mask.
        seeded = self._dropout_seed is not None and bool(self._adapters[kind])
        for group in [[number] for number in numbers] if seeded else self._groups(kind, numbers):
            inputs = batched(kind, [self._inputs[number] for number in group])
            inputs = {name: self._device.send(tensor) for name, tensor in inputs.items()}
            with self._device.seeded(hash((self._dropout_seed, group[0]))) if seeded else nullcontext():
                if kind == "image":
                    rows = model.get_image_features(**inputs, return_dict=True).pooler_output
                else:
                    output = model.get_audio_features(**inputs, return_dict=True)
                    rows = [row[real] for row, real in zip(output.pooler_output, output.attention_mask, strict=True)]
            for number, row in zip(group, rows, strict=True):
                if len(row) != (expected := self._items[number].length):
                    raise Gemma4Error(
                        f"The processor makes {len(row)} tokens of an {kind} that the data has {expected} for."
                        " Convert the data with this checkpoint, and keep its processor_config.json as published."
                    )
                yield number, row

    def _groups(self, kind: str, numbers: list[int]) -> list[list[int]]:
        groups: list[list[int]] = []
        longest = 0
        for number in sorted(numbers, key=lambda number: -self._items[number].length):
            length = self._items[number].length
            if groups and length >= _LEAST_FILLED[kind] * longest and (len(groups[-1]) + 1) * longest <= CALL_TOKENS:
                groups[-1].append(number)
            else:
                groups.append([number])
                longest = length
        return groups
