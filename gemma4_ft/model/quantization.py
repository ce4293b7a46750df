"""Frozen weights that may be stored in 4 bits."""

import logging
import sys
from types import ModuleType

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


def dense(weight: Tensor) -> Tensor:
    """The weight as plain numbers. A 4-bit one is unpacked anew for each pass, so that autograd never keeps it."""
    if not is_quantized(weight):
        return weight
    return bitsandbytes().functional.dequantize_4bit(weight.data, weight.quant_state)  # type: ignore[attr-defined]
