"""Where to cut a forest: between ranks, and into micro-batches that fit the token budget."""

from itertools import pairwise

import numpy as np

from gemma4_ft.engine.plan.forest import Forest, Ints

_PASS_COST = 64
"""What one more pass costs, in tokens."""


def rank_shares(forest: Forest, ranks: int, scored_cost: float) -> list[slice]:
    """A range of targets for each rank, such that the busiest rank has as little to do as can be.

    A node costs 1, a target `scored_cost` more, and each rank computes the ancestors of its first target.
    """
    nodes = forest.targets.node
    done = nodes + 1 + scored_cost * np.arange(1, len(nodes) + 1)
    spared = done - 1 - scored_cost - forest.depth[nodes]

    def bounds(limit: float) -> list[int]:
        cuts = [0]
        for _ in range(ranks):
            reach = np.searchsorted(done, spared[cuts[-1]] + limit, "right") if cuts[-1] < len(nodes) else 0
            cuts.append(max(cuts[-1], int(reach)))
        return cuts

    low, high = 0.0, float(done[-1]) + 1
    while high - low > 0.5:
        middle = (low + high) / 2
        low, high = (low, middle) if bounds(middle)[-1] == len(nodes) else (middle, high)
    return [slice(*pair) for pair in pairwise(bounds(high))]


def micro_batches(forest: Forest, budget: int, carry: bool, whole_images: bool = False) -> list[tuple[int, int]]:
    """Ranges of nodes, cut where the least work is repeated.

    Without `carry`, a range computes its ancestors again and they count against the budget. With it, they cost one
    extra forward pass, once, however many ranges need them.
    """
    size, depth = len(forest), forest.depth
    if size <= budget:
        return [(0, size)]
    branches = np.flatnonzero(depth[1:] <= depth[:-1]) + 1
    places = np.unique([*branches, *range(0, size, max(budget // 8, 1)), size])
    if whole_images and forest.items:
        places = np.unique([*forest.first[places[:-1]], *forest.runs[:, 1], size])
    depths = np.append(depth, 0)[places]
    reach = places + (budget - repeat_limit(budget) if carry else budget - depths)

    best, came_from = np.zeros(len(places)), np.zeros(len(places), np.int64)
    earliest = np.searchsorted(np.maximum.accumulate(reach), places)
    for to in range(1, len(places)):
        starts = slice(min(earliest[to], to - 1), to)
        repeated = depths[to]
        if carry:
            already_carried = np.minimum.accumulate(depths[starts.start : to + 1][::-1])[:0:-1]
            repeated = (repeated - already_carried) / 2
        costs = best[starts] + repeated + _PASS_COST
        choice = int(costs.argmin())
        best[to], came_from[to] = costs[choice], starts.start + choice

    cuts = [len(places) - 1]
    while cuts[-1]:
        cuts.append(int(came_from[cuts[-1]]))
    return list(pairwise(places[cuts[::-1]].tolist()))


def fill_passes(forest: Forest, path: Ints, budget: int, whole_images: bool = False) -> list[Ints]:
    """The nodes of one path, in pieces that fit the budget."""
    if not (whole_images and forest.items):
        return np.array_split(path, -(-len(path) // budget))
    places = np.append(np.flatnonzero(forest.first[path] == path), len(path))
    cuts = [0]
    while cuts[-1] < len(places) - 1:
        cuts.append(max(int(places.searchsorted(places[cuts[-1]] + budget, "right")) - 1, cuts[-1] + 1))
    return [path[start:stop] for start, stop in pairwise(places[cuts])]


def repeat_limit(budget: int) -> int:
    """So few ancestors are cheaper to compute again than to carry."""
    return min(_PASS_COST, budget // 16)
