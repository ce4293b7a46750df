"""The memory plan against what autograd really keeps."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig

from gemma4_ft import MemoryOptions
from gemma4_ft.check.memory import run_worst_batch
from gemma4_ft.check.shapes import Shape
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.device import GIB, Device
from gemma4_ft.model.loading import empty_model
from gemma4_ft.model.placement import place

CARD = Device.planned(80)


def shapes(shape, device=CARD):
    model = shape.model() if device.is_cpu else empty_model(shape.config(), torch.bfloat16)
    place(model := add_adapters(model, LoraConfig(r=16)), device.where)
    return model


@pytest.mark.parametrize("shape", [Shape("E2B", 7), Shape("26B-A4B", 3), Shape("31B", 3), Shape("E2B", 7, 8)], ids=str)
def test_the_plan_counts_the_activations_that_are_saved(shape):
    """Real widths are traced on the meta device, which saves what a GPU does. The narrow one runs on the CPU."""
    device, tokens, saved = Device.of("cpu") if shape.narrow > 1 else CARD, 607, {}
    model = shapes(shape, device)

    def note(tensor):
        if {tokens, 8 * tokens} & set(tensor.shape):
            saved[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    footprint = Footprint(model, device)
    plan = footprint.estimate(tokens, recomputed=0, carry=False, longest=tokens)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run_worst_batch(model, footprint, replace(plan, budget=tokens + 1), tokens + 1)
    assert plan.parts["activations"] == pytest.approx(sum(each.nbytes() for each in saved.values()), rel=0.1)


def test_less_room_gives_a_plan_that_fits_it_until_none_is_smaller():
    footprint = Footprint(shapes(Shape("E2B")), CARD)
    plans = [footprint.plan(gib * GIB, 8192, MemoryOptions()) for gib in (80, 20, 8, 6)]
    assert all(plan.total <= gib * GIB for plan, gib in zip(plans, (80, 20, 8, 6), strict=True))
    assert plans[0].recomputed < 5 and plans[-1].recomputed > 30

    plan, tries = plans[0], 0
    while smaller := footprint.smaller_than(plan, 8192):
        assert smaller.total < plan.total
        plan, tries = smaller, tries + 1
    assert plan == footprint.plan(0, 8192, MemoryOptions()) and tries > 3
