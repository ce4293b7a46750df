"""The memory that the towers need while they work. Their weights are counted with the model's."""

from collections.abc import Mapping
from typing import Any

from gemma4_ft.engine.towers import CALL_TOKENS
from gemma4_ft.model.structure import require_tower, tower_adapters, tower_layers


class TowerFootprint:
    """`media` has, for each kind in the data, the soft tokens of its longest item."""

    def __init__(self, model: Any, media: Mapping[str, int], value_bytes: int) -> None:
        self.media, self.value_bytes = media, value_bytes
        self._hidden = model.config.text_config.hidden_size
        self._towers = [self._tower(model, kind, longest) for kind, longest in media.items()]

    def bytes(self, budget: int, longest: int) -> int:
        if not self.media:
            return 0
        # A pass may hold the end of one item and the start of another. Carried items wait for their own pass.
        tokens = budget + 2 * max(self.media.values())
        embeddings = (2 * tokens + longest) * self._hidden * self.value_bytes
        saved, working = map(max, zip(*self._towers, strict=True))
        return embeddings + tokens * saved + working

    def _tower(self, model: Any, kind: str, longest: int) -> tuple[int, int]:
        """The bytes that are saved for each soft token, and those that one call needs while it runs."""
        require_tower(model, kind)
        layers, size = len(tower_layers(model, kind)), self.value_bytes
        if kind == "image":
            config = model.config.vision_config
            patches = config.pooling_kernel_size**2
            given = patches * 3 * config.patch_size**2 * 4
            hidden = patches * config.hidden_size if layers else config.mm_embed_dim
            wide = patches * config.intermediate_size if layers else 0
            opening = 3 * given + (patches * longest * 16 if layers else 0)  # the pooler's weights are dense
        else:
            config = model.config.audio_config
            hidden, wide = (config.hidden_size, 4 * config.hidden_size) if layers else (config.output_proj_dims, 0)
            # The first convolution makes its channels for 2 frames of 64 bins for each token.
            opening = 4 * 2 * 64 * config.subsampling_conv_channels[0] * size if layers else 0
        layer = 3 * wide * size + 8 * hidden * 4  # norms and rotations work in fp32
        if not tower_adapters(model, kind):
            return 0, max(CALL_TOKENS, longest) * max(opening, layer)
        # Adapters cast their input to fp32, and the layer that is recomputed keeps all of it.
        return opening + (layers * size + 16) * hidden, max(CALL_TOKENS, longest) * 3 * layer
