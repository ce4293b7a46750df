"""The one loop over the decoder's layers. Training gives it a piece of a prefix tree, and generation a KV cache.

It reads the weights of an unmodified transformers model, which stays an ordinary one throughout.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from gemma4_ft.engine import layer as halves
from gemma4_ft.engine.compiling import call_compiled, call_eager
from gemma4_ft.engine.dropout import keyed_dropout
from gemma4_ft.engine.projections import Adapter, AdapterJoiner, Group
from gemma4_ft.engine.swaps import call_as_forward
from gemma4_ft.model.experts import experts_forward
from gemma4_ft.model.structure import base_model, first_shared_layer, projection_groups, window_of

type Adapters = dict[Group, Adapter]


class Attention(Protocol):
    """Where keys and values live, and which of them a query sees."""

    def extend(self, layer: "Layer", key: Tensor, value: Tensor) -> Any:
        """Take a layer's new keys and values, [tokens, heads, size], and give all those at hand."""

    def attend(self, layer: "Layer", query: Tensor, keys_and_values: Any) -> Tensor:
        """[tokens, heads, size] to [tokens, heads * size]."""


class Tokens(NamedTuple):
    """What the layers need of each token, besides its hidden state."""

    rotations: dict[str, tuple[Tensor, Tensor]]
    """For each layer type, the cosine and sine as [tokens, head size]."""
    per_layer: Tensor | None  # [tokens, layers, size]
    dropout_keys: Tensor | None

    def select(self, rows: Tensor) -> "Tokens":
        return tree_map_only(Tensor, lambda tensor: tensor.index_select(0, rows), self)


class Layer:
    """One decoder layer of the model, and the way from its modules to the functions of `layer.py`."""

    def __init__(self, module: Any, index: int, config: Any, compile: bool, triton_experts: bool) -> None:
        self.module, self.index, self.kind = module, index, config.layer_types[index]
        self.window = window_of(config, self.kind)
        self.shares_kv = index >= first_shared_layer(config)
        self.groups = {name: Group(members, f"{index}.{name}") for name, members in projection_groups(module).items()}
        self._constants = config.rms_norm_eps, getattr(config, "top_k_experts", None) or 0
        self._call = call_compiled if compile and all(group.plain for group in self.groups.values()) else call_eager
        self._experts, self._triton_experts = getattr(module, "experts", None), triton_experts
        self._sharded = isinstance(module, FSDPModule)
        self._tensors = self._small_tensors()

    def __call__(self, *arguments: Any) -> tuple[Tensor, Any]:
        """As `_forward`. Of its arguments FSDP sees only the last, the hidden states."""
        if self._sharded:
            return call_as_forward(self.module, partial(self._forward, *arguments[:-1]), arguments[-1])
        return self._forward(*arguments)

    def _forward(
        self,
        tokens: Tokens,
        per_layer_input: Tensor | None,
        adapters: Adapters,
        attention: Attention,
        keys_and_values: Any,
        hidden: Tensor,
    ) -> tuple[Tensor, Any]:
        """`keys_and_values` are those of an earlier layer, if this one shares them. It gives those that it used."""
        call, keys = self._call, tokens.dropout_keys
        weights = self._weights(adapters, dropout=keys is not None)
        query, *own = call(halves.before_attention, (hidden,), *tokens.rotations[self.kind], keys, weights)
        if own:
            keys_and_values = attention.extend(self, *own)
        attended = attention.attend(self, query, keys_and_values)
        if self._experts is None:
            return call(halves.after_attention, (hidden, attended), per_layer_input, keys, weights), keys_and_values

        hidden, dense, routed, chosen, shares = call(halves.before_experts, (hidden, attended), keys, weights)
        sparse = experts_forward(self._experts, routed, chosen, shares, self._triton_experts)
        return call(halves.after_experts, (hidden, dense, sparse), per_layer_input, keys, weights), keys_and_values

    def _weights(self, adapters: Adapters, dropout: bool) -> halves.Weights:
        tensors = self._small_tensors() if self._sharded else self._tensors
        projections = {
            name: group.projection(adapters.get(group), dropout, self._sharded) for name, group in self.groups.items()
        }
        return halves.Weights(tensors, projections, *self._constants)  # type: ignore[arg-type]

    def _small_tensors(self) -> dict[str, Tensor]:
        """The scales of the norms and of the router, by the name of their module."""
        vectors = {name: weight for name, weight in self.module.named_parameters() if weight.ndim == 1}
        tensors = {name.removesuffix(".weight"): weight for name, weight in vectors.items()}
        return tensors | {"layer_scalar": self.module.layer_scalar}


