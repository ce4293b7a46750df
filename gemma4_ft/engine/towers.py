"""The towers, which turn pictures and sounds into the embeddings of their soft tokens."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.plan.passes import Placement, StepPlan
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.processor import Processor, batched
from gemma4_ft.model.structure import MODULES, require_tower, tower_adapters

CALL_TOKENS = 768
"""Items go through a tower together up to this many soft tokens."""
_LEAST_FILLED = {"image": 1.0, "audio": 0.75}  # padded images would need a mask, and so a slower attention kernel


def with_inputs(plan: StepPlan, processor: Processor) -> StepPlan:
    """The same plan, with the tensors that the towers take for each of its items."""
    return replace(plan, inputs={number: processor.input_of(item) for number, item in plan.items.items()})


class Towers:
    """The towers during one optimizer step.

    A frozen tower sees each item once, and the result is kept until the last pass that needs it. A tower with adapters
    runs inside each pass that holds the item, so that the gradients which carried keys are owed flow back into it too.
    """

    def __init__(self, model: Any, plan: StepPlan) -> None:
        for kind in {item.kind for item in plan.items.values()}:
            require_tower(model, kind)
        if len(plan.inputs) < len(plan.items):
            plan = with_inputs(plan, Processor(Checkpoint(model.name_or_path)))
        self._model, self._items, self._inputs = model, plan.items, plan.inputs
        self._adapters = {kind: tower_adapters(model, kind) for kind in MODULES}
        self._uses = Counter(placement.item for current in plan.passes for placement in current.media)
        self._kept: dict[int, Tensor] = {}

    def merge(self, embeddings: Tensor, placements: list[Placement]) -> Tensor:
        """`embeddings` is [1, tokens, hidden]. The rows of soft tokens are replaced."""
        if placements:
            features = self._features(list(dict.fromkeys(placement.item for placement in placements)))
            parts, done = [], 0
            for item, row, start, stop in placements:
                parts += [embeddings[0, done:row], features[item][start:stop].to(embeddings.dtype)]
                done = row + stop - start
                self._uses[item] -= 1
                if not self._uses[item]:
                    self._kept.pop(item, None)
            embeddings = torch.cat([*parts, embeddings[0, done:]])[None]
        adapters = [weight for weights in self._adapters.values() for weight in weights]
        if adapters and torch.is_grad_enabled():
            # An empty sum gives every tower adapter a gradient. Ranks wait for all of them, with or without media.
            embeddings = embeddings + torch.cat([weight.flatten()[:0] for weight in adapters]).sum()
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
        """Without autocast, as in a server: the towers do some of their arithmetic in fp32 on purpose."""
        model, device = self._model.model, self._model.lm_head.weight.device
        for group in self._groups(kind, numbers):
            inputs = batched(kind, [self._inputs[number] for number in group])
            inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
            with torch.autocast(device.type, enabled=False):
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
