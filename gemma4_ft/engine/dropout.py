"""LoRA dropout whose mask belongs to the token, not to the call.

A carried token is computed twice: in a fill pass, and in the pass that takes its gradient. Both must drop the same
features. So a feature is dropped when `(a * c + b * d + e) mod PRIME < p * PRIME`, with three random keys of the token
(a, b, e) and two of the feature (c, d). Any two entries of the masks are independent, whatever the cuts and ranks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import torch
from torch import Tensor, nn

from gemma4_ft.engine.swaps import swap_forwards

PRIME = 32_749  # small enough for the hash to stay within int32


def token_keys(tokens: int, seed: int) -> np.ndarray:
    """[tokens, 3]"""
    return np.random.default_rng(seed).integers(PRIME, size=(tokens, 3))


class Dropout(NamedTuple):
    probability: float
    feature_keys: Tensor  # [2, features]

    @classmethod
    def of(cls, probability: float, site: str, features: int, device: torch.device) -> "Dropout":
        """`site` names the place in the model, so that no two places drop alike."""
        return cls(probability, _feature_keys(site, features, device))

    def __call__(self, x: Tensor, keys: Tensor) -> Tensor:
        hashed = (keys[:, 0:1] * self.feature_keys[0] + keys[:, 1:2] * self.feature_keys[1] + keys[:, 2:3]) % PRIME
        return x * (hashed >= round(self.probability * PRIME)) / (1 - self.probability)


def drops(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0


@contextmanager
def keyed_dropout(module: nn.Module, site: str, keys: Tensor | None) -> Iterator[None]:
    """For a module that runs its own forward, such as DoRA's."""

    def forward(dropout: Any, x: Tensor) -> Tensor:
        assert keys is not None
        return Dropout.of(dropout.p, site, x.shape[-1], x.device)(x, keys)

    with ExitStack() as undo:
        if keys is not None:
            swap_forwards([(part, partial(forward, part)) for part in module.modules() if drops(part)], undo)
        yield


@cache
def _feature_keys(site: str, features: int, device: torch.device) -> Tensor:
    keys = np.random.default_rng(crc32(site.encode())).integers(PRIME, size=(2, features), dtype=np.int32)
    return torch.from_numpy(keys).to(device)
