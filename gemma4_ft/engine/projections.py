"""Linear layers that share an input, as one product with the frozen weights and one with their adapters.

For query, key and value:

    [q k v] = x @ [Wq; Wk; Wv].T + (x @ [Aq; Ak; Av].T) @ blockdiag(s Bq, s Bk, s Bv).T

That is 3 products in place of 9. The zeros of the block-diagonal matrix cost little, because the rank is small.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

from gemma4_ft.engine.dropout import Dropout, drops, keyed_dropout
from gemma4_ft.model.quantization import Packed, is_quantized
from gemma4_ft.model.structure import as_one_matrix, base_linear


class Adapter(NamedTuple):
    """The joined LoRA matrices of a group, in the precision of the activations."""

    lora_a: Tensor  # [sum of ranks, in]
    lora_b: Tensor  # [sum of outputs, sum of ranks], with the scaling in it


class Projection(NamedTuple):
    """Plain tensors and numbers, so that all layers of one kind can share a compiled graph."""

    weights: tuple[Tensor | Packed, ...]
    """One matrix for the whole group, or one for each member."""
    sizes: tuple[int, ...]
    adapter: Adapter | None
    dropouts: tuple[tuple[int, Dropout | None], ...]
    """The rank and the dropout of each adapted member, if any has dropout."""

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Sequence[Tensor]:
        """The output of each member."""
        (first, *others), adapter = self.weights, self.adapter
        dropping = dropout_keys is not None and len(self.dropouts) > 0
        if adapter is not None and isinstance(first, Tensor) and not others and not dropping:
            return self._split(_LoraProduct.apply(x, first, *adapter))

        outputs = [weight.linear(x) if isinstance(weight, Packed) else linear(x, weight) for weight in self.weights]
        parts = outputs if others else self._split(outputs[0])
        if adapter is None:
            return parts
        low = self._dropped(x, adapter.lora_a, dropout_keys) if dropping else linear(x, adapter.lora_a)
        updates = self._split(linear(low, adapter.lora_b))
        return [part + update for part, update in zip(parts, updates, strict=True)]

    def _split(self, joined: Tensor) -> Sequence[Tensor]:
        return joined.split(self.sizes, 1) if len(self.sizes) > 1 else [joined]

    def _dropped(self, x: Tensor, lora_a: Tensor, dropout_keys: Any) -> Tensor:
        # As in PEFT, each member drops other features.
        members = zip(self.dropouts, lora_a.split([rank for rank, _ in self.dropouts]), strict=True)
        return torch.cat([linear(drop(x, dropout_keys) if drop else x, part) for (_, drop), part in members], 1)


class _LoraProduct(torch.autograd.Function):
    """The usual case. The large product adds itself to the small one's result, so the sum costs no pass over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        low = x @ lora_a.T
        ctx.save_for_backward(x, low, weight, lora_a, lora_b)
        return _sum_of_products(low, lora_b.T, x, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        x, low, weight, lora_a, lora_b = ctx.saved_tensors
        grad_low = grad @ lora_b
        return _sum_of_products(grad_low, lora_a, grad, weight), None, grad_low.T @ x, grad.T @ low


# An operation of its own, because the compiler would turn the update in place into a copy.
torch.library.define("gemma4_ft::sum_of_products", "(Tensor a, Tensor b, Tensor c, Tensor d) -> Tensor")
torch.library.impl("gemma4_ft::sum_of_products", "default", lambda a, b, c, d: (a @ b).addmm_(c, d))
_sum_of_products = torch.ops.gemma4_ft.sum_of_products.default


class ModuleProjection(NamedTuple):
    """A group with a member that is not plain LoRA, such as DoRA. Each member runs its own forward, uncompiled."""

    modules: Sequence[nn.Module]
    site: str

    def __call__(self, x: Tensor, dropout_keys: Tensor | None) -> Sequence[Tensor]:
        outputs = []
        with torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16, enabled=x.dtype == torch.bfloat16):
            for number, module in enumerate(self.modules):
                with keyed_dropout(module, f"{self.site}.{number}", dropout_keys):
                    outputs.append(module(x).to(x.dtype))
        return outputs


class _Lora(NamedTuple):
    lora_a: Tensor
    lora_b: Tensor
    scaling: float
    dropout: Any


