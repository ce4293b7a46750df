"""The experts of 26B-A4B as grouped products, with 4-bit weights and adapters in PEFT's layout.

Each token goes to its top k experts. Sorting those assignments by expert puts each expert's rows side by side, so one
grouped product serves all of them.
"""

__lazy_modules__ = ["gemma4_ft.model.grouped_kernels"]

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from gemma4_ft.model.device import Device
from gemma4_ft.model.grouped_kernels import grouped_product
from gemma4_ft.model.quantization import dense, dense_groups

WEIGHTS = ("gate_up_proj", "down_proj")
_ALIGNMENT = 8  # torch's kernel wants rows of 16 bytes

type Product = Callable[..., Tensor]


def unwrap(module: Any) -> tuple[Any, dict[str, ParamWrapper]]:
    """The experts inside PEFT's wrappers, and the wrapper of each adapted weight."""
    wrappers = {}
    while isinstance(module, ParamWrapper):
        wrappers[module.parameter_name] = module
        module = module.base_layer
    return module, wrappers


def experts_forward(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor, triton: bool = False) -> Tensor:
    """`chosen` and `shares` are [tokens, top k]. With `triton`, our kernel takes the place of torch's."""
    product = grouped_product if triton else grouped_mm
    experts, wrappers = unwrap(module)
    expert_of_row, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(experts.num_experts, device=hidden.device)
    ends = torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True)
    # In generation a few tokens leave most experts idle, and those need not be read or unpacked.
    few_rows = not torch.is_grad_enabled() and 2 * len(order) <= experts.num_experts

    def project(x: Tensor, name: str) -> Tensor:
        if few_rows:
            weights = dense_groups(getattr(experts, name), experts.num_experts, expert_of_row)
            result = (weights.view(len(x), -1, x.shape[1]) @ x[:, :, None])[:, :, 0]
        else:
            result = _FrozenProduct.apply(x, experts, name, ends, product)
        wrapper = wrappers.get(name)
        if wrapper is not None and not wrapper.disable_adapters and not wrapper.merged:
            for adapter in wrapper.active_adapters:
                result = result + _low_rank(x, wrapper, adapter, ends, product)
        return result

    rows = hidden.index_select(0, order // chosen.shape[1])
    gate, up = project(rows, "gate_up_proj").chunk(2, dim=-1)
    outputs = project(experts.act_fn(gate) * up, "down_proj")
    by_token = outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)  # [tokens, top k, hidden]
    return (shares[:, None].to(hidden.dtype) @ by_token)[:, 0]


@cache
def triton_is_faster(device: Device, dtype: torch.dtype) -> bool:
    """Whether this card needs our grouped product, and builds one that agrees with torch's."""
    if not device.is_cuda or device.has_grouped_mm(dtype):
        return False
    if device.where.type == "meta":
        return True
    random = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(shape, generator=random).to(device.where, dtype) for shape in ((200, 64), (3, 64, 160)))
    ends = torch.tensor([70, 70, 200], dtype=torch.int32).to(device.where)
    try:
        found = grouped_product(x, weight, ends)
    except Exception:  # Triton has no one kind of error for a card or a tool chain that it cannot use
        return False
    return torch.allclose(found, grouped_mm(x, weight, offs=ends), rtol=0.02, atol=0.1)


def _low_rank(x: Tensor, wrapper: ParamWrapper, adapter: str, ends: Tensor, product: Product) -> Tensor:
    count = len(ends)
    lora_a = wrapper.lora_A[adapter].weight.to(x.dtype).unflatten(0, (count, -1))  # [experts, rank, in]
    lora_b = wrapper.lora_B[adapter].weight.to(x.dtype).unflatten(1, (-1, count))  # [out, rank, experts]
    more_rank = (0, 0, 0, -lora_a.shape[1] % _ALIGNMENT)
    lora_a = pad(lora_a, more_rank).contiguous()
    lora_b = pad(lora_b.permute(2, 1, 0), more_rank).contiguous()  # [experts, rank, out]
    low = product(x, lora_a.mT, offs=ends) * wrapper.scaling[adapter]
    return product(low, lora_b, offs=ends)


class _FrozenProduct(torch.autograd.Function):
    """It reads the weight again in the backward pass, where a 4-bit one is unpacked anew."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, experts: Any, name: str, ends: Tensor, product: Product) -> Tensor:
        shape = len(ends), -1, x.shape[1]
        ctx.weight = lambda: dense(getattr(experts, name)).view(shape)
        ctx.ends, ctx.product = ends, product
        return product(x, ctx.weight().mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.product(grad.contiguous(), ctx.weight(), offs=ctx.ends), None, None, None, None
