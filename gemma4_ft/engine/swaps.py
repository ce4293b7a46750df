"""Changes to a model that last as long as an `ExitStack`. Afterwards it is an ordinary model again."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from torch import nn
from transformers import AttentionInterface

Forward = Callable[..., Any]


def swap_attention(config: Any, name: str, attention: Forward, undo: ExitStack) -> None:
    AttentionInterface.register(name, attention)
    undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
    config._attn_implementation = name


def swap_forwards(forwards: Iterable[tuple[nn.Module, Forward]], undo: ExitStack) -> None:
    for module, forward in forwards:
        attributes = vars(module)
        if "forward" in attributes:
            undo.callback(attributes.__setitem__, "forward", attributes["forward"])
        else:
            undo.callback(attributes.pop, "forward")
        attributes["forward"] = forward
