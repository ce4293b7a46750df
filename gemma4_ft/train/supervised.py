"""The supervised objective: the mean negative log-probability of the trained tokens."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.plan.passes import BatchPlan


def token_weights(trees: Sequence[Tree]) -> np.ndarray:
    """What each trained token counts for: the weight of its step."""
    steps = [(step, tree.trained[own]) for tree in trees for step, own in tree.branches()]
    return np.repeat([step.weight for step, _ in steps], [np.count_nonzero(marks) for _, marks in steps])


def backward(engine: Engine, plan: BatchPlan, trees: Sequence[Tree]) -> Tensor:
    """Set the gradients and give the loss. Both are this rank's part, and add up over the ranks."""
    weights = token_weights(trees)
    weights = -weights / weights.sum()
    return engine.weighted_sum(engine.backward(plan, weights), weights)


def summed_loss(engine: Engine, plan: BatchPlan, trees: Sequence[Tree]) -> tuple[Tensor, float]:
    """Without gradients: this rank's part of the sum, and what to divide the whole sum by."""
    weights = token_weights(trees)
    return engine.weighted_sum(engine.log_probs(plan), -weights), float(weights.sum())
