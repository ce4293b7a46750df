"""Hold conversations out without a leak."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.recipe.data import Trees


def split(parts: Sequence[Trees], share: float, seed: int) -> tuple[list[Trees], list[Trees]]:
    """Hold out about `share` of the conversations. Duplicates, and rows of one group, stay on one side."""
    hashes = np.concatenate([part.column("tree_hash") for part in parts])
    groups = np.concatenate([part.column("tree_group") for part in parts])
    component = _components(hashes, groups)
    sizes = np.bincount(component)
    held, room = np.zeros(len(sizes), bool), max(round(share * len(component)), 1)
    for number in np.random.default_rng(seed).permutation(len(sizes)):
        if sizes[number] <= room:
            held[number], room = True, room - int(sizes[number])
    if not held.any():
        held[sizes.argmin()] = True
    if held.all():
        raise Gemma4Error("The data is too small or too uniform to hold any out. Set eval_data=null, or name a file.")
    masks = np.split(held[component], np.cumsum([len(part.table) for part in parts])[:-1])

    def side(wanted: bool) -> list[Trees]:
        chosen = [(part, np.flatnonzero(mask == wanted)) for part, mask in zip(parts, masks, strict=True)]
        return [replace(part, table=part.table.select(rows, keep_in_memory=True)) for part, rows in chosen if len(rows)]

    return side(False), side(True)


def _components(hashes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Numbers from 0, equal for rows that a chain of equal hashes or groups connects."""
    twins = np.unique(hashes, return_inverse=True)[1]
    leader = list(range(twins.max() + 1))

    def find(number: int) -> int:
        while leader[number] != number:
            leader[number] = leader[leader[number]]
            number = leader[number]
        return number

    first_of: dict[str, int] = {}
    for twin, group in zip(twins.tolist(), groups, strict=True):
        if isinstance(group, str):
            leader[find(twin)] = find(first_of.setdefault(group, twin))
    return np.unique([find(twin) for twin in twins.tolist()], return_inverse=True)[1]
