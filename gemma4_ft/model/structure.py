"""Where the parts of a Gemma 4 model lie, through PEFT's wrappers."""

from collections.abc import Sequence
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from gemma4_ft.errors import UsageError
from gemma4_ft.model.quantization import value_count

MODULES = {"image": ("vision_tower", "embed_vision"), "audio": ("audio_tower", "embed_audio")}
"""The children of the multimodal model that serve each kind. 12B has only the second."""


def base_model(model: Any) -> Any:
    """The transformers model inside PEFT."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_sharded(model: Any) -> bool:
    return isinstance(base_model(model), FSDPModule)


def base_linear(module: Any) -> Any:
    """The linear layer inside a LoRA layer, or the module itself."""
    return getattr(module, "base_layer", module)


def projection_groups(layer: Any) -> dict[str, list[nn.Module]]:
    """The linear layers of a decoder layer, grouped by the input that they share."""
    attention, mlp = layer.self_attn, layer.mlp
    # A layer that shares keys and values has neither projection. One whose values are its keys has no v_proj.
    qkv = [getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj")]
    groups = {
        "qkv": [module for module in qkv if module is not None],
        "output": [attention.o_proj],
        "gate_up": [mlp.gate_proj, mlp.up_proj],
        "down": [mlp.down_proj],
    }
    if hasattr(layer, "per_layer_projection"):
        groups |= {"per_layer_gate": [layer.per_layer_input_gate], "per_layer_output": [layer.per_layer_projection]}
    if hasattr(layer, "router"):
        groups["router"] = [layer.router.proj]
    return groups


def as_one_matrix(weights: Sequence[Tensor]) -> Tensor | None:
    """Frozen matrices that lie end to end in memory, as one view. None if they do not."""
    first, offset = weights[0], weights[0].storage_offset()
    for weight in weights:
        same_memory = weight.untyped_storage() is first.untyped_storage()
        if not (same_memory and weight.is_contiguous() and weight.storage_offset() == offset):
            return None
        offset += weight.numel()
    rows = sum(len(weight) for weight in weights)
    return nn.Parameter(first.data.as_strided((rows, first.shape[1]), first.stride()), requires_grad=False)


def first_shared_layer(config: Any) -> int:
    """From here on layers make no keys or values, so only positions that predict something pass through them."""
    return int(config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", 0) or 0))


def has_experts(config: Any) -> bool:
    return bool(getattr(config, "enable_moe_block", False))


def window_of(config: Any, layer_type: str) -> int | None:
    return config.sliding_window if layer_type == "sliding_attention" else None


def key_width(layer: Any) -> int:
    """The values in one token's keys, over all heads."""
    attention = layer.self_attn
    return int(base_linear(attention.q_proj).out_features // attention.num_key_value_groups)


def frozen_values(module: nn.Module) -> int:
    return sum(value_count(weight) for weight in module.parameters() if not weight.requires_grad)


def tower_modules(model: Any, kind: str) -> list[nn.Module]:
    return [module for name in MODULES[kind] if (module := getattr(model.model, name, None)) is not None]


def tower_layers(model: Any, kind: str) -> list[nn.Module]:
    tower = getattr(model.model, MODULES[kind][0], None)
    return [] if tower is None else list(getattr(tower, "encoder", tower).layers)


def tower_adapters(model: Any, kind: str) -> list[nn.Parameter]:
    return [weight for module in tower_modules(model, kind) for weight in module.parameters() if weight.requires_grad]


def require_tower(model: Any, kind: str) -> None:
    if not tower_modules(model, kind):
        raise UsageError(f"The data has {kind} content, and the model was loaded without that tower. Load it whole.")
