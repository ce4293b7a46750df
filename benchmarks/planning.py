"""How fast an optimizer step is planned on one core, and what cutting it costs.

python -m benchmarks.planning
"""

import time
from collections.abc import Iterator, Sequence

from benchmarks.common import WORKLOADS, published, table, workload
from gemma4_ft.check.timing import trees_of
from gemma4_ft.engine.plan.passes import BatchPlan, Layout, plan_batch
from gemma4_ft.model.sizes import VOCABULARY

WINDOWS = {"sliding_attention": 512, "full_attention": None}


def cost(plans: Sequence[BatchPlan]) -> float:
    """Relative to the uncut trees. A fill pass has no backward half."""
    computed = sum(len(each.ids) * (1 if each.scoring else 0.5) for plan in plans for each in plan.passes)
    return computed / sum(plan.tree_tokens for plan in plans)


def rows() -> Iterator[Sequence[str]]:
    for name in WORKLOADS:
        trees = trees_of(workload(name)[:64], published("31B"), VOCABULARY)
        steps = [trees[start : start + 16] for start in range(0, len(trees) - 15, 16)]
        started = time.process_time()
        plans = [plan_batch(step, Layout(WINDOWS, 8192, shares_kv=True)) for step in steps]
        rate = sum(plan.tree_tokens for plan in plans) / (time.process_time() - started)
        smaller = [[plan_batch(step, Layout(WINDOWS, budget)) for step in steps] for budget in (4096, 1024)]
        yield name, f"{round(rate, -4):,.0f}", *(f"{cost(each):.2f}" for each in (plans, *smaller))


if __name__ == "__main__":
    header = ("Workload", "Tree tokens planned a second", "Arithmetic at a budget of 8,192", "4,096", "1,024")
    table("Planning, 16 conversations an optimizer step", header, rows())
