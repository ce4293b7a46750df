"""Plan memory from shapes alone: the token budget of a pass, how many layers to recompute, and whether to carry.

With T tokens in a pass and a longest step of L tokens, the peak is

    weights + adapters and optimizer
    + T * (what the kept layers save + one hidden state for each recomputed layer)      activations
    + L * (keys and values of all layers, and their gradients)                          if they are carried
    + the most that one layer's backward pass, or the head, needs at a time             working space

Of the plans that fit, the fastest wins. Every token is taken to be trained, which is the worst case.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from peft import LoraConfig, PeftModel

from gemma4_ft.engine import head
from gemma4_ft.engine.paths import FastPaths, sdpa_pairs
from gemma4_ft.engine.plan.cuts import repeat_limit
from gemma4_ft.engine.plan.visibility import BLOCK
from gemma4_ft.engine.tower_memory import TowerFootprint
from gemma4_ft.model.adapters import has_expert_adapters
from gemma4_ft.model.device import GIB, Device
from gemma4_ft.model.placement import quantizable
from gemma4_ft.model.quantization import is_quantized, value_count
from gemma4_ft.model.structure import base_model, first_shared_layer, frozen_values, has_experts, key_width
from gemma4_ft.recipe.memory_options import MemoryOptions

SMALLEST_BUDGET = 256
_NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)  # the value, its block's 8-bit scale, and the scales' scale
_ADAPTER_BYTES = 16  # value, gradient and two moments, in fp32
_JOINED_ADAPTERS = 1.5  # the zeros of the block-diagonal matrices


class _Pace(NamedTuple):
    ample_budget: int
    """A pass gains nothing from more tokens. A CPU even pays for touching new memory."""
    pass_cost: int
    """What one more pass costs, in tokens."""


_CPU, _GPU = _Pace(1024, 64), _Pace(16384, 1024)


@dataclass(frozen=True)
class MemoryPlan:
    budget: int
    recomputed: int
    carry: bool
    parts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        return f"{self.total / GIB:.2f} GiB, micro-batches of {self.budget:,}, {self.recomputed} layers recomputed"


class _Layer(NamedTuple):
    """Bytes for each token."""

    saved: int
    """Kept for the backward pass."""
    working: int
    """On top of that, while the backward pass runs."""
    keys_and_values: int
    shares_kv: bool


class Footprint:
    """What a model with adapters needs on one device. The model may be on the meta device, and not yet placed.

    `media` has, for each kind in the data, the soft tokens of its longest item.
    """

    def __init__(
        self,
        model: Any,
        device: Device,
        paths: FastPaths | None = None,
        quantize: bool = False,
        shards: int = 1,
        media: Mapping[str, int] | None = None,
    ) -> None:
        base = base_model(model)
        decoder = base.model.language_model
        self.config, self.device, self.paths, self.media = decoder.config, device, paths or FastPaths(), media or {}
        self.value_bytes = base.lm_head.weight.element_size()
        self._pace = _CPU if device.is_cpu else _GPU
        self._sdpa_pairs = sdpa_pairs(device, decoder)
        self._towers = TowerFootprint(base, self.media, self.value_bytes)
        self._lora = model.active_peft_config if isinstance(model, PeftModel) else LoraConfig(r=0)
        self._adapted_experts = has_expert_adapters(model)
        self.layers = [self._layer(index, layer) for index, layer in enumerate(decoder.layers)]
        # Compiled kernels index with int32, and a tensor beyond that would make the compiler start again.
        self._most_tokens = (2**31 - 1) // max(2 * layer.mlp.intermediate_size for layer in decoder.layers)

        packed = [getattr(owner, name) for layer in decoder.layers for _, owner, name in quantizable(layer)]
        packed = [weight for weight in packed if quantize or is_quantized(weight)]
        table = getattr(getattr(decoder, "embed_tokens_per_layer", None), "weight", None)
        apart = {id(table), *map(id, packed)}
        plain = [weight for weight in model.parameters() if not weight.requires_grad and id(weight) not in apart]

        self.trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.quantized, self.plain = sum(map(value_count, packed)), sum(map(value_count, plain))
        self.host_values = 0 if table is None else table.numel()
        self.weight_bytes = int(self.quantized * _NF4_BYTES + self.plain * self.value_bytes)
        self.unpacked_bytes = max(map(value_count, packed), default=0) * self.value_bytes
        if shards > 1:
            in_layers = frozen_values(decoder.layers) * self.value_bytes
            self.weight_bytes -= in_layers * (shards - 1) // shards
            self.unpacked_bytes = 4 * in_layers // len(self.layers)  # two gathered layers, and their buffers

    @property
    def quantized_share(self) -> float:
        """Of all frozen weights, the host's table included."""
        return self.quantized / (self.quantized + self.plain + self.host_values)

    def plan(self, capacity: float, longest: int, options: MemoryOptions) -> MemoryPlan:
        """The fastest plan within `capacity` bytes, or else the smallest. `options` overrule it."""
        plans = list(self._candidates(longest, options))
        fitting = [plan for plan in plans if plan.total <= capacity]
        if not fitting:
            return min(plans, key=lambda plan: plan.total)
        return min(fitting, key=lambda plan: self._slowness(plan, longest))

    def smaller_than(self, plan: MemoryPlan, longest: int) -> MemoryPlan | None:
        """After `plan` ran out of memory: one that needs a third less of what a plan can change, if there is any."""
        least = self.plan(0, longest, MemoryOptions())
        if least.total >= plan.total:
            return None
        return self.plan(plan.total - (plan.total - least.total) / 3, longest, MemoryOptions())

    def estimate(self, budget: int, recomputed: int, carry: bool, longest: int) -> MemoryPlan:
        hidden_bytes = self.config.hidden_size * self.value_bytes
        kept = self.layers[: len(self.layers) - recomputed]
        carried = longest if carry else 0
        per_layer_inputs = getattr(self.config, "hidden_size_per_layer_input", 0) * len(self.layers) * self.value_bytes
        # Those stand three times: as looked up, as projected, and for the rows of the layers that share keys.
        saved = sum(layer.saved for layer in kept) + recomputed * hidden_bytes + 3 * per_layer_inputs

        backward = max(
            budget * (layer.working + (layer.saved if index >= len(kept) else 0))
            + self._attention(layer, budget + carried, longest)
            for index, layer in enumerate(self.layers)
        )
        logits = head.tile_elements(self.device.is_cpu) * (2 * self.value_bytes if self.paths.compile else 24)
        sweep = logits + min(budget, head.ROWS) * self.config.hidden_size * 16 + 4 * budget * hidden_bytes
        # At the end of a backward pass, the adapters' gradients exist once more in fp32.
        working = max(backward + self.unpacked_bytes, sweep, 6 * self.trainable)

        # The stack and its gradient, and the copy of it that each kept layer has joined to its own keys.
        stack = 2 * _keys_and_values(self.layers) + _keys_and_values(kept)
        joined = 2 * _JOINED_ADAPTERS * self.value_bytes  # and their gradients
        parts = {
            "weights": self.weight_bytes,
            "adapters and optimizer": int(self.trainable * (_ADAPTER_BYTES + joined)),
            "activations": budget * saved,
            "carried keys and values": carried * stack,
            "working space": working,
            "towers at work": self._towers.bytes(budget, longest),
        }
        return MemoryPlan(budget, recomputed, carry, parts)

    def _candidates(self, longest: int, options: MemoryOptions) -> Iterator[MemoryPlan]:
        ample = max(self._pace.ample_budget, min(2 * longest, 8 * self._pace.ample_budget))
        ladder = (int(SMALLEST_BUDGET * 1.25**n) // 64 * 64 for n in range(40))
        budgets = [*(n for n in ladder if n < ample), ample, longest]
        budgets = [options.token_budget] if options.token_budget else [n for n in budgets if n <= self._most_tokens]
        counts = list(range(len(self.layers) + 1))
        if options.recompute_layers is not None:
            counts = [min(options.recompute_layers, len(self.layers))]
        # An image that attends both ways cannot be cut, so no pass is smaller than one.
        image = self.media.get("image", 0) if self.config.use_bidirectional_attention == "vision" else 0
        for budget in dict.fromkeys(max(budget, image + repeat_limit(2 * image)) for budget in budgets):
            for carry in (True, False) if budget >= longest else (True,):
                yield from (self.estimate(budget, count, carry, longest) for count in counts)

    def _slowness(self, plan: MemoryPlan, longest: int) -> float:
        """Time relative to one uncut pass. A forward pass is half of the work, be it to recompute or to fill."""
        depth = longest / plan.budget
        # Carrying repeats each token at most once. Without it, the repeated share grows with the depth of the cuts.
        cuts = 0.5 * depth**2 / (1 + depth**2) if plan.carry else 2 * depth**2
        return 1 + 0.5 * plan.recomputed / len(self.layers) + cuts + self._pace.pass_cost / plan.budget

    def _attention(self, layer: _Layer, keys: int, longest: int) -> int:
        """The working space of attention's backward pass over so many keys."""
        joined_and_gradient = 2 * keys * layer.keys_and_values
        if self.paths.flex_attention:
            return joined_and_gradient
        in_fp32 = layer.keys_and_values * 4 // self.value_bytes
        gathered = max(min(self._sdpa_pairs // BLOCK, keys * longest // BLOCK), longest + BLOCK)
        scores = BLOCK * self.config.num_attention_heads * (4 if self.device.is_cpu else 2) * self.value_bytes
        per_gathered = 2 * layer.keys_and_values + in_fp32 // 2 + scores
        return gathered * per_gathered + keys * in_fp32 + joined_and_gradient // 2

    def _layer(self, index: int, layer: Any) -> _Layer:
        config, size = self.config, self.value_bytes
        hidden, wide = config.hidden_size, layer.mlp.intermediate_size
        queries, keys = config.num_attention_heads * layer.self_attn.head_dim, key_width(layer)
        shares_kv = index >= first_shared_layer(config)
        own_kv = 0 if shares_kv else 2 * keys

        # Each norm keeps its input, each adapter its input and its low-rank product, and attention its states.
        normed = 4 * hidden + queries + own_kv
        saved = 2 * hidden + 2 * queries + own_kv + 3 * wide + 7 * self._lora.r
        working = 3 * wide + 2 * hidden
        if per_layer := getattr(config, "hidden_size_per_layer_input", 0):
            normed, saved = normed + hidden, saved + per_layer
        if has_experts(config):
            top, narrow = config.top_k_experts, config.moe_intermediate_size
            normed += 4 * hidden
            saved += top * (3 * narrow + hidden + (hidden + narrow) * self._adapted_experts)
            working = max(working, top * 3 * hidden)
        if self._lora.lora_dropout:  # each adapter's own dropped input, and the mask
            saved += 4 * hidden + 2 * queries + 2 * wide
        norm_bytes = size
        if not self.paths.compile:  # a norm may keep its input in fp32, and nothing recomputes the activation function
            norm_bytes, saved, working = 4, saved + wide, working + 2 * wide
        return _Layer(normed * norm_bytes + saved * size, working * size, 2 * keys * size, shares_kv)


def _keys_and_values(layers: list[_Layer]) -> int:
    return sum(layer.keys_and_values for layer in layers if not layer.shares_kv)
