"""LoRA adapters: what they target, and how they are saved so that plain PEFT and servers load them."""

import re
from collections.abc import Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from safetensors.torch import load_file
from torch import nn

from gemma4_ft.errors import Gemma4Error, UsageError, nearest
from gemma4_ft.model import experts
from gemma4_ft.model.quantization import bitsandbytes
from gemma4_ft.model.structure import MODULES, base_model

DEFAULT_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
ADAPTER_FILE = "adapter_model.safetensors"
_LAYERS = "model.language_model.layers"

_CHANGES_BASE = "it changes the base weights, so the adapter would be wrong on the published model"
_NOT_FROZEN = "the head and the embeddings stay frozen"
_REFUSED = {
    "modules_to_save": _NOT_FROZEN,
    "trainable_token_indices": _NOT_FROZEN,
    "layer_replication": "it breaks the sharing of keys and values between layers",
    "alora_invocation_tokens": "it looks for tokens in flat sequences, and we train a tree",
    "arrow_config": "it routes between finished adapters",
    "kasa_config": _CHANGES_BASE,
    "megatron_config": "Gemma 4 is not loaded through Megatron",
    "fan_in_fan_out": "Gemma 4 stores no weight that way",
}


def lora_config(settings: dict[str, Any]) -> LoraConfig:
    """From a recipe's `lora` section, which calls `lora_alpha` and `lora_dropout` by their short names."""
    names = {field.name: field.name for field in fields(LoraConfig)} | {
        "alpha": "lora_alpha",
        "dropout": "lora_dropout",
    }
    for key in settings.keys() - names.keys():
        raise UsageError(
            f"The recipe key lora.{key} is unknown. {nearest(key, [*names, 'experts', 'towers', 'start_from'])}"
        )
    try:
        return LoraConfig(**{names[key]: value for key, value in settings.items()})
    except (TypeError, ValueError) as error:
        raise UsageError(f"The lora settings do not fit together: {error}") from error


def add_adapters(model: Any, config: LoraConfig, adapt_experts: bool = False, towers: Collection[str] = ()) -> Any:
    """Wrap the model in PEFT. A target means the text decoder's modules unless it names a tower.

    Every linear layer of the `towers`, which are "image" and "audio", is adapted too.
    """
    bitsandbytes()
    if not isinstance(config, LoraConfig):
        raise UsageError(f"Only LoRA is supported, not {type(config).__name__}. Pass a LoraConfig.")
    check_config(config)
    if config.init_lora_weights not in (True, False, "gaussian", "orthogonal"):
        raise UsageError(
            f"lora.init_lora_weights={config.init_lora_weights} is refused: {_CHANGES_BASE}, or needs data."
        )
    parameters = config.target_parameters
    if adapt_experts:
        if not hasattr(model.model.language_model.layers[0], "experts"):
            raise UsageError("lora.experts matches nothing: only 26B-A4B has experts. Remove the key.")
        parameters = [f"experts.{name}" for name in experts.WEIGHTS]
    try:
        resolved = replace(
            config,
            target_modules=_targets(model, config, towers),
            target_parameters=parameters,
            layers_to_transform=None,
            layers_pattern=None,
            task_type="CAUSAL_LM",
        )
        return get_peft_model(model, resolved)
    except ValueError as error:
        raise UsageError(f"PEFT refuses the lora settings: {error}") from error


def check_config(config: LoraConfig) -> None:
    for name, reason in _REFUSED.items():
        if getattr(config, name, None):
            raise UsageError(f"lora.{name} is refused: {reason}. Remove it.")
    for name in config.target_parameters or ():
        if name.rpartition(".")[2] not in experts.WEIGHTS:
            raise UsageError(f"lora.target_parameters has {name}, which is no expert weight. Set lora.experts=true.")


def targeted_towers(targets: str | Collection[str] | None) -> frozenset[str]:
    """The kinds of media whose towers these targets name."""
    text = targets if isinstance(targets, str) else " ".join(targets or ())
    return frozenset(kind for kind, modules in MODULES.items() if any(module in text for module in modules))


