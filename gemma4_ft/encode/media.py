"""How many tokens a picture or a sound becomes. The processor needs torch, so its arithmetic is done here from its
settings; training runs the processor itself, and stops if the two disagree."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from gemma4_ft.conversation import Json, Media
from gemma4_ft.format import control

TOWERS = {"image": "vision_config", "audio": "audio_config"}
"""The key of the model's configuration that describes the tower for each kind."""

_MARKS = {
    "image": (control.IMAGE_START, control.IMAGE, control.IMAGE_END),
    "audio": (control.AUDIO_START, control.AUDIO, control.AUDIO_END),
}


@dataclass(frozen=True, slots=True)
class Item(Media):
    """Media that was opened and found sound. `source` is the absolute path of its file, or the content."""

    digest: str
    length: int
    """Its soft tokens, without the two that enclose them."""
    budget: int = 0
    """The most soft tokens that the processor may make of an image."""
    stamp: int = 0
    """The state of its file when it was read."""

    @property
    def identity(self) -> tuple[str, str, int]:
        """Equal for items that the model cannot tell apart."""
        return self.kind, self.digest, self.budget

    @property
    def marked(self) -> str:
        start, soft, end = _MARKS[self.kind]
        return start + soft * self.length + end


class MediaRun(NamedTuple):
    """`start` is the index of the item's first soft token."""

    start: int
    item: Item


def digest_of(content: bytes) -> str:
    return xxh3_128_hexdigest(content)


class Sizing:
    """Takes the content of processor_config.json. Where that says nothing, the published values hold."""

    def __init__(self, processor: dict[str, Json], image_tokens: int | None = None) -> None:
        self._image, self._audio = processor.get("image_processor", {}), processor.get("feature_extractor", {})
        self.budget: int = image_tokens or self._image.get("max_soft_tokens", 280)
        self.rate: int = self._audio.get("sampling_rate", 16_000)
        self.most_seconds = processor.get("audio_seq_length", 750) * processor.get("audio_ms_per_token", 40) / 1000

    def image_length(self, width: int, height: int) -> int:
        """The picture is scaled to the area of the budget, and each side is rounded down to whole tokens."""
        side = self._image.get("patch_size", 16) * self._image.get("pooling_kernel_size", 3)
        scale = math.sqrt(self.budget * side**2 / (width * height))
        tokens = math.floor(scale * width / side) * math.floor(scale * height / side)
        return int(tokens or min(max(width, height) // min(width, height), self.budget))

    def audio_length(self, samples: int) -> int:
        """12B takes plain slices of the waveform. The others take spectrogram frames, four to a token."""
        if slice_size := self._audio.get("audio_samples_per_token"):
            return math.ceil(samples / slice_size)
        frame, hop = self._audio.get("frame_length", 320), self._audio.get("hop_length", 160)
        return max(math.ceil(((samples + frame // 2 - frame - 1) // hop + 1) / 4), 0)
