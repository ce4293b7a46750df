"""Which base weights an adapter belongs to. On any others it gives wrong results without an error.

A fingerprint has one hash for each kind of tensor, such as `self_attn.q_proj`, over a few rows of that tensor in every
layer, rounded to bf16. So it is quick to take, and the same whatever precision the model was loaded in. A kind that is
quantised is left out, and two fingerprints are compared on the kinds that both have: the norms and embeddings let a
4-bit checkpoint match its full weights, and the matrices tell a merged model from its base.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.files import read_json
from gemma4_ft.model.loading import weights_folder
from gemma4_ft.model.structure import base_model

BASE_FILE = "base_model.json"
"""In the folder of an adapter."""

_ROWS = 4
_DECODER = re.compile(
    r"model\.language_model\.(?:layers\.(?P<layer>\d+)\.(?P<part>.+?)|(?P<outer>embed_tokens|norm))(?:\.weight)?"
)
_TOWER = re.compile(r"model\.(?P<tower>\w*(?:vision|audio)\w*)\..*\.weight")
_FLOATS = ("BF16", "F16", "F32")


class Base(NamedTuple):
    """`revision` is the Hub's commit, if the model came from there."""

    revision: str | None
    fingerprint: dict[str, str]

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "Base":
        with ExitStack() as stack:
            tensors = _stored_tensors(checkpoint, stack)
            return cls(checkpoint.revision, _fingerprint(tensors, checkpoint.config["text_config"]))

    @classmethod
    def of_model(cls, model: Any) -> "Base":
        """Of a script's model, which may differ from its files. Towers have other names in memory, and are left out."""
        base = base_model(model)
        tensors = [
            (name.replace(".base_layer", ""), weight if _is_plain(weight) else None, weight.shape)
            for name, weight in base.named_parameters()
            if "lora_" not in name and not _TOWER.fullmatch(name)
        ]
        return cls(getattr(base.config, "_commit_hash", None), _fingerprint(tensors, base.config.text_config.to_dict()))

    @classmethod
    def of_adapter(cls, folder: Path) -> "Base | None":
        """None for an adapter that does not say."""
        if not (folder / BASE_FILE).is_file():
            return None
        stored = read_json(folder / BASE_FILE, "Copy the adapter again.")
        return cls(stored["revision"], stored["fingerprint"])

    def save(self, adapter: Path) -> None:
        (adapter / BASE_FILE).write_text(json.dumps({"format_version": 1, **self._asdict()}, indent=2) + "\n", "utf-8")

    def require(self, found: "Base", name: str, trained: Path) -> None:
        """Raise unless the model `name` has these weights, on which the run or adapter `trained` was trained."""
        differing = [kind for kind, digest in self.fingerprint.items() if found.fingerprint.get(kind, digest) != digest]
        if differing:
            revision = f" (revision {self.revision})" if self.revision else ""
            raise Gemma4Error(
                f"{name} has other weights than the base model that {trained} was trained on{revision}: they differ in"
                f" {differing[0]}. Name that base model, not another or a merged one."
            )


_Named = tuple[str, Any, Any]  # name, something to slice (None if it is quantised), shape


def _fingerprint(tensors: Iterable[_Named], text_config: dict[str, Any]) -> dict[str, str]:
    # The last layers of E2B and E4B borrow keys and values. Their own projections may be stored, but are not loaded.
    own_keys = text_config["num_hidden_layers"] - (text_config.get("num_kv_shared_layers") or 0)
    digests: dict[str, Any] = {}
    quantised = set()
    for name, tensor, shape in sorted(tensors, key=lambda each: each[0]):
        if match := _DECODER.fullmatch(name):
            kind = match["part"] or match["outer"]
            if kind.startswith(("self_attn.k_", "self_attn.v_")) and int(match["layer"]) >= own_keys:
                continue
        elif match := _TOWER.fullmatch(name):
            kind = match["tower"]
        else:
            continue
        if tensor is None:
            quantised.add(kind)
        elif shape:
            digest = digests.setdefault(kind, xxhash.xxh3_64())
            for row in _sample(tensor, shape):
                digest.update(row.detach().to("cpu", torch.bfloat16).view(torch.int16).numpy().tobytes())
    return {kind: digest.hexdigest() for kind, digest in digests.items() if kind not in quantised}


def _sample(tensor: Any, shape: Any) -> Iterator[Tensor]:
    """All of a vector, and evenly spaced rows of a matrix. A merged adapter changes every row."""
    if len(shape) == 1:
        yield tensor[:]
        return
    for number in range(_ROWS):
        yield tensor[tuple(size * number // _ROWS for size in shape[:-1])]


def _is_plain(weight: Tensor) -> bool:
    """Not quantised, sharded or absent."""
    return type(weight) in (nn.Parameter, Tensor) and weight.dtype.itemsize > 1 and not weight.is_meta


def _stored_tensors(checkpoint: Checkpoint, stack: ExitStack) -> Iterator[_Named]:
    folder = weights_folder(checkpoint)
    files = sorted(folder.glob("model*.safetensors"))
    if (index := folder / "model.safetensors.index.json").is_file():
        listed = set(read_json(index, "Download it again.")["weight_map"].values())
        files = [folder / name for name in sorted(listed) if (folder / name).is_file()]
    elif (single := folder / "model.safetensors").is_file():
        files = [single]
    for path in files:
        try:
            file = stack.enter_context(safe_open(path, "pt"))
        except SafetensorError as error:
            raise Gemma4Error(f"The weights in {path} are damaged ({error}). Download them again.") from error
        for name in file.keys():  # noqa: SIM118 (it is no dict)
            stored = file.get_slice(name)
            yield name, stored if stored.get_dtype() in _FLOATS else None, stored.get_shape()
