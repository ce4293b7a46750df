"""Which converted records are written, and on which side: `--dedupe`, `--sample` and `--split`.

These depend on the whole set. So the records wait in a temporary file, and only their hashes stay in memory.
"""

import pickle
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import IO, Any

import numpy as np

from gemma4_ft.encode.keys import Keys
from gemma4_ft.encode.sides import draw, group_hash, held_out_rows


class Fate(IntEnum):
    TRAINED = 0
    HELD_OUT = 1
    REPEAT = 2
    NOT_SAMPLED = 3


@dataclass
class Chooser:
    """Repeats go first, then the sample is drawn, and then it is split."""

    dedupe: bool
    sample: int | None
    split: float | None
    seed: int
    spool: IO[bytes]

    def __post_init__(self) -> None:
        self._contents, self._groups, self._openings, self._opening_counts = (array("Q") for _ in range(4))

    def add(self, value: Any, keys: Keys, group: str | None) -> None:
        pickle.dump(value, self.spool)
        self._contents.append(keys.content)
        self._groups.append(group_hash(group))
        self._openings.extend(keys.openings)
        self._opening_counts.append(len(keys.openings))

    def replay(self) -> Iterator[tuple[Fate, Any]]:
        """Every value that was added, in order."""
        self.spool.seek(0)
        for fate in self._fates():
            yield Fate(fate), pickle.load(self.spool)

    def _fates(self) -> np.ndarray:
        contents = np.array(self._contents)
        fates = np.full(len(contents), Fate.TRAINED, np.uint8)
        if self.dedupe:
            _, firsts = np.unique(contents, return_index=True)
            fates[:] = Fate.REPEAT
            fates[firsts] = Fate.TRAINED
        if self.sample is not None:
            # Drawn by content, so that the order of the rows does not matter and a larger sample holds a smaller one.
            rows = np.flatnonzero(fates == Fate.TRAINED)
            order = np.argsort(draw(contents[rows], self.seed), kind="stable")
            fates[rows[order[self.sample :]]] = Fate.NOT_SAMPLED
        if self.split is not None:
            left, counts = fates == Fate.TRAINED, np.array(self._opening_counts, np.int64)
            openings = np.array(self._openings)[np.repeat(left, counts)]
            held = held_out_rows(openings, counts[left], np.array(self._groups)[left], self.split, self.seed)
            fates[np.flatnonzero(left)[held]] = Fate.HELD_OUT
        return fates
