"""Compile a function once for any number of tokens.

Layers of one kind share a graph, because their weights are arguments. Everything that could make the compiler start
again in the middle of a run is pinned here: the number of tokens, and whether gradients are wanted.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

OPTIONS: dict[str, Any] = {
    # The first call is a small one. These two keep the compiler from tuning its kernels to that.
    "cpp.dynamic_threads": True,
    "split_reductions": False,
    # It would make `addmm` of a product and a sum, which copies the sum. Left alone, the sum fuses with what follows.
    "pattern_matcher": False,
}
_MOST_GRAPHS = 256  # of one function: each kind of layer of each model in this process has its own


@cache
def graph_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """Only the dimensions that the caller marks are dynamic."""
    settings = torch._dynamo.config
    settings.recompile_limit = max(settings.recompile_limit, _MOST_GRAPHS)
    return torch.compile(function, dynamic=False, fullgraph=True, options=OPTIONS)


def mark_dynamic(tensor: Tensor, *dimensions: int) -> None:
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)


def call_compiled(function: Callable[..., Any], activations: tuple[Tensor, ...], *constants: Any) -> Any:
    """`function(*activations, *constants)`, of which only the `activations` surely need a gradient.

    An argument that is a tensor has a row for each token. Weights come inside tuples, and keep their shapes.
    """
    if activations and not torch.is_grad_enabled():
        # The training graph serves here too. What it saves for a backward pass is freed on return.
        with torch.enable_grad():
            leaves = tuple(activation.detach().requires_grad_() for activation in activations)
            return tree_map_only(Tensor, Tensor.detach, call_compiled(function, leaves, *constants))

    arguments = (*activations, *constants)
    if len(arguments[0]) == 1:  # the compiler would want a graph of its own for that
        return function(*arguments)
    for argument in arguments:
        if isinstance(argument, Tensor):
            mark_dynamic(argument, 0)
    return graph_of(function)(*arguments)


def call_eager(function: Callable[..., Any], activations: tuple[Tensor, ...], *constants: Any) -> Any:
    return function(*activations, *constants)
