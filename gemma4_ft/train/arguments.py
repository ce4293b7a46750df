"""Which fields of TRL's `SFTConfig` the tree trainer honours."""

import math
from copy import copy
from dataclasses import fields
from typing import Any

from peft import PeftModel
from pydantic import TypeAdapter, ValidationError
from transformers.integrations import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations
from trl import SFTConfig

from gemma4_ft.errors import UsageError, nearest

_LOSS = "the loss is the plain cross-entropy, computed without logits"
_TREE = "the prefix tree has no padding and replaces packing"
_BATCH = "set batch_size, the conversations in an optimizer step; micro-batches follow from memory"
_MEMORY = "recomputation follows from free memory; memory.recompute_layers overrules it"
_MASK = "the loss mask is set by format.train_on"
_FORMAT = "the data is rendered in Gemma 4's own format"
_PRECISION = "set precision; Gemma 4 overflows in fp16"
_LOADER = "every rank plans each optimizer step in a thread of its own"

UNSUPPORTED = {
    "label_smoothing_factor": _LOSS,
    "loss_type": _LOSS,
    "router_aux_loss_coef": _LOSS,
    "neftune_noise_alpha": "steps that share a prefix would have to share their noise",
    "use_liger_kernel": "the trainer has its own fused head and norms",
    "torch_compile": "set compile; the trainer compiles its own kernels",
    "activation_offloading": _MEMORY,
    "auto_find_batch_size": _BATCH,
    "fp16": _PRECISION,
    "fp16_full_eval": _PRECISION,
    "bf16_full_eval": _PRECISION,
    "deepspeed": "set parallel to ddp or fsdp2",
    "fsdp": "set parallel=fsdp2",
    "parallelism_config": "set parallel to ddp or fsdp2",
    "chat_template_path": _FORMAT,
    "eos_token": _FORMAT,
    "ddp_static_graph": "the number of micro-batches changes from step to step",
    "dataloader_drop_last": "no conversation is dropped",
    "save_on_each_node": "all nodes must share the output folder",
}
"""Fields that would change the result or fail, whoever sets them."""

REPLACED = {
    **dict.fromkeys(["packing", "packing_strategy", "eval_packing", "padding_free", "pad_to_multiple_of"], _TREE),
    **dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], _BATCH),
    **dict.fromkeys(["gradient_accumulation_steps", "eval_accumulation_steps"], _BATCH),
    **dict.fromkeys(["gradient_checkpointing", "gradient_checkpointing_kwargs"], _MEMORY),
    **dict.fromkeys(["activation_checkpointing", "activation_checkpointing_kwargs"], _MEMORY),
    **dict.fromkeys(["assistant_only_loss", "completion_only_loss"], _MASK),
    **dict.fromkeys(["max_length", "truncation_mode"], "nothing is cut; format.max_length limits a step"),
    **dict.fromkeys(["dataset_text_field", "dataset_kwargs", "dataset_num_proc", "pad_token"], _FORMAT),
    **dict.fromkeys(["dataloader_num_workers", "train_sampling_strategy", "shuffle_dataset"], _LOADER),
    **dict.fromkeys(["resume_from_checkpoint", "ignore_data_skip"], "the same command continues a run by itself"),
    "save_only_model": "a checkpoint without the optimizer cannot continue a run",
    "model_init_kwargs": "set precision and quantize",
    "output_dir": "set output",
    "fsdp_config": "set parallel=fsdp2",
    "bf16": _PRECISION,
}
"""Fields whose job is done another way. A recipe refuses them; a script's `SFTConfig` may keep them."""

WARMUP_SHARE = 0.03
RECIPE_DEFAULTS = {
    "learning_rate": 2e-4,
    "num_train_epochs": 1,
    "lr_scheduler_type": "cosine",
    "max_grad_norm": 1.0,
    "logging_steps": 1,
    "eval_steps": 0.25,
    "save_steps": 100,
    "save_total_limit": 2,
    "report_to": "none",
}