class Decoder:
    """Make a new one when modules are replaced, or adapters are switched on or off."""

    def __init__(self, model: nn.Module, compile: bool = False, triton_experts: bool = False) -> None:
        self.module = base_model(model).model.language_model
        config = self.module.config
        self.dtype: torch.dtype = self.module.embed_tokens.weight.dtype
        self.layers = [Layer(layer, n, config, compile, triton_experts) for n, layer in enumerate(self.module.layers)]
        self.shared_from = first_shared_layer(config)
        self._table = getattr(self.module, "embed_tokens_per_layer", None)
        self._joiner = AdapterJoiner([group for layer in self.layers for group in layer.groups.values()])

    def adapters(self) -> Adapters:
        """The adapters as they are now, joined for the layers."""
        return self._joiner(self.dtype)

    def per_layer_rows(self, ids: Tensor) -> Tensor | None:
        """Look host `ids` up in the per-layer embeddings, on the host."""
        return None if self._table is None else self._table.weight.data[ids]

    def tokens(
        self, embeddings: Tensor, positions: Tensor, per_layer_rows: Tensor | None, dropout_keys: Tensor | None = None
    ) -> Tokens:
        rotations = {}
        for kind in dict.fromkeys(layer.kind for layer in self.layers):
            cos, sin = (part[0] for part in self.module.rotary_emb(embeddings, positions[None], kind))
            sin[:, : sin.shape[1] // 2].neg_()
            rotations[kind] = cos, sin
        if self._table is None or per_layer_rows is None:
            return Tokens(rotations, None, dropout_keys)
        looked_up = per_layer_rows.to(self.dtype) * self._table.embed_scale.to(self.dtype)
        with keyed_dropout(self.module.per_layer_model_projection, "per_layer", dropout_keys):
            per_layer = self.module.project_per_layer_inputs(embeddings, looked_up.unflatten(1, (len(self.layers), -1)))
        return Tokens(rotations, per_layer, dropout_keys)

    def __call__(
        self,
        hidden: Tensor,
        tokens: Tokens,
        adapters: Adapters,
        attention: Attention,
        wanted: Tensor | None,
        recomputed: int = 0,
    ) -> Tensor | None:
        """The final hidden states of the `wanted` rows. With None, only the keys and values are made.

        The last `recomputed` layers keep only their input for the backward pass.
        """
        first_recomputed = len(self.layers) - recomputed if torch.is_grad_enabled() else len(self.layers)
        latest: dict[str, Any] = {}  # the keys and values of each layer type

        def run(layers: Sequence[Layer], hidden: Tensor, tokens: Tokens) -> Tensor:
            per_layer = [None] * len(self.layers) if tokens.per_layer is None else tokens.per_layer.unbind(1)
            for layer in layers:
                shared = latest[layer.kind] if layer.shares_kv else None
                forward = partial(layer, tokens, per_layer[layer.index], adapters, attention, shared)
                if layer.index >= first_recomputed:
                    # Reentrant checkpointing would cut the gradient of shared keys and values.
                    forward = partial(checkpoint, forward, use_reentrant=False, preserve_rng_state=False)
                hidden, latest[layer.kind] = forward(hidden)
            return hidden

        hidden = run(self.layers[: self.shared_from], hidden, tokens)
        if wanted is None:
            return None
        # The other layers make no keys or values, so a row that nobody wants has no effect there.
        hidden = hidden.index_select(0, wanted)
        if late := self.layers[self.shared_from :]:
            hidden = run(late, hidden, tokens.select(wanted))
        return self.module.norm(hidden)