class Group:
    """The modules of the model that make one `Projection`."""

    def __init__(self, modules: Sequence[nn.Module], site: str) -> None:
        self.modules, self.site = modules, site
        self.plain = all(map(_is_plain, modules))
        self.linears = [base_linear(module) for module in modules]
        self.sizes = tuple(each.out_features for each in self.linears)
        self.loras = [_active_lora(module) if self.plain else None for module in modules]
        self._weights: tuple[Tensor | Packed, ...] | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """Equal for groups whose adapters can be stacked."""
        return self.sizes, tuple(each and (each.lora_a.shape, each.scaling) for each in self.loras)

    def projection(self, adapter: Adapter | None, dropout: bool, sharded: bool) -> Projection | ModuleProjection:
        if not self.plain:
            return ModuleProjection(self.modules, self.site)
        if self._weights is None or sharded:  # FSDP gathers the weights anew for each call of their layer
            self._weights = self._frozen_weights()
        return Projection(self._weights, self.sizes, adapter, self._dropouts() if dropout else ())

    def _frozen_weights(self) -> tuple[Tensor | Packed, ...]:
        weights = [each.weight for each in self.linears]
        if len(weights) > 1 and not any(map(is_quantized, weights)) and (joined := as_one_matrix(weights)) is not None:
            return (joined,)
        return tuple(Packed.of(weight) if is_quantized(weight) else weight for weight in weights)

    def _dropouts(self) -> tuple[tuple[int, Dropout | None], ...]:
        found: list[tuple[int, Dropout | None]] = []
        for number, each in enumerate(self.loras):
            if each is not None:
                (rank, features), dropout = each.lora_a.shape, None
                if drops(each.dropout):
                    dropout = Dropout.of(each.dropout.p, f"{self.site}.{number}", features, each.lora_a.device)
                found.append((rank, dropout))
        return tuple(found)


class AdapterJoiner:
    """Joins and casts the adapters of all groups in a few kernels, by stacking the groups that have one shape.

    Autograd carries the gradients back through the same few kernels, to PEFT's own fp32 parameters.
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self._stacks: dict[Any, list[Group]] = defaultdict(list)
        for group in groups:
            if any(group.loras):
                self._stacks[group.shape].append(group)

    def __call__(self, dtype: torch.dtype) -> dict[Group, Adapter]:
        adapters: dict[Group, Adapter] = {}
        for groups in self._stacks.values():
            lora_a, lora_b = _stacked(groups, dtype)
            adapters.update(zip(groups, map(Adapter, lora_a.unbind(), lora_b.unbind()), strict=True))
        return adapters


def _stacked(groups: list[Group], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[groups, sum of ranks, in] and [groups, sum of outputs, sum of ranks]"""
    lora_a = torch.cat([each.lora_a for group in groups for each in group.loras if each])
    lora_a = lora_a.to(dtype).unflatten(0, (len(groups), -1))

    blocks, rank_before = [], 0
    for member, (size, first) in enumerate(zip(groups[0].sizes, groups[0].loras, strict=True)):
        if first is None:
            blocks.append(lora_a.new_zeros(len(groups), size, lora_a.shape[1]))
            continue
        block = torch.stack([each.lora_b for group in groups if (each := group.loras[member])]) * first.scaling
        rank_after = lora_a.shape[1] - rank_before - len(first.lora_a)
        blocks.append(block.to(dtype))
        if rank_before or rank_after:
            blocks[-1] = nn.functional.pad(blocks[-1], (rank_before, rank_after))
        rank_before += len(first.lora_a)
    return lora_a, torch.cat(blocks, 1) if len(blocks) > 1 else blocks[0]


def _is_plain(module: Any) -> bool:
    """A frozen matrix without a bias, with at most one ordinary LoRA adapter."""
    base = base_linear(module)
    if not isinstance(base, nn.Linear) or base.bias is not None or base.weight.requires_grad:
        return False
    if not (base.weight.is_floating_point() or is_quantized(base.weight)):
        return False
    if base is module:
        return True
    if not isinstance(module, lora.LoraLayer) or module.merged or len(module.active_adapters) != 1:
        return False
    (name,) = module.active_adapters
    return name in module.lora_A and name not in module.lora_variant and module.lora_B[name].bias is None


def _active_lora(module: Any) -> _Lora | None:
    if not isinstance(module, lora.LoraLayer) or module.disable_adapters:
        return None
    (name,) = module.active_adapters
    return _Lora(
        module.lora_A[name].weight, module.lora_B[name].weight, module.scaling[name], module.lora_dropout[name]
    )
