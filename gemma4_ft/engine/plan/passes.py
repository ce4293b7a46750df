"""A batch of trees as a list of passes through the model.

A micro-batch is a range of nodes, and micro-batches run last first. The keys and values of a micro-batch's ancestors
are *carried* (see `carried.py`): fill passes compute them before it runs, and the micro-batch that holds those
ancestors, which runs later, takes over the gradient that they received.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from gemma4_ft.encode.media import Item
from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.plan.cuts import fill_passes, micro_batches, rank_shares, repeat_limit
from gemma4_ft.engine.plan.forest import Forest, Ints, merge
from gemma4_ft.engine.plan.visibility import ImageAttention, Visibility, describe_keys, plan_visibility

_NONE = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Layout:
    """What planning must know of the model, the memory and the processes."""

    windows: dict[str, int | None]
    """The sliding window of each layer type."""
    budget: int
    carry: bool = True
    shares_kv: bool = False
    scored_cost: float = 0.0
    """The arithmetic that only scored positions need, relative to what every position needs."""
    rank: int = 0
    ranks: int = 1
    lockstep: bool = False
    """Sharded weights need every rank to run the same sequence of passes."""
    image_attention: dict[str, ImageAttention] = field(default_factory=dict)
    """The layer types that attend both ways within an image. If there are any, no pass holds only part of one."""


class Placement(NamedTuple):
    """From `row` on, a pass holds the soft tokens `start` to `stop` of the item with this number."""

    item: int
    row: int
    start: int
    stop: int


class Handover(NamedTuple):
    """The rows of a pass that earlier passes carried. Their gradient lies on the stack from `depth` on."""

    rows: Any
    depth: int


class Scoring(NamedTuple):
    rows: Ints
    """The rows of the pass that predict something."""
    visibility: dict[str, Visibility]
    """Of those rows alone, for the layers that share keys and values."""
    target_rows: Ints
    """For each target, the index in `rows` of the row that predicts it."""
    target_tokens: Ints
    targets: slice
    """Which targets of the whole batch they are. It is empty if the pass has only a weightless stand-in."""


@dataclass(frozen=True, slots=True)
class Pass:
    """One call of the decoder. Without `scoring` it is a fill pass, whose keys and values go on the stack."""

    ids: Ints
    """Negative for soft tokens."""
    positions: Ints
    nodes: Ints
    """Each row's number in the whole batch."""
    carried: int
    """The depth of the stack."""
    carried_from: dict[str, int]
    """For each layer type, the least depth that its window reaches. Keys are those from there on, then the pass's."""
    visibility: dict[str, Visibility]
    scoring: Scoring | None
    handover: Handover | None
    media: list[Placement]


@dataclass(frozen=True, slots=True)
class BatchPlan:
    """This rank's passes. Everything else is about the whole batch, on all ranks together."""

    passes: list[Pass]
    targets: int
    target_of_token: Ints
    """For each trained token of the trees, in their order, the target that stands for it."""
    tree_tokens: int
    seed: int
    """For dropout."""
    items: dict[int, Item] = field(default_factory=dict)
    """The media of this rank's passes."""
    inputs: dict[int, Any] = field(default_factory=dict)
    """What the processor makes of each item, once it has run."""
    staged: Any = None
    """Set by `Engine.prefetch`."""

    @property
    def stack_depth(self) -> int:
        return max(each.carried if each.scoring else each.carried + len(each.ids) for each in self.passes)


class _Outline(NamedTuple):
    """A pass before its attention is planned. The arrays hold nodes of `forest`."""

    forest: Forest
    stack: Ints
    nodes: Ints
    targets: slice | None
    handed_over: Ints = _NONE


def plan_batch(trees: Sequence[Tree], layout: Layout, seed: int = 0) -> BatchPlan:
    forest, target_of_token = merge(trees)
    shares = rank_shares(forest, layout.ranks, layout.scored_cost) if layout.ranks > 1 else []

    def rounds_of(rank: int) -> list[list[_Outline]]:
        mine = forest.select(shares[rank]) if shares else forest
        return list(_rounds(mine, layout)) if len(mine) else [[_idle(forest, scored=True)]]

    rounds = rounds_of(layout.rank)
    if layout.lockstep:
        rounds = _in_lockstep(rounds, [rounds_of(rank) for rank in range(layout.ranks)], forest)
    passes = [_finish(outline, layout) for outlines in rounds for outline in outlines]
    items = {placement.item: forest.items[placement.item] for each in passes for placement in each.media}
    return BatchPlan(passes, len(forest.targets.node), target_of_token, len(forest), seed, items)


