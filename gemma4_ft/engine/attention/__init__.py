"""Attention over a prefix tree. A kernel is a class with this interface."""

from typing import Any, Protocol

from torch import Tensor

from gemma4_ft.engine.plan.visibility import Visibility


class Kernel(Protocol):
    name: str

    def plan(self, visibility: Visibility) -> Any:
        """What the kernel needs to know of a pass, as NumPy integer arrays in tuples and lists.

        This runs on the host, ahead of time.
        """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, plan: Any) -> Tensor:
        """[tokens, heads, size] to [tokens, heads * size], with autograd. Gemma 4 does not scale the scores.

        `plan` now holds int32 tensors on the device.
        """
