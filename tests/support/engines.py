"""Run the engine as a supervised optimizer step would."""

from dataclasses import replace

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
