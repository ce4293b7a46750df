"""Changes to a model that last as long as an `ExitStack`. Afterwards it is an ordinary model again."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import AttentionInterface

Forward = Callable[..., Any]


def swap_attribute(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def swap_attention(config: Any, name: str, attention: Forward, undo: ExitStack) -> None:
    AttentionInterface.register(name, attention)
    swap_attribute(config, "_attn_implementation", name, undo)


def call_as_forward(module: nn.Module, function: Forward, *arguments: Any) -> Any:
    """Run `function` in place of the module's forward, so that its hooks run. FSDP gathers weights in those."""
    with ExitStack() as undo:
        swap_forwards([(module, function)], undo)
        return module(*arguments)


def swap_forwards(forwards: Iterable[tuple[nn.Module, Forward]], undo: ExitStack) -> None:
    for module, forward in forwards:
        attributes = vars(module)
        if "forward" in attributes:
            undo.callback(attributes.__setitem__, "forward", attributes["forward"])
        else:
            undo.callback(attributes.pop, "forward")
        attributes["forward"] = forward
