"""The attention plan: blocks of queries, each with the few keys that it can see. No mask is tokens squared."""

from typing import Any, Literal, NamedTuple

import numpy as np

from gemma4_ft.engine.plan.forest import Forest, Ints

BLOCK = 128
_KEY_MULTIPLE = 64
"""Key counts are rounded up, so that kernels meet few distinct shapes."""

Sight = Literal["causal", "window", "whole"]
"""What a token sees of its own image: the earlier part; the later part too; or all of it, even beyond the window."""


class Group(NamedTuple):
    """Blocks that are computed in one call. The arrays are numpy when planned and tensors when run."""

    blocks: Any  # [blocks]: which they are
    queries: Any  # [2, blocks, BLOCK]: node and position
    keys: Any  # [4, blocks, keys]: row among the keys at hand, first and end of the nodes that see it, position


class AttentionPlan(NamedTuple):
    groups: list[Group]
    window: int | None
    carried_from: int
    """The keys at hand are the carried ones from this depth on, then those of the pass."""


def plan_attention(
    forest: Forest,
    keys: Ints,
    carried: int,
    queries: Ints,
    window: int | None,
    group_pairs: int,
    sight: Sight = "causal",
) -> AttentionPlan:
    """`keys` and `queries` are sorted nodes, and the first `carried` keys come from earlier passes.

    A group holds at most `group_pairs` pairs of query and key, unless it is a single block.
    """
    padded = np.append(queries, np.full(-len(queries) % BLOCK, queries[-1])).reshape(-1, BLOCK)
    positions = forest.depth[padded]
    lowest_from = np.minimum.accumulate(positions[:, ::-1], axis=1)[:, ::-1]
    key_rows, first, end, depth = entries = _entries(forest, keys, window, sight)

    seen, open_rows, opened = [], keys[:0], 0
    for block, lowest, stop in zip(padded, lowest_from, np.searchsorted(first, padded[:, -1], "right"), strict=True):
        rows = np.concatenate([open_rows, np.arange(opened, stop)])
        next_query = block.searchsorted(first[rows])
        visible = block[next_query] < end[rows]
        open_rows, opened = rows[visible], stop
        if window is None:
            seen.append(open_rows)
        else:
            seen.append(rows[visible & (lowest[next_query] - depth[rows] < window)])

    carried_from = min(carried, *(int(key_rows[rows].min()) for rows in seen))
    key_rows -= carried_from
    # The extra column pads: no query sees it.
    table = np.pad(entries, ((0, 0), (0, 1)))
    groups = []
    for blocks, width in _similar([len(rows) for rows in seen], group_pairs):
        rows = np.full((len(blocks), width), -1)
        for row, number in zip(rows, blocks, strict=True):
            row[: len(seen[number])] = seen[number]
        groups.append(Group(np.array(blocks), np.stack([padded[blocks], positions[blocks]]), table.take(rows, axis=1)))
    return AttentionPlan(groups, window, carried_from)


def _entries(forest: Forest, keys: Ints, window: int | None, sight: Sight) -> Ints:
    """Of each key: its row, the first and the end of the nodes that see it, and its position. Sorted by the first."""
    entries = np.stack([np.arange(len(keys)), keys, forest.end[keys], forest.depth[keys]])
    if sight == "causal" or not forest.items:
        return entries
    entries[1] = first = forest.first[keys]
    if sight == "whole" and window is not None:
        # A key that the window hides from the end of its own image is entered twice: for the image, where it
        # passes for the last token, and for what follows.
        stop = forest.first.searchsorted(first, "right")
        hidden = stop - keys > window
        inside = np.stack([entries[0], first, stop, forest.depth[stop - 1]])[:, hidden]
        entries[1, hidden] = stop[hidden]
        entries = np.concatenate([entries, inside], axis=1)
        entries = entries[:, np.argsort(entries[1], kind="stable")]
    return entries


def _similar(lengths: list[int], group_pairs: int) -> list[tuple[list[int], int]]:
    """Groups of blocks and their padded key count. No block is padded to more than twice its keys."""
    groups: list[tuple[list[int], int]] = []
    for block in sorted(range(len(lengths)), key=lambda block: -lengths[block]):
        width = -(-lengths[block] // _KEY_MULTIPLE) * _KEY_MULTIPLE
        blocks, widest = groups[-1] if groups else ([], 0)
        if blocks and 2 * width > widest and (len(blocks) + 1) * BLOCK * widest <= group_pairs:
            blocks.append(block)
        else:
            groups.append(([block], width))
    return groups
