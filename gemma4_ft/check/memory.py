"""The memory that the worst batch of a plan really takes."""

from typing import Any

import numpy as np
import torch

from gemma4_ft.check.meters import peak_memory
from gemma4_ft.encode.masks import StepSize
from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint, MemoryPlan
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.train import supervised


def worst_case(length: int, vocabulary: int, seed: int = 0) -> Tree:
    """One step in which every token is trained."""
    ids = np.random.default_rng(seed).integers(3, vocabulary, length, np.int32)
    ids[0] = 2
    return Tree(ids, (np.arange(length) > 0).astype(np.uint8), [StepSize(0, 1, length)])


def run_worst_batch(model: Any, footprint: Footprint, plan: MemoryPlan, longest: int) -> None:
    """It fills the budget, with the optimizer's two moments in place as in the middle of a run."""
    moments = torch.zeros(2 * footprint.trainable, device=footprint.device.where)
    whole, rest = divmod(max(plan.budget, longest), longest)
    lengths = [longest] * whole + ([rest] if rest > 1 else [])
    trees = [worst_case(length, footprint.config.vocab_size, seed) for seed, length in enumerate(lengths)]
    engine = Engine(model, footprint.device, footprint.paths, plan.recomputed)
    supervised.backward(engine, plan_batch(trees, make_layout(model, plan.budget, plan.carry)), trees)
    model.zero_grad()
    del moments


def measured(model: Any, footprint: Footprint, plan: MemoryPlan, longest: int) -> int:
    """Peak allocated bytes, the stored weights included."""
    with peak_memory(footprint.device, sampled=True) as peak:
        run_worst_batch(model, footprint, plan, longest)
    return int(peak.bytes + sum(weight.nbytes for weight in model.parameters()))
