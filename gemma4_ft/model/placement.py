"""Put a loaded model where it trains: quantised or sharded if asked, with its largest table left on the host."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from gemma4_ft.model import experts
from gemma4_ft.model.quantization import bitsandbytes
from gemma4_ft.model.structure import base_model


class HostEmbedding(nn.Module):
    """The per-layer embedding table. It is neither parameter nor buffer, so nothing moves it off the host."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.weight = table.weight.data
        self.register_buffer("embed_scale", table.embed_scale, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        scale = self.get_buffer("embed_scale")
        rows = self.weight[ids.to(self.weight.device)]
        rows = rows.pin_memory() if scale.is_cuda else rows
        return rows.to(scale.device, non_blocking=True) * scale.to(rows.dtype)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """A model that is merged and saved afterwards must still be whole."""
        destination[f"{prefix}weight"] = self.weight


def place(model: Any, device: torch.device, quantize: bool = False, shard: bool = False) -> None:
    """`model` may have adapters already. They stay whole on every rank, in fp32."""
    base = base_model(model)
    decoder = base.model.language_model
    if isinstance(getattr(decoder, "embed_tokens_per_layer", None), nn.Embedding):
        decoder.embed_tokens_per_layer = HostEmbedding(decoder.embed_tokens_per_layer)
    for layer in decoder.layers:
        layer.gradient_checkpointing = False  # the engine decides, and never uses the reentrant kind
        if quantize:
            _quantize(layer, device)
        for module in layer.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # Or evaluation on a CPU would repack a 4-bit weight into a form that training cannot read.
                module.support_avx512bf16_for_cpu = False
        layer.to(device)
        if shard:
            _shard(layer, device, whole={weight for weight in layer.parameters() if weight.requires_grad})
    tied = base.lm_head.weight is decoder.embed_tokens.weight
    model.to(device)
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


def _quantize(layer: Any, device: torch.device) -> None:
    bnb = bitsandbytes()
    for path, module, name in list(quantizable(layer)):
        weight = getattr(module, name).data
        settings = {"compress_statistics": True, "quant_type": "nf4"}
        if isinstance(module, nn.Linear):
            with torch.device("meta"):
                module = bnb.nn.Linear4bit(*weight.shape[::-1], bias=False, compute_dtype=weight.dtype, **settings)
            layer.set_submodule(path, module)
        setattr(module, name, bnb.nn.Params4bit(weight.flatten(0, -2), requires_grad=False, **settings).to(device))
    if hasattr(layer, "experts"):
        layer.experts.forward = partial(experts.experts_forward, layer.experts)


def _shard(module: nn.Module, device: torch.device, whole: set[nn.Parameter]) -> None:

    fully_shard(module, mesh=init_device_mesh(device.type, (get_world_size(),)), ignored_params=whole)