def check_recipe_fields(settings: dict[str, Any]) -> None:
    known: dict[str, Any] = {field.name: field.type for field in fields(SFTConfig) if field.init}
    for name, value in settings.items():
        if reason := UNSUPPORTED.get(name) or REPLACED.get(name):
            raise UsageError(f"The recipe key trainer.{name} is refused: {reason}.")
        if name not in known:
            hint = nearest(name, known.keys() - UNSUPPORTED.keys() - REPLACED.keys())
            raise UsageError(f"The recipe key trainer.{name} is unknown. {hint}")
        try:
            TypeAdapter(known[name]).validate_python(value, strict=True)
        except ValidationError as error:
            raise UsageError(
                f"The recipe key trainer.{name} cannot be {value!r}. {error.errors()[0]['msg']}."
            ) from error
    check_learns(RECIPE_DEFAULTS | settings, "trainer")
    if settings.get("push_to_hub"):
        raise UsageError(
            "The recipe key trainer.push_to_hub is refused: the run folder holds your system prompt and local paths."
            " `gemma4-ft export` writes a folder that is fit to upload."
        )
    loggers = settings.get("report_to") or []
    for logger in [loggers] if isinstance(loggers, str) else loggers:
        if logger not in ("none", "all", *get_available_reporting_integrations()):
            if logger in INTEGRATION_TO_CALLBACK:
                raise UsageError(f"trainer.report_to names {logger}, which is not installed. Install it with pip.")
            raise UsageError(f"trainer.report_to cannot be {logger!r}. {nearest(logger, INTEGRATION_TO_CALLBACK)}")


def check_learns(settings: dict[str, Any], section: str) -> None:
    """Refuse settings with which training would succeed and change nothing."""
    max_steps = settings.get("max_steps", -1)
    for name, value in (
        ("max_steps", abs(max_steps)),  # a negative one means that epochs count
        ("num_train_epochs", settings["num_train_epochs"] if max_steps < 0 else 1),
        ("learning_rate", settings["learning_rate"]),
    ):
        if not 0 < value < math.inf:
            raise UsageError(f"{section}.{name}={value} would give an untrained adapter. Give a number above 0.")


def check_asks_for_lora(model: Any, peft_config: Any) -> None:
    if peft_config is None and not isinstance(model, PeftModel):
        raise UsageError(
            "Without a peft_config TRL would fine-tune all weights, and Gemma4Trainer trains only LoRA adapters."
            " Pass peft_config=LoraConfig(r=16, lora_alpha=32), with a learning rate near 2e-4."
        )


def for_tree_training(args: SFTConfig) -> SFTConfig:
    """A copy in which nothing is left for TRL, `Trainer` or accelerate to do twice."""
    defaults = {field.name: field.default for field in fields(SFTConfig)}
    for name, reason in UNSUPPORTED.items():
        if getattr(args, name, None) and getattr(args, name) != defaults[name]:
            raise UsageError(f"SFTConfig.{name} is refused: {reason}.")
    for name in (args.model_init_kwargs or {}).keys() - {"dtype", "torch_dtype", "attn_implementation", "device_map"}:
        raise UsageError(f"model_init_kwargs.{name} would be ignored. Load the model yourself, and pass it in.")
    if args.push_to_hub and args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise UsageError("SFTConfig.hub_strategy is refused: only the adapter is uploaded. Use every_save or end.")
    args = copy(args)
    vars(args).update(
        packing=False,
        eval_packing=False,
        padding_free=False,
        assistant_only_loss=False,
        max_length=None,
        dataset_kwargs={"skip_prepare_dataset": True},
        gradient_accumulation_steps=1,
        gradient_checkpointing=False,
        activation_checkpointing=False,
        bf16=False,  # the engine computes in the weights' precision, and adapters stay in fp32
        mixed_precision="no",
        logging_nan_inf_filter=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,  # ranks run different numbers of passes
        _n_gpu=min(args.n_gpu, 1),  # several GPUs need several processes
    )
    return args
