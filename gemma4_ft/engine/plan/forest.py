"""All steps of a batch, merged by common prefix.

A node is a token in its context. Steps that begin alike share their nodes, within a conversation and across
conversations. In depth-first order a subtree is a range of nodes, so node i sees node j exactly when j <= i < end[j].
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemma4_ft.encode.media import Item
from gemma4_ft.encode.tree import Tree, common_length

Ints = NDArray[np.int64]
_ROOT = -1


class Targets(NamedTuple):
    """Sorted by node: `node` must predict `token`. Each pair stands once, however many steps train it."""

    node: Ints
    token: Ints


@dataclass(frozen=True)
class Forest:
    """Nodes in depth-first order. A node's position is its depth.

    Only tokens that some target follows are nodes: a final stop token is a target and nothing else.

    The soft tokens of `items[n]` have the id `~n`, so prefixes are shared only if their media is. No branch leaves
    them, so they lie side by side.
    """

    ids: Ints
    depth: Ints
    end: Ints
    targets: Targets
    number: Ints
    """Each node's number in the forest of the whole batch, of which this may be one rank's part."""
    first_target: int = 0
    """The number there of the first target."""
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
        predicting = self.targets.node[part]
        # A node is needed if its subtree has one of those targets.
        kept = np.searchsorted(predicting, np.arange(len(self))) < np.searchsorted(predicting, self.end)
        renumbered = np.concatenate([[0], np.cumsum(kept)])
        targets = Targets(renumbered[predicting], self.targets.token[part])
        end = renumbered[self.end[kept]]
        return Forest(self.ids[kept], self.depth[kept], end, targets, self.number[kept], part.start, self.items)


def merge(trees: Sequence[Tree]) -> tuple[Forest, Ints]:
    """The forest, and for each trained token of the trees, in their order, its target."""
    trie = _Trie(sum(len(tree.ids) for tree in trees))
    numbers: dict[tuple[str, str, int], int] = {}
    items: list[Item] = []
    trained = []
    for tree in trees:
        ids = tree.ids.copy() if tree.media else tree.ids
        for start, item in tree.media:
            if (number := numbers.setdefault(item.identity, len(items))) == len(items):
                items.append(item)
            ids[start : start + item.length] = ~number
        path = np.empty(max(step.length for step in tree.steps), np.int64)  # the nodes of the latest step
        for step, own in tree.branches():
            parent = int(path[step.shared - 1]) if step.shared else _ROOT
            nodes = path[step.shared : step.length]
            trie.insert(parent, ids[own], nodes)
            trained.append(nodes[tree.trained[own] > 0])
    forest, target_of_token = trie.depth_first(np.concatenate(trained))
    return replace(forest, items=items), target_of_token


class _Trie:
    """Nodes in order of arrival. Tokens that arrive together form a chain, in which each follows its parent."""

    def __init__(self, capacity: int) -> None:
        self.ids, self.parent, self.depth, self.chain_end = np.zeros((4, capacity), np.int64)
        self.chains: dict[tuple[int, int], int] = {}  # from a parent and a first token to the start of that chain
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

    def depth_first(self, trained: Ints) -> tuple[Forest, Ints]:
        """Order the nodes, and drop those that no target follows. It also gives the target of each `trained` node.

        The work is done on segments, which are pieces of chains without a branch, since there are few of them.
        """
        bounds = np.unique([*self.chains.values(), *(parent + 1 for parent, _ in self.chains), self.size])
        starts, stops = bounds[:-1], bounds[1:]
        parents = (np.searchsorted(starts, self.parent[starts], "right") - 1).tolist()
        targets, target_of_token = np.unique(trained, return_inverse=True)
        lengths, sizes = _needed(starts, stops, parents, targets)
        offsets = _offsets(parents, lengths, sizes)

        segments = np.argsort(offsets, kind="stable")
        segment_of = np.repeat(segments, np.array(lengths)[segments])  # for each node in the new order
        offset, numbers = np.array(offsets)[segment_of], np.arange(len(segment_of))
        old_node = starts[segment_of] + numbers - offset
        new_node = np.empty(self.size, np.int64)
        new_node[old_node] = numbers

        predicting = new_node[self.parent[targets]]
        by_node = np.argsort(predicting, kind="stable")
        ordered = Targets(predicting[by_node], self.ids[targets[by_node]])
        end = offset + np.array(sizes)[segment_of]
        forest = Forest(self.ids[old_node], self.depth[old_node], end, ordered, numbers)
        return forest, np.argsort(by_node)[target_of_token]


def _needed(starts: Ints, stops: Ints, parents: list[int], targets: Ints) -> tuple[list[int], list[int]]:
    """For each segment: how many of its nodes some target follows, and how many in its whole subtree."""
    last_target = np.concatenate([[-1], targets])[np.searchsorted(targets, stops)]
    has_target = (last_target >= starts).tolist()
    lengths = np.maximum(last_target - starts, 0).tolist()
    sizes = [0] * len(starts)
    for segment in reversed(range(len(starts))):  # children arrived after their parents
        sizes[segment] += lengths[segment]
        if has_target[segment] and (parent := parents[segment]) != _ROOT:
            has_target[parent] = True
            lengths[parent] = int(stops[parent] - starts[parent])
            sizes[parent] += sizes[segment]
    return lengths, sizes


def _offsets(parents: list[int], lengths: list[int], sizes: list[int]) -> list[int]:
    """Where each segment starts in depth-first order. Small branches come first, to lie close behind their context."""
    offsets = [0] * len(parents)
    next_free = {_ROOT: 0}
    for segment in sorted(range(len(parents)), key=lambda each: (parents[each], sizes[each])):
        offsets[segment] = next_free[parents[segment]]
        next_free[parents[segment]] += sizes[segment]
        next_free[segment] = offsets[segment] + lengths[segment]
    return offsets
