"""Where to cut a forest: between ranks, and into micro-batches that fit the token budget.

A piece is a range of nodes. All that it needs from before its start is the ancestors of its first node, so a cut before
node n costs `depth[n]` tokens: nothing between conversations that share nothing, and most in the middle of a long one.
"""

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
    # The targets a to b cost `work_through[b] - work_spared[a]`.
    work_through = nodes + 1 + scored_cost * np.arange(1, len(nodes) + 1)
    work_spared = work_through - 1 - scored_cost - forest.depth[nodes]

    def bounds(limit: float) -> list[int]:
        """Each rank in turn takes as many targets as the limit allows."""
        cuts = [0]
        for _ in range(ranks):
            start = reach = cuts[-1]
            if start < len(nodes):
                reach = int(np.searchsorted(work_through, work_spared[start] + limit, "right"))
            cuts.append(max(start, reach))
        return cuts

    # Bisect for the least limit under which the ranks take every target.
    low, high = 0.0, float(work_through[-1]) + 1
    while high - low > 0.5:
        middle = (low + high) / 2
        if bounds(middle)[-1] == len(nodes):
            high = middle
        else:
            low = middle
    return [slice(*pair) for pair in pairwise(bounds(high))]


def micro_batches(forest: Forest, budget: int, carry: bool, whole_images: bool = False) -> list[tuple[int, int]]:
    """Ranges of nodes, cut where the least work is repeated. It is a shortest path over the possible cuts:

        cost[to] = min over the cuts `at` within the budget of: cost[at] + repeated(at, to) + the cost of a pass

    Without `carry`, a range computes its ancestors again and they count against the budget. With it, they cost one
    extra forward pass, which is half a training pass, and only once however many ranges need them.
    """
    size, depth = len(forest), forest.depth
    if size <= budget:
        return [(0, size)]
    # Cuts may fall where a branch starts, and at regular distances in between.
    branches = np.flatnonzero(depth[1:] <= depth[:-1]) + 1
    places = np.unique([*branches, *range(0, size, max(budget // 8, 1)), size])
    if whole_images and forest.items:
        places = np.unique([*forest.first[places[:-1]], *forest.runs[:, 1], size])
    depths = np.append(depth, 0)[places]
    room = budget - repeat_limit(budget) if carry else budget - depths
    earliest = np.searchsorted(np.maximum.accumulate(places + room), places)  # the first cut that reaches each

    cost, came_from = np.zeros(len(places)), np.zeros(len(places), np.int64)
    for to in range(1, len(places)):
        first = min(earliest[to], to - 1)
        repeated = depths[to]
        if carry:
            # The ancestors that both cuts have are as many as the least depth between them.
            in_common = np.minimum.accumulate(depths[first : to + 1][::-1])[:0:-1]
            repeated = (repeated - in_common) / 2
        costs = cost[first:to] + repeated + _PASS_COST
        choice = int(costs.argmin())
        cost[to], came_from[to] = costs[choice], first + choice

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
        furthest = int(places.searchsorted(places[cuts[-1]] + budget, "right")) - 1
        cuts.append(max(furthest, cuts[-1] + 1))  # an image stays whole even if it exceeds the budget
    return [path[start:stop] for start, stop in pairwise(places[cuts])]


def repeat_limit(budget: int) -> int:
    """So few ancestors are cheaper to compute again than to carry."""
    return min(_PASS_COST, budget // 16)
