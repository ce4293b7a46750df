"""What a script hands the trainer: a model or its name, and perhaps a tokenizer or processor."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel
from trl import SFTConfig

from gemma4_ft.encode.checkpoint import MODEL_TYPES, Checkpoint
from gemma4_ft.encode.media import TOWERS
from gemma4_ft.errors import UsageError
from gemma4_ft.model.adapters import add_adapters, check_config, targeted_towers
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import load_config, load_unconverted
from gemma4_ft.model.placement import place
from gemma4_ft.model.structure import base_model

_PRECISIONS = {"auto": "auto", "bfloat16": "bf16", "float32": "fp32"}


def checkpoint_of(model: Any, processing_class: Any, scratch: str) -> Checkpoint:
    """The files that decide the tokens: those of the given tokenizer or processor, or else the model's own."""
    if is_named(model):
        name, config = model, load_config(Checkpoint(model), frozenset(TOWERS))
    else:
        name, config = base_model(model).name_or_path, base_model(model).config
    if processing_class is None:
        if not name:
            raise UsageError("The model was not loaded from a checkpoint. Pass its tokenizer as processing_class.")
        return Checkpoint(name)
    processing_class.save_pretrained(scratch)
    config.save_pretrained(scratch)
    return Checkpoint(scratch)


def is_named(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def load_named(name: str | Path, args: SFTConfig, config: LoraConfig | None, media: Iterable[str]) -> Any:
    """On its device, with adapters, and with only the towers that they or the `media` need."""
    asked, checkpoint = args.model_init_kwargs or {}, Checkpoint(name)
    dtype_name = str(asked.get("dtype") or asked.get("torch_dtype") or "auto").removeprefix("torch.")
    if dtype_name not in _PRECISIONS:
        raise UsageError(f"model_init_kwargs asks for {dtype_name}. Gemma 4 trains in bfloat16 or float32.")
    dtype = Device.of(args.device).dtype_for(_PRECISIONS[dtype_name], checkpoint)
    towers = targeted_towers(getattr(config, "target_modules", None)).union(media)
    model = with_adapters(load_unconverted(checkpoint, dtype, towers), config, args.seed)
    place(model, args.device, dtype=dtype)
    return model


def with_adapters(model: Any, config: LoraConfig | None, seed: int) -> Any:
    """The model in PEFT, or an error if its adapter would be wrong on the published model."""
    base = base_model(model)
    if base.config.model_type not in MODEL_TYPES or not hasattr(base, "lm_head"):
        raise UsageError(
            f"{type(base).__name__} is not Gemma 4's published class, and its adapter would load there as all zeros."
            " Load the model with AutoModelForImageTextToText."
        )
    if base.dtype == torch.float16:
        raise UsageError("The model is in fp16, in which Gemma 4 overflows. Load it in bfloat16 or float32.")
    if not isinstance(model, PeftModel):
        torch.manual_seed(seed)
        return add_adapters(model, config)
    if config is not None:
        raise UsageError("The model has an adapter already. Leave peft_config out.")
    check_config(model.active_peft_config)
    for name, weight in base.named_parameters():
        if weight.requires_grad and name.startswith(("lm_head", "model.language_model.embed_tokens")):
            raise UsageError(f"{name} is trainable, but the head and the embeddings must stay frozen.")
    return model
