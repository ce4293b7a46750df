"""Merge an adapter by patching a copy of the base's weight files.

Whatever the adapter does not touch keeps its bytes, tensors that transformers never loads included. One expert, or one
block of rows, is in memory at a time.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.media import TOWERS
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.adapters import ADAPTER_FILE, add_saved_adapters, saved_config
from gemma4_ft.model.loading import empty_model, load_config, weights_folder

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_BLOCK = 1 << 22  # values


class Merged(NamedTuple):
    """`rounding` is the error of storing the result in the base's dtypes, relative to the size of the update."""

    tensors: int
    rounding: float


@dataclass(frozen=True)
class _Update:
    """What PEFT makes of one adapted weight. `prefix` starts the names of its tensors in the adapter's file."""

    prefix: str
    shape: tuple[int, ...]
    rank: int
    scale: float
    dora: bool

    @property
    def tensors(self) -> dict[str, tuple[int, ...]]:
        *experts, rows, columns = self.shape
        width = self.rank * (experts[0] if experts else 1)
        shapes: dict[str, tuple[int, ...]] = {"lora_A.weight": (width, columns), "lora_B.weight": (rows, width)}
        shapes |= {"lora_magnitude_vector": (rows,)} if self.dora else {}
        return {f"{self.prefix}.{name}": shape for name, shape in shapes.items()}

    def blocks(self, adapter: Any) -> Iterator[tuple[Tensor, Tensor | None]]:
        """In the order of the file: what to add to some rows, and the lengths that DoRA gives them."""
        down, up, *magnitude = (adapter.get_tensor(name).float() for name in self.tensors)
        if len(self.shape) == 3:
            down, up = down.unflatten(0, (self.shape[0], -1)), up.unflatten(1, (-1, self.shape[0]))
            for expert in range(self.shape[0]):
                yield self.scale * up[:, :, expert] @ down[expert], None
            return
        size = max(_BLOCK // self.shape[1], 1)
        for start in range(0, len(up), size):
            rows = slice(start, start + size)
            yield self.scale * up[rows] @ down, magnitude[0][rows] if magnitude else None


def merge_weights(checkpoint: Checkpoint, adapter_folder: Path | None, target: Path) -> Merged:
    """Write the merged weight files into the folder `target`. Every check comes before the first byte."""
    files = _weight_files(checkpoint)
    if adapter_folder is None:
        for file in files:
            shutil.copyfile(file, target / file.name)
        merged = Merged(0, 0.0)
    else:
        merged = _merge(checkpoint, adapter_folder, files, target)
    if (index := files[0].with_name(_INDEX)).exists():
        shutil.copyfile(index, target / _INDEX)
    return merged


def _merge(checkpoint: Checkpoint, adapter_folder: Path, files: list[Path], target: Path) -> Merged:
    updates = _updates(checkpoint, adapter_folder)
    headers = {file: _header(file) for file in files}
    stored = {name: entry for header, _ in headers.values() for name, entry in header.items()}
    for name, update in updates.items():
        if name not in stored or tuple(stored[name]["shape"]) != update.shape:
            raise Gemma4Error(f"{checkpoint.name} has no {name} of shape {update.shape}. Check the base model.")
        if stored[name]["dtype"] not in _DTYPES:
            raise Gemma4Error(f"{checkpoint.name} stores {name} as {stored[name]['dtype']}. Name a 16-bit base model.")
    wanted = {item for update in updates.values() for item in update.tensors.items()}
    found = {(name, tuple(entry["shape"])) for name, entry in _header(adapter_folder / ADAPTER_FILE)[0].items()}
    if wrong := sorted(wanted ^ found):
        raise Gemma4Error(
            f"The adapter in {adapter_folder} does not fit {checkpoint.name}, at {wrong[0][0]}. Check the base model."
        )

    sums = torch.zeros(2, dtype=torch.float64)
    with safe_open(adapter_folder / ADAPTER_FILE, "pt") as adapter:
        for file, (header, start) in headers.items():
            with shutil.copyfile(file, target / file.name).open("r+b") as copy:
                for name in filter(updates.__contains__, header):
                    copy.seek(start + header[name]["data_offsets"][0])
                    for block in updates[name].blocks(adapter):
                        sums += _patch(copy, _DTYPES[header[name]["dtype"]], *block)
    if not sums.isfinite().all():
        raise Gemma4Error(f"The adapter in {adapter_folder} gives weights that are not finite. Train it again.")
    error, change = sums.sqrt().tolist()
    return Merged(len(updates), error / change if change else 0.0)


def _patch(file: IO[bytes], dtype: torch.dtype, delta: Tensor, magnitude: Tensor | None) -> Tensor:
    """Update the rows at the file's position. Gives the squared sizes of the rounding error and of the change."""
    start = file.tell()
    raw = bytearray(file.read(delta.numel() * dtype.itemsize))
    rows = torch.frombuffer(raw, dtype=dtype).view(delta.shape)
    exact = delta.add_(rows)
    if magnitude is not None:
        exact *= (magnitude / exact.norm(dim=1))[:, None]
    change = (exact - rows).norm()
    rows.copy_(exact)
    file.seek(start)
    file.write(raw)
    return torch.stack([exact.sub_(rows).norm(), change]).square()


def _updates(checkpoint: Checkpoint, folder: Path) -> dict[str, _Update]:
    """By the base's tensor names. Targets, ranks and scales are PEFT's own reading of the adapter's configuration."""
    config, model = saved_config(folder), empty_model(load_config(checkpoint, frozenset(TOWERS)), torch.float32)
    with torch.device("meta"):
        add_saved_adapters(model, folder)
    updates = {}
    for path, module in model.named_modules():
        if not isinstance(module, LoraLayer):
            continue
        owner, dora = module.get_base_layer(), bool(module.use_dora.get("default"))
        stacked = isinstance(module, ParamWrapper)
        if not (stacked or isinstance(owner, nn.Linear)) or config.lora_bias or (module.lora_variant and not dora):
            raise Gemma4Error(
                f"The adapter of {path} is neither plain LoRA nor DoRA of a weight matrix, so it cannot be merged."
                " Load it with PEFT instead."
            )
        parameter = module.parameter_name if stacked else "weight"
        weight = getattr(owner, parameter)
        (name,) = revert_weight_conversion(model, {f"{path.replace('.base_layer', '')}.{parameter}": weight})
        rank, scale = module.r["default"], module.scaling["default"]
        updates[name] = _Update(f"base_model.model.{path}", tuple(weight.shape), rank, scale, dora)
    return updates


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    folder = weights_folder(checkpoint)
    names = [_SINGLE]
    if (folder / _INDEX).exists():
        names = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    for name in names:
        if not (folder / name).is_file():
            raise Gemma4Error(f"{checkpoint.name} has no {name}. Download the whole checkpoint.")
    return [folder / name for name in names]


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The entry of each tensor, and where their data starts. The library checks the file but tells no offsets."""
    try:
        with safe_open(path, "pt") as tensors, path.open("rb") as file:
            entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return {name: entries[name] for name in tensors.offset_keys()}, file.tell()
    except SafetensorError as error:
        raise Gemma4Error(f"{path} is damaged ({error}). Copy or download it again.") from error
