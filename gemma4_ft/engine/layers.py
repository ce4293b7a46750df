"""Faster forwards, with the same results, for the small modules inside a decoder layer."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from gemma4_ft.engine import kernels
from gemma4_ft.engine.swaps import Forward
from gemma4_ft.model.experts import experts_forward
from gemma4_ft.model.quantization import dense, is_quantized


def fast_forwards(decoder: Any) -> Iterator[tuple[nn.Module, Forward]]:
    """Each module that has a faster forward, and that forward. Any other module, such as DoRA's, keeps its own."""
    config = decoder.config
    for module in decoder.modules():
        if type(module) is type(decoder.norm) and not any(weight.requires_grad for weight in module.parameters()):
            yield module, partial(_norm_forward, module, config.rms_norm_eps)
        elif isinstance(module, lora.LoraLayer) and _is_plain_lora(module):
            yield module, partial(_lora_forward, module)
    for layer in decoder.layers:
        if config.hidden_activation == "gelu_pytorch_tanh":
            yield layer.mlp, partial(_mlp_forward, layer.mlp)
        if hasattr(layer, "experts"):
            yield layer.experts, partial(experts_forward, layer.experts)


def _is_plain_lora(module: Any) -> bool:
    base = module.base_layer
    if not isinstance(base, nn.Linear) or base.bias is not None or base.weight.requires_grad:
        return False
    if module.disable_adapters or module.merged or len(module.active_adapters) != 1:
        return False
    (name,) = module.active_adapters
    return (
        name in module.lora_A
        and name not in module.lora_variant
        and module.lora_B[name].bias is None
        and not (module.training and isinstance(module.lora_dropout[name], nn.Dropout))
        and (base.weight.is_floating_point() or is_quantized(base.weight))
    )


def _lora_forward(module: Any, x: Tensor) -> Tensor:
    (name,) = module.active_adapters
    down, up = module.lora_A[name].weight, module.lora_B[name].weight
    rows = _Lora.apply(x.flatten(0, -2), down, up, module.base_layer, module.scaling[name])
    return rows.unflatten(0, x.shape[:-1])


class _Lora(torch.autograd.Function):
    """The low-rank product is added in place, in the activations' precision. The adapters themselves stay in fp32."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, base: nn.Linear, scale: float) -> Tensor:
        ctx.base, ctx.scale = base, scale
        low = x @ down.to(x.dtype).T
        ctx.save_for_backward(x, low, down, up)
        return (x @ dense(base.weight).to(x.dtype).T).addmm_(low, up.to(x.dtype).T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, up = ctx.saved_tensors
        grad_low = (grad @ up.to(x.dtype)).mul_(ctx.scale)
        grad_up, grad_x = ((low * ctx.scale).T @ grad).T, None
        if ctx.needs_input_grad[0]:
            grad_x = (grad @ dense(ctx.base.weight).to(x.dtype)).addmm_(grad_low, down.to(x.dtype))
        return grad_x, grad_low.T @ x, grad_up, None, None


def _norm_forward(module: Any, eps: float, x: Tensor) -> Tensor:
    weight = module.weight if module.with_scale else x.new_ones(x.shape[-1])
    return _Norm.apply(x.flatten(0, -2), weight, eps).unflatten(0, x.shape[:-1])


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return kernels.normed(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight = ctx.saved_tensors
        return kernels.normed_backward(grad.contiguous(), x, weight, ctx.eps), None, None


def _mlp_forward(module: Any, x: Tensor) -> Tensor:
    product = _Gate.apply(module.gate_proj(x).flatten(0, -2), module.up_proj(x).flatten(0, -2))
    return module.down_proj(product.unflatten(0, x.shape[:-1]))


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return kernels.gated(gate, up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.gated_backward(grad.contiguous(), *ctx.saved_tensors)
