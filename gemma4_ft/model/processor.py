"""Items to the tensors that the towers take, through the checkpoint's own processor."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoProcessor

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.media import Item, MediaRun, Sizing, digest_of
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.media_codecs import decode_audio, decode_image, extra
from gemma4_ft.read.media_files import read_file

_NAMES = {"image": ("pixel_values", "image_position_ids"), "audio": ("input_features", "input_features_mask")}
_TOKEN_TYPES = {"image": 1, "audio": 3}


class Input(NamedTuple):
    """One item without its padding: patches and their positions, or frames and their mask."""

    values: Tensor
    places: Tensor


class Processor:
    """Nothing is loaded before the first item, so text needs neither the `media` extra nor a processor."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @cached_property
    def library(self) -> Any:
        extra("torchvision")
        return AutoProcessor.from_pretrained(self.checkpoint.folder)

    def input_of(self, item: Item) -> Input:
        try:
            content = read_file(item.source)
        except RecordStopped as stop:
            raise Gemma4Error(f"{item.source!r} {stop.message} Put it back, and run the command again.") from None
        if digest_of(content) != item.digest:
            raise Gemma4Error(f"{item.source!r} has changed since the data was read. Put it back, or start anew.")
        if item.kind == "image":
            output = self.library.image_processor(
                [decode_image(content)], max_soft_tokens=item.budget, return_tensors="pt"
            )
        else:
            sizing = Sizing(self.checkpoint.processor_config)
            samples = decode_audio(content, sizing.rate, sizing.most_seconds)
            output = self.library.feature_extractor([samples], truncation=False, return_tensors="pt")
        values, places = (output[name][0] for name in _NAMES[item.kind])
        real = places[:, 0] >= 0 if item.kind == "image" else places.bool()
        return Input(values[real], places[real])

    def prompt(self, ids: np.ndarray, runs: Sequence[MediaRun]) -> dict[str, Tensor]:
        """The arguments for `generate` on one prompt."""
        input_ids = torch.tensor(ids, dtype=torch.long)[None]
        arguments = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
        for start, item in runs:
            types = arguments.setdefault("mm_token_type_ids", torch.zeros_like(input_ids))
            types[0, start : start + item.length] = _TOKEN_TYPES[item.kind]
        for kind in {item.kind for _, item in runs}:
            arguments |= batched(kind, [self.input_of(item) for _, item in runs if item.kind == kind])
        return arguments


def batched(kind: str, inputs: Sequence[Input]) -> dict[str, Tensor]:
    """Padded as the processor pads, but only to the longest of these."""
    values, places = zip(*inputs, strict=True)
    padded = pad_sequence(list(values), True), pad_sequence(list(places), True, -1 if kind == "image" else 0)
    return dict(zip(_NAMES[kind], padded, strict=True))
