"""Run the engine as a supervised optimizer step would."""

from dataclasses import replace

import torch
from torch.nn.functional import scaled_dot_product_attention

from gemma4_ft.engine.attention.flex import Flex
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.engine.towers import with_inputs
from gemma4_ft.model.device import Device
from gemma4_ft.train import supervised
from tests.support.models import gradients


def engine_step(
    model,
    trees,
    budget=100_000,
    carry=True,
    recomputed=0,
    ranks=1,
    paths=None,
    kernel=None,
    processor=None,
    seed=0,
    **changes,
):
    """The loss, the gradients and the plans, summed over all ranks. `changes` are fields of the layout."""
    engine = Engine(model, Device.of(model.lm_head.weight.device), paths, recomputed)
    engine.kernel = kernel or engine.kernel
    loss, total, plans = 0.0, {}, []
    for rank in range(ranks):
        plan = plan_batch(trees, replace(make_layout(model, budget, carry, rank, ranks), **changes), seed)
        plans.append(plan := with_inputs(plan, processor))
        loss += supervised.backward(engine, plan, trees).item()
        total = {name: total.get(name, 0) + part for name, part in gradients(model).items()}
    return loss, total, plans


class FlexByItsBlockLists(Flex):
    """What FlexAttention computes from our plan, written out. Its own backward pass needs a GPU."""

    def __init__(self):
        super().__init__((8, 0))
        self.full_blocks = 0

    def __call__(self, query, key, value, plan):
        partial, full, partial_by_key, full_by_key = (
            _listed_blocks(*plan.block_lists[n : n + 2]) for n in range(0, 8, 2)
        )
        assert torch.equal(partial.T, partial_by_key) and torch.equal(full.T, full_by_key)
        assert not (partial & full).any()
        self.full_blocks += int(full.sum())
        node, position, first, end, expiry = plan.by_token
        by_rule = (first <= node[:, None]) & (node[:, None] < end) & (position[:, None] < expiry)
        partial, full = (each.repeat_interleave(128, 0).repeat_interleave(128, 1) for each in (partial, full))
        visible = (full | partial & by_rule)[: len(query), : len(key)]
        states = [each.transpose(0, 1)[None] for each in (query, key, value)]
        return scaled_dot_product_attention(*states, visible, scale=1.0, enable_gqa=True)[0].transpose(0, 1).flatten(1)


def _listed_blocks(counts, indices):
    listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(listed).scatter(1, indices[0, 0].long(), listed)