def _rounds(forest: Forest, layout: Layout) -> Iterator[list[_Outline]]:
    """For each micro-batch, last first: the fill passes that it needs, then itself."""
    whole_images = bool(layout.image_attention)
    stack = _NONE
    for start, stop in reversed(micro_batches(forest, layout.budget, layout.carry, whole_images)):
        targets = slice(*np.searchsorted(forest.targets.node, [start, stop]).tolist())
        # What is left on the stack lies before this range, and so is a prefix of its ancestors.
        stack, handed_over = stack[stack < start], stack[stack >= start]
        missing = forest.ancestors(start)[len(stack) :]
        fills = []
        if layout.carry and len(missing) > repeat_limit(layout.budget):
            for nodes in fill_passes(forest, missing, layout.budget, whole_images):
                fills.append(_Outline(forest, stack, nodes, None))
                stack = np.concatenate([stack, nodes])
            missing = _NONE
        # Ancestors that are not carried are computed again, as part of the pass.
        nodes = np.concatenate([missing, np.arange(start, stop)])
        if layout.carry or targets.start < targets.stop:
            yield [*fills, _Outline(forest, stack, nodes, targets, handed_over)]


def _in_lockstep(
    own: list[list[_Outline]], of_all_ranks: list[list[list[_Outline]]], forest: Forest
) -> list[list[_Outline]]:
    """Add idle passes, until this rank has as many rounds as any other, and in each round as many fill passes."""
    lengths = [max(map(len, together)) for together in zip_longest(*of_all_ranks, fillvalue=[])]
    own = own + [[_idle(forest, scored=True)]] * (len(lengths) - len(own))
    idle_fill = _idle(forest, scored=False)
    return [[idle_fill] * (length - len(outlines)) + outlines for length, outlines in zip(lengths, own, strict=True)]


def _idle(forest: Forest, scored: bool) -> _Outline:
    """A pass of the first token, which changes nothing: any stack starts with the same keys and values."""
    return _Outline(forest, _NONE, np.zeros(1, np.int64), slice(0, 0) if scored else None)


def _finish(outline: _Outline, layout: Layout) -> Pass:
    forest, stack, nodes, targets, handed_over = outline
    positions = forest.depth[nodes]
    carried_from, keys = {}, {}
    for kind, window in layout.windows.items():
        carried_from[kind] = 0 if window is None else int(np.clip(positions.min() - window + 1, 0, len(stack)))
        at_hand = np.concatenate([stack[carried_from[kind] :], nodes])
        keys[kind] = describe_keys(forest, at_hand, window, layout.image_attention.get(kind, "causal"))

    def visibility(queries: Ints) -> dict[str, Visibility]:
        return {kind: plan_visibility(forest, keys[kind], queries) for kind in keys}

    scoring = None
    if targets is not None:
        predicting, tokens = forest.targets.node[targets], forest.targets.token[targets]
        if not len(predicting):
            # A stand-in, so that a backward pass reaches every adapter and the gradients that are handed over.
            predicting, tokens = nodes[-1:], np.zeros(1, np.int64)
        scored, target_rows = np.unique(predicting, return_inverse=True)
        in_batch = slice(forest.first_target + targets.start, forest.first_target + targets.stop)
        scored_visibility = visibility(scored) if layout.shares_kv else {}
        scoring = Scoring(nodes.searchsorted(scored), scored_visibility, target_rows, tokens, in_batch)

    handover = None
    if len(handed_over):
        handover = Handover(nodes.searchsorted(handed_over), int(forest.depth[handed_over[0]]))
    media = _placements(forest, nodes) if forest.items else []
    ids, numbers = forest.ids[nodes], forest.number[nodes]
    return Pass(ids, positions, numbers, len(stack), carried_from, visibility(nodes), scoring, handover, media)


def _placements(forest: Forest, nodes: Ints) -> list[Placement]:
    placements = []
    for first, (row, stop) in zip(forest.runs[:, 0].tolist(), nodes.searchsorted(forest.runs).tolist(), strict=True):
        if row < stop:
            start = int(nodes[row]) - first
            placements.append(Placement(~int(forest.ids[first]), row, start, start + stop - row))
    return placements
