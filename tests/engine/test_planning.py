"""The forest, its cuts and its attention plan, against their definitions written out."""

import random

import numpy as np
import pytest

from gemma4_ft.encode.tree import tree_of_rows
from gemma4_ft.engine.plan.cuts import rank_shares
from gemma4_ft.engine.plan.forest import merge
from gemma4_ft.engine.plan.passes import Layout, plan_batch


def random_trees(seed):
    """Three kinds of token make shared prefixes, and steps inside other steps, common."""
    rng, trees = random.Random(seed), []
    for _ in range(rng.randint(1, 8)):
        rows, ids = [], [2]
        for _ in range(rng.randint(1, 5)):
            ids = ids[: rng.randint(1, len(ids))] + rng.choices([3, 4, 5], [9, 1, 1], k=rng.choice([1, 3, 90]))
            trained = [at > 0 and rng.random() < 0.3 for at in range(len(ids) - 1)] + [True]
            rows.append((np.array(ids, np.int32), np.where(trained, ids, -100), ()))
        trees.append(tree_of_rows(rows))
    return trees


@pytest.mark.parametrize("seed", range(20))
def test_a_forest_holds_each_context_once_with_the_right_targets(seed):
    trees = random_trees(seed)
    expected = [
        tuple(ids[: at + 1]) for tree in trees for _, ids, marks in tree.sequences() for at in np.flatnonzero(marks)
    ]
    forest, target_of_token = merge(trees)
    paths = [(*forest.ids[forest.ancestors(node)], forest.ids[node]) for node in range(len(forest))]
    targets = [(*paths[node], token) for node, token in zip(*forest.targets, strict=True)]
    assert len(set(targets)) == len(targets)
    assert [targets[number] for number in target_of_token] == expected
    assert sorted(paths) == sorted({target[:end] for target in expected for end in range(1, len(target))})
    assert forest.depth.tolist() == [len(path) - 1 for path in paths]


@pytest.mark.parametrize("seed", range(20))
def test_every_rank_stays_within_the_budget_and_in_step(seed):
    trees = random_trees(seed)
    plans = [plan_batch(trees, Layout({"full": None}, 48, rank=rank, ranks=3, lockstep=True)) for rank in range(3)]
    assert len({tuple(each.scoring is None for each in plan.passes) for plan in plans}) == 1
    passes = [each for plan in plans for each in plan.passes]
    assert max(len(each.ids) for each in passes) <= 48
    scored = [n for each in passes if each.scoring for n in range(plans[0].targets)[each.scoring.targets]]
    assert sorted(scored) == list(range(plans[0].targets))


@pytest.fixture(scope="module")
def agent():
    """Long conversations under one long policy, in which each step branches off near the end of the one before."""
    rng, trees = np.random.default_rng(0), []
    policy = rng.integers(3, 999, 3000, np.int32)
    for _ in range(16):
        rows, history = [], policy
        for _ in range(12):
            history = np.concatenate([history, rng.integers(3, 999, rng.integers(20, 600), np.int32)])
            ids = np.concatenate([history, rng.integers(3, 999, 60, np.int32)])
            rows.append((ids, np.where(np.arange(len(ids)) >= len(history), ids, -100), ()))
        trees.append(tree_of_rows(rows))
    return trees


def test_ranks_get_equal_work(agent):
    forest, _ = merge(agent)
    parts = [forest.select(share) for share in rank_shares(forest, 4, scored_cost=1.0)]
    work = [len(part) + len(part.targets.node) for part in parts]
    assert max(work) < 1.02 * min(work)


@pytest.mark.parametrize("budget", [1024, 8192])
def test_cuts_cost_at_most_one_more_forward_pass(agent, budget):
    plan = plan_batch(agent, Layout({"sliding": 1024}, budget))
    assert sum(len(each.ids) * (1 if each.scoring else 0.5) for each in plan.passes) < 1.5 * plan.tree_tokens


def test_attention_does_not_grow_with_the_square_of_the_tokens(agent):
    (whole,) = plan_batch(agent, Layout({"sliding": 512}, 10**6)).passes
    keys_per_query = [len(keys) for keys in whole.visibility["sliding"].seen]
    assert len(whole.ids) > 50_000
    assert np.mean(keys_per_query) < 2 * 512
