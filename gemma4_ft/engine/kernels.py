"""The element-wise work between matrix products, each piece fused into one kernel by `torch.compile`.

The kernels are plain functions without autograd, so they run, and use the same saved memory, without a compiler too.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import gelu

# Or a small first call would leave a kernel on one core for good.
_OPTIONS: dict[str, Any] = {"cpp.dynamic_threads": True}
_compiled = False


@contextmanager
def compiled(enabled: bool) -> Iterator[None]:
    global _compiled
    before, _compiled = _compiled, enabled
    try:
        yield
    finally:
        _compiled = before


@cache
def compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.tanh() * x)(torch.ones(64, device=device))
    except Exception as error:  # whatever the tool chain lacks, training works without it
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"torch.compile does not work here, so training is slower: {reason}", stacklevel=2)
        return False
    return True


def _fused[Kernel: Callable[..., Any]](function: Kernel) -> Kernel:
    fast = cache(lambda: torch.compile(function, dynamic=True, options=_OPTIONS))

    @wraps(function)
    def run(*arguments: Any) -> Any:
        # Detached copies share their data, and keep one compiled kernel valid for every caller.
        detached = [value.detach() if isinstance(value, Tensor) else value for value in arguments]
        with torch.no_grad(), torch.autocast("cuda" if detached[0].is_cuda else "cpu", enabled=False):
            return (fast() if _compiled and len(detached[0]) > 1 else function)(*detached)

    return cast(Kernel, run)


@_fused
def normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)


@_fused
def normed_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide, weighted = x.float(), grad.float() * weight
    scale = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    along = (weighted * wide).mean(-1, keepdim=True) * scale.square()
    return ((weighted - wide * along) * scale).to(x.dtype)


@_fused
def gated(gate: Tensor, up: Tensor) -> Tensor:
    return gelu(gate, approximate="tanh") * up


@_fused
def gated_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh"), grad * gelu(gate, approximate="tanh")


def soft_capped(logits: Tensor, cap: float | None) -> tuple[Tensor, Tensor | float]:
    """The capped logits in fp32, and the slope of the cap."""
    if cap is None:
        return logits.float(), 1.0
    squashed = (logits.float() / cap).tanh()
    return squashed * cap, 1 - squashed.square()


@_fused
def rival_scores(logits: Tensor, target: Tensor, peak: Tensor, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """For one tile of the vocabulary, leaving out the column `target` of each row.

    Returns the running peak of the logits, the sum of their exponentials below it, and each one's derivative.
    """
    peak = torch.maximum(peak, soft_capped(logits.amax(1), cap)[0])
    capped, slope = soft_capped(logits, cap)
    columns = torch.arange(logits.shape[1], device=logits.device, dtype=target.dtype)
    scores = torch.where(columns == target[:, None], 0.0, (capped - peak[:, None]).exp())
    return peak, scores.sum(1), (scores * slope).to(logits.dtype)
