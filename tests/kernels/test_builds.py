"""Every GPU kernel compiles to machine code for each kind of card, and fits its shared memory. No card is needed."""

import pytest
import torch
from triton.compiler import ASTSource

from benchmarks.absent_gpu import CARDS, META, compile_ahead, compiled_for, shared_memory
from benchmarks.tracing import Trace
from gemma4_ft.check.memory import run_worst_batch, worst_case
from gemma4_ft.check.shapes import Shape
from gemma4_ft.check.timing import with_adapters
from gemma4_ft.engine.attention import flex
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.engine.plan.passes import Layout, plan_batch
from gemma4_ft.engine.staging import Staged
from gemma4_ft.model import grouped_kernels
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import empty_model
from gemma4_ft.model.placement import place


def flex_needs(card, head_size):
    """The shared memory of the forward and of the backward kernel."""
    kernel, (whole,) = flex.Flex(card.capability), plan_batch([worst_case(500, 99)], Layout({"all": None}, 999)).passes
    plan = Staged(kernel.plan(whole.visibility["all"]), Device.planned(80)).send()
    states = [
        torch.empty(499, heads, head_size, dtype=torch.bfloat16, device=META, requires_grad=True)
        for heads in (32, 4, 4)
    ]
    with compiled_for(card) as programs:
        kernel(*states, plan).sum().backward()
    forward, _, backward = [shared_memory(each, card) for each in programs.kernels]
    return forward, backward


@pytest.mark.parametrize("head_size", [256, 512])
@pytest.mark.parametrize("card", CARDS)
def test_flex_attention_fits(card, head_size):
    needs = flex_needs(CARDS[card], head_size)
    assert all(32_000 < needed <= CARDS[card].shared_memory for needed in needs)
    assert card != "sm90" or min(needs) > CARDS["sm86"].shared_memory  # so the limit is one that tiles can miss


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("card", CARDS)
def test_the_grouped_products_fit(card, dtype):
    values = {torch.bfloat16: "*bf16", torch.float32: "*fp32"}[dtype]
    for kernel in (grouped_kernels.product_kernel, grouped_kernels.weight_gradient_kernel):
        known = grouped_kernels.tiles(dtype) | {"GROUPS": 128, "GROUPS_PADDED": 128, "depth_stride": 1}
        constants = {name: known[name] for name in kernel.arg_names if name in known}
        kinds = dict.fromkeys(("x", "weight", "grad", "output"), values) | {"ends": "*i32"}
        signature = {name: "constexpr" if name in constants else kinds.get(name, "i32") for name in kernel.arg_names}
        aligned = {(n,): [["tt.divisibility", 16]] for n, name in enumerate(signature) if name not in constants}
        needed = compile_ahead(ASTSource(kernel, signature, constants, aligned), grouped_kernels.LAUNCH, CARDS[card])
        assert 0 < needed <= 48 * 1024


@pytest.mark.parametrize(("size", "layers", "quantize"), [("E2B", 7, False), ("26B-A4B", 3, True)])
def test_the_layers_compile_once_for_every_length_and_stay_within_the_plan(size, layers, quantize):
    model = with_adapters(empty_model(Shape(size, layers).config(), torch.bfloat16))
    place(model, META, quantize)
    footprint = Footprint(model, Device.planned(80, (9, 0)), FastPaths(compile=True, flex_attention=True))
    with compiled_for(CARDS["sm90"]) as programs:
        run_worst_batch(model, footprint, footprint.estimate(320, layers, True, 424), 424)
        first = len(programs.sources)
        for budget, recomputed, longest in ((256, 0, 3), (1024, 1, 129), (2048, layers, 8192), (8192, 0, 2048)):
            plan = footprint.estimate(budget, recomputed, budget < longest, longest)
            with Trace() as trace:
                run_worst_batch(model, footprint, plan, longest)
            planned = plan.total - plan.parts["weights"] - 4 * footprint.trainable
            assert trace.peak < 1.02 * planned
        # The plan is cautious about the working space of the experts.
        assert trace.peak > (0.7 if size == "26B-A4B" else 0.85) * planned
        assert len(programs.sources) == first

    # These kernels only reduce or map rows, so the card with the least shared memory decides.
    by_operations = {each.fn.__name__.rstrip("0123456789"): each for each in programs.kernels}
    for kernel in (each for name, each in by_operations.items() if not name.startswith("triton_tem")):
        assert shared_memory(kernel, CARDS["sm86"]) <= CARDS["sm86"].shared_memory
