"""Load a checkpoint in the published layout.

transformers maps the files into memory without copying, so `place` can quantise and move one tensor at a time.
"""

from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.utils import logging

from gemma4_ft.encode.checkpoint import TINY, Checkpoint
from gemma4_ft.encode.media import TOWERS
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.tiny import write_tiny_weights


def load_config(checkpoint: Checkpoint, media: frozenset[str] = frozenset()) -> Any:
    """The configuration, without the towers of kinds that are not in `media`."""
    if "quantization_config" in checkpoint.config:
        raise Gemma4Error(f"{checkpoint.name} is already quantised. Name the original model, and set quantize=4bit.")
    unused = {key: None for kind, key in TOWERS.items() if kind not in media}
    config = AutoConfig.from_pretrained(checkpoint.folder)
    config.update(unused)
    return config


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """The model's shapes alone, for planning."""
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config, dtype=dtype)


def weights_folder(checkpoint: Checkpoint) -> Path:
    """Download the weights, or make those of `tiny`, unless they are there."""
    folder = checkpoint.with_weights()
    if checkpoint.name == TINY and not Path(TINY).is_dir():
        write_tiny_weights(folder)
    return folder


def load_model(checkpoint: Checkpoint, dtype: torch.dtype, media: frozenset[str] = frozenset()) -> Any:
    """The multimodal class on the CPU, so that adapters keep the published names. A missing tensor is an error."""
    config, folder = load_config(checkpoint, media), weights_folder(checkpoint)
    if not any(folder.glob("*.safetensors")):
        raise Gemma4Error(f"{checkpoint.name} has no weights (*.safetensors). Download the whole checkpoint.")
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    logging.set_verbosity_error()  # it would list every tensor of the towers that are left out
    try:
        model, report = AutoModelForImageTextToText.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_kernels=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    except SafetensorError as error:
        raise Gemma4Error(f"The weights of {checkpoint.name} are damaged ({error}). Download them again.") from error
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
    if wrong := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        raise Gemma4Error(
            f"{checkpoint.name} lacks {len(wrong)} tensors or has them in another shape, such as {wrong[0]}."
            " They would be random. Use a whole checkpoint in the published layout."
        )
    if len(model.lm_head.weight) < checkpoint.tokenizer.size:
        raise Gemma4Error(f"{checkpoint.name} has added tokens without embeddings. Use the published tokenizer.")
    model.name_or_path = model.config.name_or_path = checkpoint.name
    return model.requires_grad_(False)


def load_unconverted(checkpoint: Checkpoint, dtype: torch.dtype, media: frozenset[str] = frozenset()) -> Any:
    """For `place(..., dtype=dtype)`. Weights that are stored narrower stay so, mapped from their files."""
    if dtype != torch.float32 or not _stored_in_bf16(checkpoint):
        return load_model(checkpoint, dtype, media)
    model = load_model(checkpoint, torch.bfloat16, media)
    # Constants that are not in the checkpoint, such as the embedding's scale, must not have been rounded.
    with init_empty_weights(include_buffers=False):
        exact = AutoModelForImageTextToText.from_config(load_config(checkpoint, media), dtype=dtype)
    stored = model.state_dict().keys()
    for name, constant in exact.named_buffers():
        if name not in stored:
            model.get_buffer(name).data = constant
    model.config.dtype = dtype
    return model


def _stored_in_bf16(checkpoint: Checkpoint) -> bool:
    """By the files, since a config can say otherwise."""
    kinds = set()
    for path in weights_folder(checkpoint).glob("*.safetensors"):
        try:
            with safe_open(path, "pt") as tensors:
                kinds |= {tensors.get_slice(name).get_dtype() for name in tensors.offset_keys()}
        except SafetensorError:
            return False  # `load_model` explains it
    return kinds == {"BF16"}
