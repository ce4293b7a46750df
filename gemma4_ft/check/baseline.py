"""TRL at its best: the fastest of its settings that fits in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from inspect import signature
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from gemma4_ft.check.timing import Row, Timing, device_of, time_trl

Batching = tuple[int, bool]
"""Rows at a time, and whether they are packed."""
SAMPLE_TOKENS = 700
_PARTIAL = "every_n_layers" in signature(PreTrainedModel.gradient_checkpointing_enable).parameters


@dataclass(frozen=True)
class Best:
    timing: Timing
    """Scaled by tokens to the whole optimizer step."""
    settings: str
    sampled: float
    """The share of the optimizer step's tokens that was timed."""


def tokens(rows: Sequence[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


class Baseline:
    def __init__(self, model: Any, tokenizer: Any, warm_up: Row, patience: float = 0) -> None:
        self.model, self.tokenizer, self.warm_up, self.on_gpu = model, tokenizer, [warm_up], not device_of(model).is_cpu
        self.patience, self._bytes_per_token = patience, 0.0
        if not self.on_gpu:  # a CPU cannot catch running out of memory, so the need is measured on a short row
            short, long = (
                time_trl(model, tokenizer, [self.warm_up, [{key: [2] * length for key in warm_up}]], 1, 0).peak
                for length in (128, 384)
            )
            self._bytes_per_token = (long - short) / 256

    def best(self, rows: Sequence[Row], checkpointing: int | None = None, **fixed: Any) -> Best:
        """On a CPU the settings are searched on a sample, which is scaled if the whole would outlast `patience`."""
        sample = rows if self.on_gpu else _sample(rows)
        batching, best = self._fastest(rows, sample, self._batchings(sample), checkpointing, fixed)
        if best.sampled < 1 and best.timing.seconds <= self.patience:  # longer rows may do better one at a time
            _, best = self._fastest(rows, rows, {batching, (1, False)}, checkpointing, fixed)
        return best

    def _fastest(
        self,
        rows: Sequence[Row],
        sample: Sequence[Row],
        batchings: Iterable[Batching],
        checkpointing: int | None,
        fixed: dict[str, Any],
    ) -> tuple[Batching, Best]:
        longest, share = max(len(row["input_ids"]) for row in rows), tokens(sample) / tokens(rows)
        batches, results = [sample if self.on_gpu else self.warm_up, sample], {}
        for batch, packed in batchings:
            at_once = max(longest, min(batch, len(sample)) * max(len(row["input_ids"]) for row in sample))
            for every in [checkpointing] if checkpointing is not None else self._recomputation(at_once):
                try:
                    timing = time_trl(self.model, self.tokenizer, batches, batch, every, padding_free=packed, **fixed)
                except torch.OutOfMemoryError:
                    continue
                recomputed = {0: "no checkpointing", 1: "checkpointing", 2: "checkpointing every 2nd layer"}[every]
                name = f"{'packed' if packed else 'batch'} {batch}, {recomputed}"
                results[batch, packed] = Best(replace(timing, seconds=timing.seconds / share), name, share)
                break
        if not results:
            raise torch.OutOfMemoryError("TRL does not fit with any of its settings")
        return min(results.items(), key=lambda result: result[1].timing.seconds)

    def with_liger(self, rows: Sequence[Row]) -> Best | None:
        """Liger patches the model for good, so this must come last."""
        return self.best(rows, use_liger_kernel=True) if self.on_gpu and find_spec("liger_kernel") else None

    def _batchings(self, rows: Sequence[Row]) -> Iterator[Batching]:
        """Packing gives the rows of a padding-free batch, so that mode stands for both."""
        yield 1, False
        for batch in sorted({min(size, len(rows)) for size in (4, 16)} - {1}):
            yield batch, False
            yield batch, True

    def _recomputation(self, at_once: int) -> list[int]:
        """The least recomputation first."""
        need, room = at_once * self._bytes_per_token, 0.8 * psutil.virtual_memory().available
        return [*([0] if need < room else []), *([2] if _PARTIAL and need / 2 < room else []), 1]


def _sample(rows: Sequence[Row]) -> list[Row]:
    """Rows from the median length downwards."""
    ordered = sorted(rows, key=lambda row: len(row["input_ids"]))
    if len(ordered[0]["input_ids"]) > SAMPLE_TOKENS:
        return ordered[:1]
    sample: list[Row] = []
    for row in reversed(ordered[: len(ordered) // 2 + 1]):
        if not sample or tokens([*sample, row]) <= SAMPLE_TOKENS:
            sample.append(row)
    return sample
