"""Run the engine at a published shape on the meta device, where any model fits, and count what a GPU would do."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.absent_gpu import CARDS, META, Programs, compiled_for
from gemma4_ft.check.shapes import Shape
from gemma4_ft.check.timing import with_adapters
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import empty_model
from gemma4_ft.model.placement import place

H100 = Device.planned(80, CARDS["sm90"].capability)
_TENSORS_PER_LAUNCH = (110, 64, 48, 36, 30)  # of a foreach kernel, by its number of lists
_VALUES_PER_LAUNCH = 320 * 65536


class Trace(TorchDispatchMode):
    """`launches` counts kernels and copies by operation, and `peak` is the most bytes that were alive at once."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.peak = self._at_most = 0
        self._alive: dict[StorageWeakRef, int] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), settings: Any = None) -> Any:
        result = operation(*arguments, **settings or {})
        inputs, outputs = (
            {
                StorageWeakRef(each.untyped_storage()): each
                for each in tree_leaves(part)
                if torch.is_tensor(each) and each.is_meta
            }
            for part in ((arguments, settings), result)
        )
        new = outputs.keys() - inputs.keys()
        if new or (inputs and operation._schema.is_mutable):
            self.launches[operation.overloadpacket.__name__] += launches_of(
                operation.overloadpacket.__name__, arguments
            )
        for key in new:
            self._alive[key] = outputs[key].untyped_storage().nbytes()
            self._at_most += self._alive[key]
        # A 4-bit product unpacks its weight where the trace cannot see it.
        unpacked = prod(arguments[2]) * result.itemsize if "packed_product" in operation.__name__ else 0
        if self._at_most + unpacked > self.peak:
            self._alive = {key: size for key, size in self._alive.items() if not key.expired()}
            self._at_most = sum(self._alive.values())
            self.peak = max(self.peak, self._at_most + unpacked)
        return result


def launches_of(name: str, arguments: Any) -> int:
    """Most operations are one kernel. The exceptions are as in the CUDA sources of torch and bitsandbytes."""
    if "empty" in name:
        return 0
    if name.startswith(("_foreach", "_fused_adam")):
        lists = [each for each in arguments if isinstance(each, list) and each]
        by_count = len(lists[0]) / _TENSORS_PER_LAUNCH[len(lists) - 1]
        return 1 + int(by_count + sum(each.numel() for each in lists[0]) / _VALUES_PER_LAUNCH)
    if name in ("cat", "stack"):
        return -(-len(arguments[0]) // 64)
    # These two copy first. A 4-bit product unpacks the scales, adds their offset, and unpacks the weight first.
    return {"addmm": 2, "index_add": 2, "sum_of_products": 2, "packed_product": 4}.get(name, 1)


@contextmanager
def on_absent_h100(size: str, quantize: bool) -> Iterator[tuple[Any, Footprint, Programs]]:
    model = with_adapters(empty_model(Shape(size).config(), torch.bfloat16))
    place(model, META, quantize)
    paths = FastPaths.best(H100, model.config.text_config, torch.bfloat16)
    with compiled_for(CARDS["sm90"]) as programs:
        yield model, Footprint(model, H100, paths), programs
