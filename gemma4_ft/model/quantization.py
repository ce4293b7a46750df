"""Frozen weights that may be stored in 4 bits."""

import logging
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor


def bitsandbytes() -> ModuleType:
    """Import it without its request to the Hub for an inference kernel, which would make offline work wait."""
    if "bitsandbytes" not in sys.modules:
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would ask for that kernel
        kernels = sys.modules.pop("kernels", None)
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            __import__("bitsandbytes")
        finally:
            del sys.modules["kernels"]
            if kernels is not None:
                sys.modules["kernels"] = kernels
    return sys.modules["bitsandbytes"]


def is_quantized(weight: Tensor) -> bool:
    return getattr(weight, "quant_state", None) is not None


def value_count(weight: Any) -> int:
    return int(weight.quant_state.shape.numel() if is_quantized(weight) else weight.numel())


def dense(weight: Tensor) -> Tensor:
    """The weight as plain numbers. A 4-bit one is unpacked anew for each use, so that autograd never keeps it."""
    if not is_quantized(weight):
        return weight
    return bitsandbytes().functional.dequantize_4bit(weight.data, weight.quant_state)  # type: ignore[attr-defined]


def dense_groups(weight: Any, groups: int, chosen: Tensor) -> Tensor:
    """Of a weight that holds `groups` equal matrices, only the `chosen` ones, as [chosen, values]."""
    if not is_quantized(weight):
        return weight.view(groups, -1).index_select(0, chosen)
    functional, state = bitsandbytes().functional, weight.quant_state
    scales = functional.dequantize_blockwise(state.absmax, state.state2) + state.offset
    scales = scales.view(groups, -1).index_select(0, chosen)
    packed = weight.data.view(groups, -1).index_select(0, chosen)
    shape = torch.Size([len(chosen), state.shape.numel() // groups])
    part = functional.QuantState(scales.flatten(), shape, None, state.blocksize, state.quant_type, state.dtype)
    return functional.dequantize_4bit(packed.view(-1, 1), part)


class Packed(NamedTuple):
    """A 4-bit weight as plain tensors and numbers, which is all that a compiled graph can take."""

    tensors: list[Tensor]
    """The values, the scales of their blocks and, if those are quantised too: their scales, code and offset."""
    shape: list[int]
    blocksize: int
    quant_type: str

    @classmethod
    def of(cls, weight: Any) -> "Packed":
        state = weight.quant_state
        tensors = [weight.data, state.absmax]
        if state.nested:
            tensors += [state.state2.absmax, state.state2.code, state.offset]
        return cls(tensors, list(state.shape), state.blocksize, state.quant_type)

    def linear(self, x: Tensor) -> Tensor:
        return _packed_product(x, self.tensors, self.shape, self.blocksize, self.quant_type, False)


@torch.library.custom_op("gemma4_ft::packed_product", mutates_args=())
def _packed_product(
    x: Tensor, tensors: list[Tensor], shape: list[int], blocksize: int, quant_type: str, backward: bool
) -> Tensor:
    """`x @ W.T`, or `x @ W` in the backward pass.

    It is one opaque operation, because a compiler that saw W being unpacked would keep it for the backward pass.
    """
    library = bitsandbytes()
    values, scales, *nested = tensors
    offset = inner = None
    if nested:
        inner_scales, code, offset = nested
        inner = library.functional.QuantState(inner_scales, code=code, blocksize=256, dtype=torch.float32)
    state = library.functional.QuantState(
        scales, torch.Size(shape), None, blocksize, quant_type, x.dtype, offset, inner
    )
    if backward:
        return x @ library.functional.dequantize_4bit(values, state)
    # For the few rows of generation, bitsandbytes picks a kernel that never unpacks the weight.
    return library.matmul_4bit(x, values.t(), state)


@_packed_product.register_fake
def _(x: Tensor, tensors: list[Tensor], shape: list[int], blocksize: int, quant_type: str, backward: bool) -> Tensor:
    return x.new_empty(x.shape[0], shape[1] if backward else shape[0])


def _keep_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.tensors, *ctx.layout, _ = inputs


def _input_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grad_x = _packed_product(grad, ctx.tensors, *ctx.layout, True)
    return grad_x, [None] * len(ctx.tensors), None, None, None, None


_packed_product.register_autograd(_input_gradient, setup_context=_keep_weight)
