"""From trees to the log-probability of each trained token, and to the gradient of their weighted sum.

Every objective is such a sum. Supervised training gives each token the weight -1 / (number of trained tokens).
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gemma4_ft.engine.attention import Kernel
from gemma4_ft.engine.attention.sdpa import without_cudnn
from gemma4_ft.engine.carried import CarriedKV
from gemma4_ft.engine.decoder import Decoder, Layer
from gemma4_ft.engine.dropout import drops, token_keys
from gemma4_ft.engine.gradients import FlatGradients
from gemma4_ft.engine.head import target_log_probs
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.engine.plan.passes import BatchPlan, Handover, Pass
from gemma4_ft.engine.staging import OneAhead, Staged
from gemma4_ft.engine.swaps import call_as_forward, swap_forwards
from gemma4_ft.engine.tower_forwards import tower_forwards
from gemma4_ft.engine.towers import Towers
from gemma4_ft.model.device import Device
from gemma4_ft.model.structure import MODULES, base_model, is_sharded, tower_adapters


class _Inputs(NamedTuple):
    """What a pass needs on the device. See `Pass`."""

    ids: Any
    positions: Any
    dropout_keys: Any
    table_rows: Tensor | None
    """The per-layer embeddings of the distinct ids."""
    table_index: Any
    attention: dict[str, Any]
    scored_attention: dict[str, Any]
    scored_rows: Any
    target_rows: Any
    target_tokens: Any
    handover: Handover | None


class Engine:
    """Make a new one when modules are replaced, or adapters are switched on or off. Weights may change in place.

    The last `recomputed` layers keep only their input for the backward pass.
    """

    def __init__(self, model: nn.Module, device: Device, paths: FastPaths | None = None, recomputed: int = 0) -> None:
        self.model, self.device = base_model(model), device
        self.paths, self.recomputed = paths or FastPaths(), recomputed
        self.decoder = Decoder(model, self.paths.compile, self.paths.triton_experts)
        self.kernel = self.paths.attention_kernel(device, self.decoder.module)
        self._dropouts = [module for module in self.model.modules() if isinstance(module, nn.Dropout) and module.p]
        self._tower_adapters = {kind: tower_adapters(self.model, kind) for kind in MODULES}

    @cached_property
    def gradients(self) -> FlatGradients:
        return FlatGradients(weight for weight in self.model.parameters() if weight.requires_grad)

    def prefetch(self, plan: BatchPlan) -> BatchPlan:
        """The same plan, with the host's work for its first pass under way."""
        return replace(plan, staged=self._staged(plan))

    def log_probs(self, plan: BatchPlan) -> Tensor:
        """One for each trained token of the plan's trees, in their order. Those of other ranks are 0."""
        return self._run(plan, None)

    def backward(self, plan: BatchPlan, weights: np.ndarray) -> Tensor:
        """As `log_probs`, and sets each `.grad` to this rank's part of the gradient of `weights @ log_probs`."""
        self.gradients.zero()
        # Tokens that follow the same context are one target.
        by_target = np.bincount(plan.target_of_token, weights, plan.targets).astype(np.float32)
        log_probs = self._run(plan, self.device.send(torch.from_numpy(by_target)))
        self.gradients.attach()
        return log_probs

    def weighted_sum(self, log_probs: Tensor, weights: np.ndarray) -> Tensor:
        return log_probs @ self.device.send(torch.from_numpy(weights.astype(np.float32)))

    def _run(self, plan: BatchPlan, weights: Tensor | None) -> Tensor:
        stack = CarriedKV(plan.stack_depth)
        log_probs = torch.zeros(plan.targets, device=self.device.where)
        dropout = any(map(drops, self._dropouts))
        towers = Towers(self.model, self.device, plan, self._tower_adapters, dropout)
        with ExitStack() as undo, without_cudnn():
            swap_forwards(tower_forwards(self.model, plan, undo), undo)
            for current, staged in zip(plan.passes, plan.staged or self._staged(plan), strict=True):
                inputs = staged.send()
                inputs = inputs if dropout else inputs._replace(dropout_keys=None)
                with torch.set_grad_enabled(weights is not None and current.scoring is not None):
                    found = self._enter(partial(self._forward, current, inputs, stack, towers))
                if current.scoring is None:
                    continue
                targets = current.scoring.targets
                count = targets.stop - targets.start
                log_probs[targets] = found.detach()[:count]
                if weights is not None:
                    found.backward(weights[targets] if count else torch.zeros_like(found))
                    self.gradients.collect()
        return log_probs.index_select(0, self.device.send(torch.from_numpy(plan.target_of_token)))

    def _enter(self, forward: Any) -> Tensor:
        """FSDP must see the call of the whole model before that of a layer."""
        return call_as_forward(self.model, forward) if is_sharded(self.model) else forward()

    def _forward(self, current: Pass, inputs: _Inputs, stack: CarriedKV, towers: Towers) -> Tensor | None:
        """The log-probability of each target of the pass. A fill pass has none."""
        decoder = self.decoder
        hidden = towers.merge(decoder.module.embed_tokens(inputs.ids), current.media)
        rows = None if inputs.table_rows is None else inputs.table_rows.index_select(0, inputs.table_index)
        tokens = decoder.tokens(hidden, inputs.positions, rows, inputs.dropout_keys)
        del rows  # as large as the hidden states of several layers
        # So that the first layer, and a fill pass, can use the graphs of all the others.
        hidden.requires_grad_()
        with torch.enable_grad():
            adapters = decoder.adapters()

        attention = _TreeAttention(current, inputs, stack, self.kernel)
        final = decoder(hidden, tokens, adapters, attention, inputs.scored_rows, self.recomputed)
        if final is None:
            return None
        final, cap = final.index_select(0, inputs.target_rows), decoder.module.config.final_logit_softcapping
        return target_log_probs(final, self.model.lm_head.weight, inputs.target_tokens, cap, self.paths.compile)

    def _staged(self, plan: BatchPlan) -> OneAhead[Pass, Staged]:
        keys = token_keys(plan.tree_tokens, plan.seed) if self._dropouts else None
        return OneAhead(partial(self._stage, keys), plan.passes)

    def _stage(self, dropout_keys: np.ndarray | None, current: Pass) -> Staged:
        # Soft tokens look up the embeddings of padding, as in transformers.
        ids = np.where(current.ids < 0, self.decoder.module.config.pad_token_id or 0, current.ids)
        distinct, table_index = np.unique(ids, return_inverse=True)
        scoring = current.scoring
        scored_visibility = scoring.visibility if scoring else {}
        inputs = _Inputs(
            ids=ids,
            positions=current.positions,
            dropout_keys=None if dropout_keys is None else dropout_keys[current.nodes],
            table_rows=self.decoder.per_layer_rows(torch.from_numpy(distinct)),
            table_index=table_index,
            attention={kind: self.kernel.plan(each) for kind, each in current.visibility.items()},
            scored_attention={kind: self.kernel.plan(each) for kind, each in scored_visibility.items()},
            scored_rows=scoring and scoring.rows,
            target_rows=scoring and scoring.target_rows,
            target_tokens=scoring and scoring.target_tokens,
            handover=current.handover,
        )
        return Staged(inputs, self.device)


@dataclass(frozen=True)
class _TreeAttention:
    """The decoder's `Attention` for one pass."""

    current: Pass
    inputs: _Inputs
    stack: CarriedKV
    kernel: Kernel

    def extend(self, layer: Layer, key: Tensor, value: Tensor) -> Any:
        current = self.current
        if current.scoring is None:
            self.stack.push(layer.index, current.carried, key, value)
        depths = slice(current.carried_from[layer.kind], current.carried)
        return self.stack.join(layer.index, depths, self.inputs.handover, key, value)

    def attend(self, layer: Layer, query: Tensor, keys_and_values: Any) -> Tensor:
        plans = self.inputs.scored_attention if layer.shares_kv else self.inputs.attention
        key, value = keys_and_values
        return self.kernel(query, key, value, plans[layer.kind])
