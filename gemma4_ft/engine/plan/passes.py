"""An optimizer step as a list of passes through the model.

Micro-batches run last first. The keys and values of a micro-batch's ancestors are *carried*: a fill pass computes them
without gradients, attention adds up the gradients that they receive, and the micro-batch that owns them, which runs
later, takes those up. What is carried is always one path from the root, so it is a stack indexed by depth.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from gemma4_ft.encode.media import Item
from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.plan.blocks import AttentionPlan, Sight, plan_attention
from gemma4_ft.engine.plan.cuts import fill_passes, micro_batches, rank_shares, repeat_limit
from gemma4_ft.engine.plan.forest import Forest, Ints, Targets, merge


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
    group_pairs: int = 1 << 17
    rank: int = 0
    ranks: int = 1
    lockstep: bool = False
    """Sharded weights need every rank to run the same sequence of passes."""
    sights: dict[str, Sight] = field(default_factory=dict)
    """The layer types that attend both ways within an image. If there are any, no pass holds only part of one."""


class Placement(NamedTuple):
    """From `row` on, a pass holds the soft tokens `start` to `stop` of the item with this number."""

    item: int
    row: int
    start: int
    stop: int


class Scoring(NamedTuple):
    rows: Any  # the rows of the pass that predict something
    attention: dict[str, AttentionPlan]  # of those rows alone, for the layers that share keys and values
    targets: Targets  # `node` indexes `rows`


@dataclass(frozen=True, slots=True)
class Pass:
    """One call of the model. Without `scoring` it is a fill pass, whose keys and values go on the stack."""

    ids: Any
    """Negative for soft tokens."""
    positions: Any
    carried: int
    attention: dict[str, AttentionPlan]
    scoring: Scoring | None
    owed_rows: Any
    """Rows that earlier passes carried, and so owe a gradient."""
    owed_from: int
    """The depth of the first of them."""
    media: list[Placement] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class StepPlan:
    """This rank's passes. The counts are those of all ranks together."""

    passes: list[Pass]
    weight: int
    step_tokens: int
    """The tokens of one sequence per step."""
    tree_tokens: int
    items: dict[int, Item] = field(default_factory=dict)
    """The media of this rank's passes."""
    inputs: dict[int, Any] = field(default_factory=dict)
    """What the processor makes of each item, once it has run."""

    @property
    def stack_depth(self) -> int:
        return max(each.carried if each.scoring else each.carried + len(each.ids) for each in self.passes)


class _Sketch(NamedTuple):
    """A pass before its attention is planned."""

    forest: Forest
    stack: Ints
    nodes: Ints
    targets: Targets | None
    owed: Ints


def plan_step(trees: Sequence[Tree], layout: Layout) -> StepPlan:
    forest = merge(trees)
    shares = rank_shares(forest, layout.ranks, layout.scored_cost) if layout.ranks > 1 else []

    def rounds(rank: int) -> list[list[_Sketch]]:
        mine = forest.select(shares[rank]) if shares else forest
        return list(_rounds(mine, layout)) if len(mine) else [[_idle(forest, scored=True)]]

    own = rounds(layout.rank)
    if layout.lockstep:
        everyone = zip_longest(*map(rounds, range(layout.ranks)), fillvalue=[])
        lengths = [max(map(len, together)) for together in everyone]
        own += [[_idle(forest, scored=True)]] * (len(lengths) - len(own))
        own = [[_idle(forest, scored=False)] * (n - len(mine)) + mine for n, mine in zip(lengths, own, strict=True)]
    passes = [_finish(sketch, layout) for sketches in own for sketch in sketches]
    return StepPlan(
        passes,
        int(forest.targets.weight.sum()),
        sum(step.length for tree in trees for step in tree.steps),
        len(forest),
        {placement.item: forest.items[placement.item] for each in passes for placement in each.media},
    )


def _rounds(forest: Forest, layout: Layout) -> Iterator[list[_Sketch]]:
    """For each micro-batch: the fill passes that it needs, then itself."""
    stack = np.zeros(0, np.int64)
    for start, stop in reversed(micro_batches(forest, layout.budget, layout.carry, bool(layout.sights))):
        targets = forest.targets.take(slice(*np.searchsorted(forest.targets.node, [start, stop])))
        stack, owed = stack[stack < start], stack[stack >= start]
        missing, sketches = forest.ancestors(start)[len(stack) :], []
        if layout.carry and len(missing) > repeat_limit(layout.budget):
            for nodes in fill_passes(forest, missing, layout.budget, bool(layout.sights)):
                sketches.append(_Sketch(forest, stack, nodes, None, owed[:0]))
                stack = np.concatenate([stack, nodes])
            missing = missing[:0]
        nodes = np.concatenate([missing, np.arange(start, stop)])
        if layout.carry or len(targets.node):
            yield [*sketches, _Sketch(forest, stack, nodes, targets, owed)]


def _idle(forest: Forest, scored: bool) -> _Sketch:
    """A pass of the first token, which changes nothing: any stack starts with the same keys and values."""
    nothing = np.zeros(0, np.int64)
    return _Sketch(
        forest, nothing, np.zeros(1, np.int64), Targets(nothing, nothing, nothing) if scored else None, nothing
    )


def _finish(sketch: _Sketch, layout: Layout) -> Pass:
    forest, stack, nodes, targets, owed = sketch
    keys = np.concatenate([stack, nodes])

    def attention(queries: Ints) -> dict[str, AttentionPlan]:
        return {
            kind: plan_attention(
                forest, keys, len(stack), queries, window, layout.group_pairs, layout.sights.get(kind, "causal")
            )
            for kind, window in layout.windows.items()
        }

    scoring = None
    if targets is not None:
        if not len(targets.node):
            # A weightless target, so that the backward pass reaches every adapter and the gradients owed.
            targets = Targets(nodes[-1:], np.zeros(1, np.int64), np.zeros(1, np.int64))
        scored, index = np.unique(targets.node, return_inverse=True)
        plans = attention(scored) if layout.shares_kv else {}
        scoring = Scoring(nodes.searchsorted(scored), plans, targets._replace(node=index))
    owed_rows, owed_from = nodes.searchsorted(owed), int(forest.depth[owed[0]]) if len(owed) else 0
    ids, media = forest.ids[nodes], _placements(forest, nodes) if forest.items else []
    return Pass(ids, forest.depth[nodes], len(stack), attention(nodes), scoring, owed_rows, owed_from, media)


def _placements(forest: Forest, nodes: Ints) -> list[Placement]:
    placements = []
    for first, (row, stop) in zip(forest.runs[:, 0].tolist(), nodes.searchsorted(forest.runs).tolist(), strict=True):
        if row < stop:
            start = int(nodes[row]) - first
            placements.append(Placement(~int(forest.ids[first]), row, start, start + stop - row))
    return placements
