"""All steps of one optimizer step, merged by common prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemma4_ft.encode.media import Item
from gemma4_ft.encode.tree import Tree, common_length

Ints = NDArray[np.int64]


class Targets(NamedTuple):
    """Sorted by node: `node` must predict `token`, and `weight` steps ask for it."""

    node: Ints
    token: Ints
    weight: Ints

    def take(self, part: slice) -> "Targets":
        return Targets(self.node[part], self.token[part], self.weight[part])


@dataclass(frozen=True)
class Forest:
    """Nodes in depth-first order. Node `i` sees node `j` when `j <= i < end[j]`, and its position is its depth.

    Only tokens that some target follows are nodes: a final stop token is a target and nothing else.

    The soft tokens of `items[n]` have the id `~n`, so prefixes are shared only if their media is. No branch leaves
    them, so they lie side by side.
    """

    ids: Ints
    depth: Ints
    end: Ints
    targets: Targets
    items: Sequence[Item] = ()

    @cached_property
    def runs(self) -> Ints:
        """The first node and the end of each run of soft tokens, as [runs, 2]."""
        return np.flatnonzero(np.diff(self.ids < 0, prepend=False, append=False)).reshape(-1, 2)

    @cached_property
    def first(self) -> Ints:
        """The first node of a node's image, and else the node itself."""
        first = np.arange(len(self))
        for start, stop in self.runs.tolist() if self.items else ():
            if self.items[~self.ids[start]].kind == "image":
                first[start:stop] = start
        return first

    def __len__(self) -> int:
        return len(self.ids)

    def ancestors(self, node: int) -> Ints:
        return np.flatnonzero(self.end[:node] > node)

    def select(self, part: slice) -> "Forest":
        """The smallest forest that computes this range of the targets."""
        targets = self.targets.take(part)
        kept = np.searchsorted(targets.node, np.arange(len(self))) < np.searchsorted(targets.node, self.end)
        renumbered = np.concatenate([[0], np.cumsum(kept)])
        targets = targets._replace(node=renumbered[targets.node])
        return Forest(self.ids[kept], self.depth[kept], renumbered[self.end[kept]], targets, self.items)


def merge(trees: Sequence[Tree]) -> Forest:
    trie = _Trie(sum(len(tree.ids) for tree in trees))
    numbers: dict[tuple[str, str, int], int] = {}
    items: list[Item] = []
    for tree in trees:
        ids = tree.ids.copy() if tree.media else tree.ids
        for start, item in tree.media:
            if (number := numbers.setdefault(item.identity, len(items))) == len(items):
                items.append(item)
            ids[start : start + item.length] = ~number
        path = np.empty(max(step.length for step in tree.steps), np.int64)
        for step, own in tree.branches():
            nodes = path[step.shared : step.length]
            trie.insert(int(path[step.shared - 1]) if step.shared else -1, ids[own], nodes)
            trie.weight[nodes[tree.trained[own] > 0]] += 1
    return replace(trie.depth_first(), items=items)


class _Trie:
    """Nodes in order of arrival. Tokens that arrive together form a chain, in which each follows its parent."""

    def __init__(self, capacity: int) -> None:
        self.ids, self.parent, self.depth, self.chain_end, self.weight = np.zeros((5, capacity), np.int64)
        self.chains: dict[tuple[int, int], int] = {}
        self.size = 0

    def insert(self, parent: int, ids: NDArray[np.integer], nodes: Ints) -> None:
        """Add `ids` below `parent`, and write the node of each into `nodes`."""
        while len(ids):
            first = int(ids[0])
            follows = parent >= 0 and parent + 1 < self.chain_end[parent] and self.ids[parent + 1] == first
            start = parent + 1 if follows else self.chains.setdefault((parent, first), self.size)
            if start == self.size:
                self._grow(parent, ids)
            length = common_length(self.ids[start : self.chain_end[start]], ids)
            nodes[:length] = np.arange(start, start + length)
            parent, ids, nodes = start + length - 1, ids[length:], nodes[length:]

    def _grow(self, parent: int, ids: NDArray[np.integer]) -> None:
        chain = slice(self.size, self.size + len(ids))
        self.ids[chain], self.chain_end[chain] = ids, chain.stop
        self.parent[chain] = np.arange(chain.start - 1, chain.stop - 1)
        self.parent[chain.start] = parent
        self.depth[chain] = np.arange(len(ids)) + (self.depth[parent] + 1 if parent >= 0 else 0)
        self.size = chain.stop

    def depth_first(self) -> Forest:
        """Split the chains into runs without branches, drop what no target follows, and order the rest."""
        starts = np.unique([*self.chains.values(), *(parent + 1 for parent, _ in self.chains), self.size])
        starts, stops = starts[:-1], starts[1:]
        parents = (np.searchsorted(starts, self.parent[starts], "right") - 1).tolist()
        targets = np.flatnonzero(self.weight)
        last_target = np.concatenate([[-1], targets])[np.searchsorted(targets, stops)]
        needed, lengths = (last_target >= starts).tolist(), np.maximum(last_target - starts, 0).tolist()

        sizes, whole = [0] * (len(starts) + 1), (stops - starts).tolist()  # index -1 is the root
        for run in reversed(range(len(starts))):
            sizes[run] += lengths[run]
            if needed[run] and (parent := parents[run]) >= 0:
                needed[parent], lengths[parent] = True, whole[parent]
                sizes[parent] += sizes[run]

        # Small branches come first, so that each lies close behind its context. A parent sorts before its children.
        offsets, free = [0] * len(starts), [0] * (len(starts) + 1)
        for run in sorted(range(len(starts)), key=lambda run: (parents[run], sizes[run])):
            offsets[run] = free[parents[run]]
            free[parents[run]] += sizes[run]
            free[run] = offsets[run] + lengths[run]

        runs = np.argsort(offsets, kind="stable")
        run_of = np.repeat(runs, np.array(lengths)[runs])
        offset = np.array(offsets)[run_of]
        order = starts[run_of] + np.arange(len(run_of)) - offset
        place = np.empty(self.size, np.int64)
        place[order] = np.arange(len(order))
        targets = targets[np.argsort(place[self.parent[targets]], kind="stable")]
        return Forest(
            self.ids[order],
            self.depth[order],
            offset + np.array(sizes)[run_of],
            Targets(place[self.parent[targets]], self.ids[targets], self.weight[targets]),
        )
