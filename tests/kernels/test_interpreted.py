"""The GPU kernels themselves give the right numbers, run on the CPU by Triton's interpreter (TRITON_INTERPRET=1)."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.absent_gpu import CARDS, compiled_for
from gemma4_ft.encode.tree import tree_of_rows
from gemma4_ft.engine.attention.flex import Flex
from gemma4_ft.engine.plan.forest import merge
from gemma4_ft.engine.plan.passes import Layout, plan_batch
from gemma4_ft.engine.staging import Staged
from gemma4_ft.model.device import Device
from gemma4_ft.model.grouped_kernels import grouped_product

CPU = torch.device("cpu")


def with_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return [output, *torch.autograd.grad(output, inputs, weights)]


@pytest.mark.parametrize(("card", "window"), [("sm86", 150), ("sm90", None)])
def test_flex_attention_equals_attention_over_each_nodes_ancestors(card, window):
    rng = np.random.default_rng(0)
    trunk = rng.integers(3, 99, 300)
    sequences = [
        np.concatenate([trunk[:shared], rng.integers(3, 99, own)]) for shared, own in ((300, 90), (280, 40), (1, 50))
    ]
    trees = [tree_of_rows([(ids, np.where(np.arange(len(ids)) > len(ids) - 20, ids, -100), ())]) for ids in sequences]
    (forest, _), kernel = merge(trees), Flex(CARDS[card].capability)
    passes = plan_batch(trees, Layout({"kind": window}, 256, shares_kv=True)).passes
    current = next(each for each in passes if each.scoring and each.carried > 128)
    keys = [*forest.ancestors(current.nodes[0])[current.carried_from["kind"] :], *current.nodes]

    with compiled_for(CARDS[card], CPU) as programs:
        for queries, visibility in (
            (current.nodes, current.visibility),
            (current.nodes[current.scoring.rows], current.scoring.visibility),
        ):
            near = [[*forest.ancestors(node), node][-(window or 999) :] for node in queries]
            visible = torch.tensor(np.array([np.isin(keys, seen) for seen in near]))
            torch.manual_seed(0)
            states = [
                torch.randn(count, heads, 16, requires_grad=True)
                for count, heads in ((len(queries), 2), (len(keys), 1), (len(keys), 1))
            ]
            heads_first = [each.transpose(0, 1)[None] for each in states]
            expected = scaled_dot_product_attention(*heads_first, visible, scale=1.0, enable_gqa=True)[0]
            found = kernel(*states, Staged(kernel.plan(visibility["kind"]), Device.of(CPU)).send())
            expected = with_gradients(expected.transpose(0, 1).flatten(1), states)
            torch.testing.assert_close(with_gradients(found, states), expected, atol=1e-3, rtol=1e-3)
        assert len(programs.sources) == 2  # forward and backward, for both lengths


@pytest.mark.parametrize("sizes", [[70, 0, 1, 129, 0], [0, 0, 64], [5]])
def test_the_grouped_product_equals_one_product_for_each_group(sizes):
    torch.manual_seed(0)
    x, weight = torch.randn(sum(sizes), 72, requires_grad=True), torch.randn(len(sizes), 136, 72, requires_grad=True)
    expected = torch.cat([rows @ matrix.T for rows, matrix in zip(x.split(sizes), weight, strict=True)])
    found = grouped_product(x, weight.mT, torch.tensor(sizes).cumsum(0).int())
    torch.testing.assert_close(
        with_gradients(found, [x, weight]), with_gradients(expected, [x, weight]), atol=1e-3, rtol=1e-3
    )
