"""The fast paths. Each has a plain one that gives the same result, and `probe.py` decides between them."""

from dataclasses import dataclass
from typing import Any

import torch

from gemma4_ft.engine.attention import Kernel
from gemma4_ft.engine.attention.flex import Flex
from gemma4_ft.engine.attention.sdpa import Sdpa
from gemma4_ft.engine.plan.visibility import BLOCK
from gemma4_ft.model.device import Device
from gemma4_ft.model.experts import triton_is_faster
from gemma4_ft.model.structure import has_experts, key_width

_WORTH_COMPILING = 512  # hidden size

NAMES = {"compile": "compiled layers", "flex_attention": Flex.name, "triton_experts": "the Triton kernel for experts"}


@dataclass(frozen=True)
class FastPaths:
    compile: bool = False
    flex_attention: bool = False
    triton_experts: bool = False

    @classmethod
    def best(cls, device: Device, config: Any, dtype: torch.dtype, compile: bool | None = None) -> "FastPaths":
        """By default every published size is compiled. A toy model is not, since it would only wait."""
        if compile is None:
            compile = config.hidden_size >= _WORTH_COMPILING
        flex_attention = compile and device.has_flex_attention(dtype)
        return cls(compile, flex_attention, has_experts(config) and triton_is_faster(device, dtype))

    def describe(self, device: Device, dtype: torch.dtype) -> str:
        """The `Device` line of an overview."""
        attention = Flex.name if self.flex_attention else Sdpa.name
        layers = "compiled" if self.compile else "not compiled"
        return f"Device    {device}, {str(dtype).removeprefix('torch.')}, attention by {attention}, layers {layers}"

    def attention_kernel(self, device: Device, decoder: Any) -> Kernel:
        return Flex(device.capability) if self.flex_attention else Sdpa(sdpa_pairs(device, decoder))


def sdpa_pairs(device: Device, decoder: Any) -> int:
    """Pairs of query and key in one call: few enough for a CPU's cache, or enough to keep a GPU busy."""
    if device.is_cpu:
        return 1 << 17
    widest = max(key_width(layer) for layer in decoder.layers)
    return BLOCK * ((1 << 24) // max(widest, 512))
