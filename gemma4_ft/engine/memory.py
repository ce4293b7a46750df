"""Plan memory from shapes alone: the token budget of a micro-batch, and how many layers to recompute."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import psutil
import torch

from gemma4_ft.engine import head
from gemma4_ft.engine.plan.blocks import BLOCK
from gemma4_ft.model.adapters import has_expert_adapters
from gemma4_ft.model.placement import quantizable
from gemma4_ft.model.quantization import is_quantized
from gemma4_ft.model.structure import base_model, first_shared_layer
from gemma4_ft.recipe.memory_options import MemoryOptions

GIB = 1 << 30
SMALLEST_BUDGET = 256
_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # the value, its block's 8-bit scale, and the scales' scale
_ADAPTER_BYTES = 16  # value, gradient and two moments, in fp32
_AMPLE_BUDGET = {"cpu": 1024, "cuda": 8192}  # a CPU gains nothing from more, and pays for touching new memory
_PASS_COST = {"cpu": 64, "cuda": 1024}  # in tokens


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    recomputed: int
    carry: bool
    parts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())


class _Layer(NamedTuple):
    """Numbers of values for each token."""

    saved: int
    working: int
    keys: int
    shared: bool


class Footprint:
    """What a model with adapters needs on one device. The model may be on the meta device, and not yet placed."""

    def __init__(self, model: Any, device_type: str, quantize: bool = False, shards: int = 1) -> None:
        base = base_model(model)
        decoder = base.model.language_model
        self.config, self.device_type = decoder.config, "cpu" if device_type == "cpu" else "cuda"
        self.value_bytes = base.lm_head.weight.element_size()
        rank, adapted_experts = model.active_peft_config.r, has_expert_adapters(model)
        self.layers = [self._layer(n, layer, rank, adapted_experts) for n, layer in enumerate(decoder.layers)]

        packed = [getattr(owner, name) for layer in decoder.layers for _, owner, name in quantizable(layer)]
        packed = [weight for weight in packed if quantize or is_quantized(weight)]
        table = getattr(getattr(decoder, "embed_tokens_per_layer", None), "weight", None)
        apart = {id(table), *map(id, packed)}
        frozen = [weight for weight in model.parameters() if not weight.requires_grad and id(weight) not in apart]
        in_layers = sum(_count(weight) for weight in decoder.layers.parameters() if not weight.requires_grad)

        self.trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.quantized, self.plain = sum(map(_count, packed)), sum(map(_count, frozen))
        self.host_bytes = 0 if table is None else table.numel() * table.element_size()
        self.weight_bytes = int(self.quantized * _NF4_BYTES + self.plain * self.value_bytes)
        self.unpacked_bytes = max(map(_count, packed), default=0) * self.value_bytes
        if shards > 1:
            self.weight_bytes -= in_layers * self.value_bytes * (shards - 1) // shards
            self.unpacked_bytes = 4 * in_layers * self.value_bytes // len(self.layers)  # two layers, and their buffers
        late = sum(_count(w) for layer in decoder.layers[first_shared_layer(self.config) :] for w in layer.parameters())
        self.scored_cost = (late + base.lm_head.weight.numel()) / (in_layers - late)

    @property
    def quantized_share(self) -> float:
        """Of all frozen weights, the host's table included."""
        return self.quantized / (self.quantized + self.plain + self.host_bytes / self.value_bytes)

    @property
    def group_pairs(self) -> int:
        """Attention calls small enough for a CPU's cache, or few enough for a GPU."""
        widest = max(layer.keys for layer in self.layers)
        return 1 << 17 if self.device_type == "cpu" else BLOCK * ((1 << 24) // max(widest, 512))

    def plan(self, capacity: float, longest: int, options: MemoryOptions) -> MemoryPlan:
        """The fastest plan within `capacity` bytes, or else the smallest. `options` overrule it."""
        plans = list(self._candidates(longest, options.token_budget, options.recompute_layers))
        fitting = [plan for plan in plans if plan.total <= capacity]
        if not fitting:
            return min(plans, key=lambda plan: plan.total)
        return min(fitting, key=lambda plan: self._slowness(plan, longest))

    def estimate(self, budget: int, recomputed: int, carry: bool, longest: int) -> MemoryPlan:
        """The peak if a micro-batch is full and every one of its tokens is trained."""
        hidden, size, kept = self.config.hidden_size, self.value_bytes, len(self.layers) - recomputed
        per_layer = getattr(self.config, "hidden_size_per_layer_input", 0) * len(self.layers)
        saved = sum(layer.saved for layer in self.layers[:kept]) + recomputed * hidden + per_layer
        keys = budget + longest * carry
        backward = max(
            budget * (layer.working + layer.saved * (n >= kept)) * size + self._attention(layer, keys, longest)
            for n, layer in enumerate(self.layers)
        )
        logits = head.tile_elements(self.device_type) * 3 * size + min(budget, head.ROWS) * hidden * 16
        carried = sum(layer.keys for layer in self.layers if not layer.shared) * 2 * size
        parts = {
            "weights": self.weight_bytes,
            "adapters and optimizer": self.trainable * _ADAPTER_BYTES,
            "activations": budget * saved * size,
            "carried keys and values": carried * (2 * longest + min(budget, longest)) * carry,
            "working space": max(
                backward + self.unpacked_bytes, logits + 4 * budget * hidden * size, 4 * self.trainable
            ),
        }
        return MemoryPlan(budget, recomputed, carry, parts)

    def _candidates(self, longest: int, budget: int | None, recomputed: int | None) -> Iterator[MemoryPlan]:
        ample = max(_AMPLE_BUDGET[self.device_type], min(2 * longest, 8 * _AMPLE_BUDGET[self.device_type]))
        ladder = (int(SMALLEST_BUDGET * 1.25**n) // 64 * 64 for n in range(40))
        budgets = [budget] if budget else [*(n for n in ladder if n < ample), ample, longest]
        counts = range(len(self.layers) + 1) if recomputed is None else [min(recomputed, len(self.layers))]
        for tokens in budgets:
            for carry in chain([True], [False] if tokens >= longest else []):
                yield from (self.estimate(tokens, count, carry, longest) for count in counts)

    def _slowness(self, plan: MemoryPlan, longest: int) -> float:
        """A forward pass is half of the work, whether it recomputes a layer or fills the stack."""
        depth = longest / plan.budget
        cuts = 0.5 * depth**2 / (1 + depth**2) if plan.carry else 2 * depth**2
        return 1 + 0.5 * plan.recomputed / len(self.layers) + cuts + _PASS_COST[self.device_type] / plan.budget

    def _attention(self, layer: _Layer, keys: int, longest: int) -> int:
        gathered = max(min(self.group_pairs // BLOCK, keys * longest // BLOCK), longest + BLOCK)
        pair_values = self.config.num_attention_heads * (4 if self.device_type == "cpu" else 2)
        per_gathered = layer.keys * (4 * self.value_bytes + 4) + BLOCK * pair_values * self.value_bytes
        return gathered * per_gathered + keys * layer.keys * (8 + 2 * self.value_bytes)

    def _layer(self, index: int, layer: Any, rank: int, adapted_experts: bool) -> _Layer:
        attention, hidden, wide = layer.self_attn, self.config.hidden_size, layer.mlp.intermediate_size
        queries = self.config.num_attention_heads * attention.head_dim
        keys, shared = queries // attention.num_key_value_groups, index >= first_shared_layer(self.config)
        saved = 6 * hidden + 3 * queries + 3 * wide + 7 * rank + (0 if shared else 4 * keys)
        if per_layer := getattr(self.config, "hidden_size_per_layer_input", 0):
            saved += hidden + per_layer
        working = 2 * wide + 2 * hidden
        if hasattr(layer, "experts"):
            top, narrow = self.config.top_k_experts, self.config.moe_intermediate_size
            saved += 3 * hidden + top * (3 * narrow + hidden + (hidden + narrow) * adapted_experts)
            working = max(working, top * 3 * hidden)
        return _Layer(saved, working, keys, shared)


def free_memory(device: torch.device, local_ranks: int = 1) -> int:
    """What this process can still allocate, less a margin for fragmentation."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(0.95 * (torch.cuda.mem_get_info(device)[0] + cached)) - GIB // 4

    return int(0.8 * psutil.virtual_memory().available / local_ranks)


def usable(card_bytes: float) -> float:
    """What a card of this size leaves for tensors, after the driver's share and a margin for fragmentation."""
    return 0.95 * (card_bytes - GIB / 2) - GIB // 4


def _count(weight: Any) -> int:
    return int(weight.quant_state.shape.numel() if is_quantized(weight) else weight.numel())
