"""Run the passes of a plan through a model, which is an ordinary one again afterwards."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gemma4_ft.engine import attention, kernels
from gemma4_ft.engine.decoder import run_pass, to_device
from gemma4_ft.engine.layers import fast_forwards
from gemma4_ft.engine.plan.passes import Pass, StepPlan
from gemma4_ft.engine.stack import Stack
from gemma4_ft.engine.swaps import swap_attention, swap_forwards
from gemma4_ft.engine.tower_forwards import tower_forwards
from gemma4_ft.engine.towers import Towers
from gemma4_ft.model.structure import base_model


@dataclass(frozen=True)
class Engine:
    recomputed: int = 0
    compile: bool = False

    def loss(self, model: nn.Module, plan: StepPlan, backward: Callable[[Tensor], None] | None = None) -> Tensor:
        """This rank's sum of weighted losses. `backward` gets each micro-batch's part of it.

        Calls go through `model` itself, so that the hooks of DDP and FSDP run. DDP reduces once, after the last.
        """
        stack, total = Stack(plan.stack_depth), None
        with self._installed(base_model(model), plan):
            for current in plan.passes:
                train = backward is not None and current.scoring is not None
                with torch.set_grad_enabled(train), _sync(model, current is plan.passes[-1]):
                    part = _call(model, current, stack)
                    if train and backward:
                        backward(part)
                total = part.detach() if total is None else total + part.detach()
        assert total is not None
        return total

    @contextmanager
    def _installed(self, model: Any, plan: StepPlan) -> Iterator[None]:
        decoder = model.model.language_model
        with ExitStack() as undo, kernels.compiled(self.compile):
            swap_attention(decoder.config, attention.NAME, attention.tree_attention, undo)
            whole = model, partial(_forward, model, Towers(model, plan), self.recomputed)
            swap_forwards([whole, *fast_forwards(decoder), *tower_forwards(model, plan, undo)], undo)
            yield


def _call(model: nn.Module, current: Pass, stack: Stack) -> Tensor:
    if current.scoring is None:
        return model(tree_pass=current, stack=stack).sum().float()
    stack.settle(slice(current.owed_from, current.owed_from + len(current.owed_rows)))
    losses = model(tree_pass=current, stack=stack)
    return (losses * to_device(current.scoring.targets.weight, losses.device)).sum()


def _forward(model: Any, towers: Towers, recomputed: int, tree_pass: Pass, stack: Stack, **_: Any) -> Tensor:
    return run_pass(model, tree_pass, stack, towers, recomputed)


def _sync(model: nn.Module, last: bool) -> AbstractContextManager[Any]:
    return model.no_sync() if isinstance(model, nn.parallel.DistributedDataParallel) and not last else nullcontext()
