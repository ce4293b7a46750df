"""Get a pass ready on the host while the one before it runs, and send it to the device in one copy."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from gemma4_ft.model.device import Device

_ALIGNMENT = 4  # compiled kernels expect each tensor to start at a multiple of 16 bytes
_THREAD = ThreadPoolExecutor(1, "gemma4-ft-staging")


class Staged:
    """Tuples, lists and dicts whose integer arrays lie in one pinned buffer, and whose tensors are pinned."""

    def __init__(self, structure: Any, device: Device) -> None:
        leaves, self._shape = tree_flatten(structure)
        self._device = device
        self._leaves = [device.pin(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        arrays = [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]
        self._starts = np.cumsum([0, *(array.size + -array.size % _ALIGNMENT for array in arrays)]).tolist()
        buffer = np.zeros(self._starts[-1], np.int32)
        for start, array in zip(self._starts, arrays, strict=False):
            buffer[start : start + array.size] = array.ravel()
        self._buffer = device.pin(torch.from_numpy(buffer))

    def send(self) -> Any:
        """The same structure, with int32 tensors on the device for its arrays. The host does not wait for the copy."""
        buffer, starts = self._buffer.to(self._device.where, non_blocking=True), iter(self._starts)

        def on_device(leaf: Any) -> Any:
            if isinstance(leaf, np.ndarray):
                # Detached, it is no view, and a compiled graph does not depend on the size of the buffer.
                return buffer.narrow(0, next(starts), leaf.size).view(leaf.shape).detach()
            return leaf.to(self._device.where, non_blocking=True) if isinstance(leaf, torch.Tensor) else leaf

        return tree_unflatten(map(on_device, self._leaves), self._shape)


class OneAhead[Item, Result]:
    """`map(work, items)`, in which a thread works on the next item. It starts on the first at once."""

    def __init__(self, work: Callable[[Item], Result], items: Sequence[Item]) -> None:
        self._work, self._items = work, items
        self._first = _THREAD.submit(work, items[0])

    def __iter__(self) -> Iterator[Result]:
        pending = self._first
        for item in self._items[1:]:
            ready, pending = pending.result(), _THREAD.submit(self._work, item)
            yield ready
        yield pending.result()
