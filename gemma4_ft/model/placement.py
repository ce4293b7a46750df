"""Put a loaded model where it runs, one layer at a time: converted, quantised or sharded if asked.

The model may start anywhere. Its largest table, the per-layer embeddings of E2B and E4B, always ends on the host.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_submodules
from torch import Tensor, nn
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gemma4_ft.errors import UsageError
from gemma4_ft.model import experts
from gemma4_ft.model.quantization import bitsandbytes, is_quantized
from gemma4_ft.model.structure import as_one_matrix, base_linear, base_model, projection_groups


class HostEmbedding(nn.Module):
    """The per-layer embedding table. It is neither parameter nor buffer, so nothing moves it off the host."""

    def __init__(self, table: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = table.weight.data if table.weight.is_meta else table.weight.data.cpu()
        # The table keeps the precision that it is stored in. Its rows take that of the scale, on the device.
        self.register_buffer("embed_scale", table.embed_scale.to(dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        """For plain transformers. The engine looks its rows up ahead of time."""
        scale = self.get_buffer("embed_scale")
        return self.weight[ids.cpu()].to(scale) * scale

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """A model that is merged and saved afterwards must still be whole."""
        destination[f"{prefix}weight"] = self.weight


def place(
    model: Any, device: torch.device, quantize: bool = False, shard: bool = False, dtype: torch.dtype | None = None
) -> None:
    """`model` may have adapters already. They stay whole on every rank, in fp32.

    `dtype` widens the frozen weights, each after its move, so that the host never holds a wider copy.
    """
    base = base_model(model)
    decoder = base.model.language_model
    _remove_dispatch(base, device)
    if base.use_kernels:  # on a GPU, transformers would fetch code from the Hub for layers that the engine never calls
        base.set_use_kernels(False)
    if isinstance(table := getattr(decoder, "embed_tokens_per_layer", None), nn.Embedding):
        decoder.embed_tokens_per_layer = HostEmbedding(table, dtype or table.weight.dtype)
    for layer in decoder.layers:
        layer.gradient_checkpointing = False  # the engine decides, and never uses the reentrant kind
        if quantize:
            _quantize(layer, device, dtype)
        for module in layer.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # Or evaluation on a CPU would repack a 4-bit weight into a form that training cannot read.
                module.support_avx512bf16_for_cpu = False
        _move(layer, device, dtype)
        if shard:
            _shard(layer, device, whole={weight for weight in layer.parameters() if weight.requires_grad})
        else:
            _join_weights(layer)

    tied = base.lm_head.weight is decoder.embed_tokens.weight
    if tied:
        base.lm_head.weight = None  # or the move could make a second copy
    _move(model, device, dtype)
    if tied:
        base.lm_head.weight = decoder.embed_tokens.weight
    if shard:
        sharded = {weight for weight in decoder.layers.parameters() if not weight.requires_grad}
        _shard(base, device, whole=set(base.parameters()) - sharded)


def quantizable(layer: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The path, owner and name of each weight of a decoder layer that goes into 4 bits. The router stays exact."""
    for path, module in layer.named_modules():
        if isinstance(module, nn.Linear) and "lora_" not in path and not path.startswith("router"):
            yield path, module, "weight"
    if hasattr(layer, "experts"):
        for name in experts.WEIGHTS:
            yield "experts", experts.unwrap(layer.experts)[0], name


def _remove_dispatch(model: Any, device: torch.device) -> None:
    """A `device_map` leaves hooks that would send inputs to where each module used to be."""
    if device.type != "meta" and any(weight.is_meta for weight in model.parameters()):
        raise UsageError("The device_map has offloaded some weights. Load the model without one, or in 4 bits.")
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        remove_hook_from_submodules(model)
    vars(model).pop("hf_device_map", None)


def _move(module: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
    module.to(device)
    if dtype is None:
        return
    for tensor in [*module.parameters(), *module.buffers()]:
        if tensor.is_floating_point() and not tensor.requires_grad and tensor.dtype.itemsize < dtype.itemsize:
            tensor.data = tensor.data.to(dtype)


def _join_weights(layer: nn.Module) -> None:
    """Lay the weights that share an input end to end in memory, so that one product can serve them all."""
    for modules in projection_groups(layer).values():
        linears = [base_linear(module) for module in modules]
        weights = [linear.weight for linear in linears]
        if any(weight.requires_grad or is_quantized(weight) for weight in weights):
            continue
        if as_one_matrix(weights) is None:
            parts = torch.cat(weights).split([len(weight) for weight in weights])
            for linear, part in zip(linears, parts, strict=True):
                linear.weight = nn.Parameter(part, requires_grad=False)


def _quantize(layer: Any, device: torch.device, dtype: torch.dtype | None) -> None:
    bnb = bitsandbytes()
    settings = {"compress_statistics": True, "quant_type": "nf4"}
    for path, module, name in list(quantizable(layer)):
        weight = getattr(module, name).data
        compute_dtype = dtype or weight.dtype
        if isinstance(module, nn.Linear):
            with torch.device("meta"):
                module = bnb.nn.Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=compute_dtype, **settings)
            layer.set_submodule(path, module)
        values, state = bnb.functional.quantize_4bit(weight.flatten(0, -2).to(device), **settings)
        state.dtype = compute_dtype  # what it unpacks to
        setattr(module, name, bnb.nn.Params4bit(values, False, state, bnb_quantized=True, **settings))
    if hasattr(layer, "experts"):
        layer.experts.forward = partial(experts.experts_forward, layer.experts)


def _shard(module: nn.Module, device: torch.device, whole: set[nn.Parameter]) -> None:
    fully_shard(module, mesh=init_device_mesh(device.type, (get_world_size(),)), ignored_params=whole)
