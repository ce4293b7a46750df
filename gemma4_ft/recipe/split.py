"""Split sources into what is trained and what is held out."""

from collections.abc import Sequence

import numpy as np

from gemma4_ft.conversation import Json
from gemma4_ft.encode.sides import group_hash, held_out_rows
from gemma4_ft.recipe.trees import Trees

Sides = tuple[list[Trees], list[Trees]]


def split(parts: Sequence[Trees], share: float, seed: int) -> Sides:
    """Hold out about `share` of the conversations, by the rule of `encode.sides`."""
    openings, counts = zip(*(part.lists("tree_openings") for part in parts), strict=True)
    groups = np.array([group_hash(group) for part in parts for group in part.column("tree_group")], np.uint64)
    held = held_out_rows(np.concatenate(openings), np.concatenate(counts), groups, share, seed)
    ends = np.cumsum([len(part.table) for part in parts])
    return _sides(parts, np.split(held, ends[:-1]))


def split_as_recorded(parts: Sequence[Trees], recorded: list[dict[str, Json]]) -> Sides:
    """By the `eval_data` of a run's record. The row numbers hold only for a source that has the same fingerprint."""
    rows = {entry["fingerprint"]: entry["records"] for entry in recorded}
    return _sides(parts, [np.isin(part.column("record"), rows.get(part.fingerprint, [])) for part in parts])


def _sides(parts: Sequence[Trees], masks: list[np.ndarray]) -> Sides:
    train, held_out = [], []
    for part, held in zip(parts, masks, strict=True):
        if not held.all():
            train.append(part.select(np.flatnonzero(~held)))
        if held.any():
            held_out.append(part.select(np.flatnonzero(held)))
    return train, held_out
