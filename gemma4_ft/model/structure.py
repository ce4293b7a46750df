"""Where the parts of a Gemma 4 model lie, through the wrappers of DDP and PEFT."""

from typing import Any

from peft import PeftModel
from torch import nn

from gemma4_ft.errors import UsageError

MODULES = {"image": ("vision_tower", "embed_vision"), "audio": ("audio_tower", "embed_audio")}
"""The children of the multimodal model that serve each kind. 12B has only the second."""


def base_model(model: Any) -> Any:
    """The transformers model inside DDP and PEFT."""
    model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    return model.get_base_model() if isinstance(model, PeftModel) else model


def first_shared_layer(config: Any) -> int:
    """From here on layers make no keys or values, so only positions that predict something pass through them."""
    return int(config.num_hidden_layers - (getattr(config, "num_kv_shared_layers", 0) or 0))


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
