"""Steps that stand in the data more than once: in the requests of a log, and on both sides of a split."""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gemma4_ft.encode.requests import Request, repeated_steps
from gemma4_ft.encode.store import token_keys
from gemma4_ft.recipe.run import TrainedSteps
from gemma4_ft.recipe.trees import Trees

REPEATED = "steps that an earlier request has too count once"
TRAINED = "steps that were trained on are left out"


def count_once(parts: Sequence[Trees]) -> list[Trees]:
    """Where one record is a strict prefix of another, their common steps keep their weight in only one of them.

    Sources count as one log if they have the same format and weight. Others are meant to be seen side by side.
    """
    logs: dict[str, list[int]] = {}
    for number, part in enumerate(parts):
        logs.setdefault(json.dumps([part.weight, part.manifest.get("format")]), []).append(number)
    result = list(parts)
    for numbers in logs.values():
        for number, part in zip(numbers, _count_once([parts[number] for number in numbers]), strict=True):
            result[number] = part
    return result


def trained_steps(train: Sequence[Trees], by_tokens: bool = False) -> TrainedSteps:
    """With `by_tokens`, the steps can also be found in held-out data that has no keys."""
    keys = [part.step_keys() for part in train]
    if by_tokens:
        keys += [_token_keys(part) for part in train]
    return TrainedSteps(np.unique(np.concatenate(keys)), by_tokens or any(part.keyed_by_tokens for part in train))


def without_trained(held_out: Trees, trained: TrainedSteps) -> Trees:
    keys, weights = held_out.step_keys(), held_out.lists("tree_weights")[0]
    seen = trained.has(keys)
    if trained.by_tokens and len(keys):
        seen |= np.isin(keys, keys[trained.has(_token_keys(held_out))])  # in both contexts, if it has two
    if not weights[seen].any():
        return held_out
    return held_out.reweighted(weights * ~seen, TRAINED, round(float(weights[seen].sum())))


def _token_keys(part: Trees) -> np.ndarray:
    return np.array([step.key for tree in part.trees() for step in token_keys(tree).steps], np.uint64)


class _Row(NamedTuple):
    """`weights` is a view of the weights of all steps of its source, and `columns` give the cells of its tree."""

    columns: list[Callable[[int], np.ndarray]]
    number: int
    request: Request
    weights: np.ndarray


def _count_once(parts: list[Trees]) -> list[Trees]:
    last_steps = [part.column("tree_last_step") for part in parts]
    weights, sizes = zip(*(part.lists("tree_weights") for part in parts), strict=True)
    inner = []
    for part, last_step, size in zip(parts, last_steps, sizes, strict=True):
        keys = part.step_keys()
        inner.append(keys[keys != np.repeat(last_step, size)])
    prefixes = np.intersect1d(np.concatenate(last_steps), np.concatenate(inner))
    if not len(prefixes):
        return parts

    changed = [each.copy() for each in weights]
    rows = [_rows_with(prefixes, part, own) for part, own in zip(parts, changed, strict=True)]
    related = [row for own in rows for row in own]
    for row, repeated in zip(related, repeated_steps(row.request for row in related), strict=True):
        row.weights[repeated] = 0
    counts = [round(float(before.sum() - after.sum())) for before, after in zip(weights, changed, strict=True)]
    _fold(related)
    return [
        part if np.array_equal(before, after) else part.reweighted(after, REPEATED, count)
        for part, before, after, count in zip(parts, weights, changed, counts, strict=True)
    ]


def _rows_with(wanted: np.ndarray, part: Trees, weights: np.ndarray) -> list[_Row]:
    """The rows that hold any of these steps. Most data has few, and only they are looked at one by one."""
    pairs, sizes = part.lists("tree_keys")
    keys, thoughts, last_steps = pairs[::2], pairs[1::2], part.column("tree_last_step")
    bounds = np.concatenate([[0], np.cumsum(sizes // 2)])
    holds = np.logical_or.reduceat(np.isin(keys, wanted), bounds[:-1]) | np.isin(last_steps, wanted)
    columns = [part.cells(name) for name in ("tree_steps", "tree_trained", "tree_ids")]
    rows = []
    for number, (start, stop) in enumerate(pairwise(bounds.tolist())):
        if holds[number]:
            steps = list(zip(keys[start:stop].tolist(), thoughts[start:stop].tolist(), strict=True))
            rows.append(_Row(columns, number, Request(steps, int(last_steps[number])), weights[start:stop]))
    return rows


def _fold(rows: list[_Row]) -> None:
    """Hand each request's weights on to a later one that starts with the very same tokens.

    The loss stays the same, and a logged conversation becomes one row, whose history is computed once.
    """
    waiting: dict[int, list[_Row]] = {}
    for row in sorted(rows, key=lambda row: len(row.weights)):
        earlier = (key for key, _ in reversed(row.request.steps) if key != row.request.last_step)
        shorter = next(filter(None, map(waiting.get, earlier)), None)
        if shorter and _starts_with(row, shorter[-1]):
            weights = shorter.pop().weights
            row.weights[: len(weights)] += weights
            weights[:] = 0
        waiting.setdefault(row.request.last_step, []).append(row)


def _starts_with(longer: _Row, shorter: _Row) -> bool:
    for long, short in zip(longer.columns, shorter.columns, strict=True):
        start = short(shorter.number)
        if long(longer.number)[: len(start)].tobytes() != start.tobytes():
            return False
    return True
