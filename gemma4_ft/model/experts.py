"""The experts of 26B-A4B as grouped products, with 4-bit weights and adapters in PEFT's layout."""

from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from gemma4_ft.model.quantization import dense

WEIGHTS = ("gate_up_proj", "down_proj")
_ALIGNMENT = 8


def unwrap(module: Any) -> tuple[Any, dict[str, ParamWrapper]]:
    """The experts inside PEFT's wrappers, and the wrapper of each adapted weight."""
    wrappers = {}
    while isinstance(module, ParamWrapper):
        wrappers[module.parameter_name] = module
        module = module.base_layer
    return module, wrappers


def experts_forward(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`chosen` and `shares` are [tokens, top k]. Nothing here waits for the device."""
    experts, wrappers = unwrap(module)
    ordered, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(ordered, numbers, right=True, out_int32=True)

    def project(x: Tensor, name: str) -> Tensor:
        result = _Frozen.apply(x, experts, name, ends)
        wrapper = wrappers.get(name)
        if wrapper is not None and not wrapper.disable_adapters and not wrapper.merged:
            for adapter in wrapper.active_adapters:
                result = result + _low_rank(x, wrapper, adapter, ends)
        return result

    gate, up = project(hidden.index_select(0, order // chosen.shape[1]), "gate_up_proj").chunk(2, dim=-1)
    outputs = project(experts.act_fn(gate) * up, "down_proj").index_select(0, order.argsort())
    return (shares[:, None].to(hidden.dtype) @ outputs.unflatten(0, chosen.shape))[:, 0]


def _low_rank(x: Tensor, wrapper: ParamWrapper, adapter: str, ends: Tensor) -> Tensor:
    count = len(ends)
    down = wrapper.lora_A[adapter].weight.to(x.dtype).unflatten(0, (count, -1))  # [experts, rank, in]
    up = wrapper.lora_B[adapter].weight.to(x.dtype).unflatten(1, (-1, count)).permute(2, 1, 0)  # [experts, rank, out]
    down, up = (pad(factor, (0, 0, 0, -factor.shape[1] % _ALIGNMENT)).contiguous() for factor in (down, up))
    return grouped_mm(grouped_mm(x, down.mT, offs=ends) * wrapper.scaling[adapter], up, offs=ends)


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, experts: Any, name: str, ends: Tensor) -> Tensor:
        shape = len(ends), -1, x.shape[1]
        ctx.weight, ctx.ends = lambda: dense(getattr(experts, name)).view(shape), ends
        return grouped_mm(x, ctx.weight().mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grouped_mm(grad.contiguous(), ctx.weight(), offs=ctx.ends), None, None, None