def _targets(model: Any, config: LoraConfig, towers: Collection[str]) -> str:
    """An exact pattern. PEFT would shorten a list to names that also match the towers."""
    wanted, layers = config.target_modules, config.layers_to_transform
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    names, in_towers = [name for name in linear if _LAYERS in name], [name for name in linear if targeted_towers(name)]
    if layers is not None:
        layers = [layers] if isinstance(layers, int) else layers
        names = [name for name in names if int(name.split(".")[3]) in layers]
    if wanted is None or wanted == "all-linear":
        patterns = {"the default targets": rf".*\.({'|'.join(DEFAULT_TARGETS)})"}
    elif isinstance(wanted, str):
        patterns = {wanted: rf"(.*\.)?(?:{wanted})"}
    else:
        patterns = {target: rf"(.*\.)?{re.escape(target)}" for target in wanted}
    chosen = []
    for kind in towers:
        if not (matches := [name for name in in_towers if kind in targeted_towers(name)]):
            raise UsageError(f"lora.towers has {kind}, which matches nothing: the model has no such tower. Remove it.")
        chosen += matches
    for target, pattern in patterns.items():
        if named := targeted_towers(target):
            # A tower's projection wraps its linear layer.
            matches = [name for name in names + in_towers if re.fullmatch(rf"{pattern}(\.linear)?", name)]
            if missed := named - targeted_towers(matches):
                raise UsageError(
                    f"The LoRA target {target!r:.200} matches nothing in the {min(missed)} tower. Use lora.towers."
                )
        elif not (matches := [name for name in names if re.fullmatch(pattern, name)]):
            hint = nearest(target, {name.rpartition(".")[2] for name in names})
            raise UsageError(f"The LoRA target {target!r} matches nothing in the text decoder's layers. {hint}")
        chosen += matches
    return "|".join(map(re.escape, chosen))


def has_expert_adapters(model: Any) -> bool:
    return any(isinstance(module, ParamWrapper) for module in model.modules())


def saved_config(folder: Path) -> LoraConfig:
    if not (folder / ADAPTER_FILE).is_file() or not (folder / "adapter_config.json").is_file():
        raise UsageError(f"{folder} holds no adapter. Name a run folder, or the adapter folder inside it.")
    config = LoraConfig.from_pretrained(str(folder))
    return replace(config, inference_mode=False, init_lora_weights=True, base_model_name_or_path=None)


def add_saved_adapters(model: Any, folder: Path) -> Any:
    """Wrap the model as plain PEFT would for this adapter. Its weights are not read."""
    bitsandbytes()
    try:
        return get_peft_model(model, saved_config(folder))
    except ValueError as error:
        raise Gemma4Error(f"The adapter in {folder} does not fit this model. Check the base model.") from error


def load_adapter_weights(model: PeftModel, folder: Path) -> None:
    """Every tensor of the file must find its place and every adapter its tensor, or it would silently stay zero."""
    saved = load_file(folder / ADAPTER_FILE)
    expected = get_peft_model_state_dict(model, save_embedding_layers=False)
    shapes = [{(name, tensor.shape) for name, tensor in tensors.items()} for tensors in (saved, expected)]
    if wrong := sorted(shapes[0] ^ shapes[1]):
        raise Gemma4Error(f"The adapter in {folder} does not fit this model, at {wrong[0][0]}. Check the base model.")
    set_peft_model_state_dict(model, saved)


def save_adapter(model: PeftModel, folder: Path | str) -> None:
    """The targets are saved as a list of full names, which every loader reads the same way."""
    config = model.active_peft_config
    config.target_modules = [
        name
        for name, module in base_model(model).named_modules()
        if isinstance(module, LoraLayer) and not isinstance(module, ParamWrapper)
    ]
    model.save_pretrained(str(folder), save_embedding_layers=False)
