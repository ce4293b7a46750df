"""Export a model for a server: merged weights, GGUF, or GGUF with a Modelfile."""

__lazy_modules__ = ["gemma4_ft.export.merge", "gemma4_ft.model.loading"]

import json
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.export import commands
from gemma4_ft.export.card import model_card
from gemma4_ft.export.llama_cpp import TYPES, LlamaCpp, drop_added_bos
from gemma4_ft.export.merge import merge_weights
from gemma4_ft.files import atomic, digest_of_file, named, read_json
from gemma4_ft.model.loading import load_config
from gemma4_ft.model.served import Served, open_model
from gemma4_ft.recipe.run import Run

KINDS = ("merged", "gguf", "ollama")
_MARKER = ".gemma4-ft-export"
_COPIED = ("config.json", "*_config.json", "tokenizer.*", "special_tokens_map.json", "added_tokens.json", "LICENSE*")
# Up to 0.2.0 the marker was empty. An edit could not be told, so the card and the Modelfile are not listed, and stay.
_FIRST_RELEASES_FILES = (
    _MARKER,
    *("model.safetensors", "model.safetensors.index.json", "model-[0-9]*-of-[0-9]*.safetensors"),
    *("config.json", "generation_config.json", "processor_config.json", "tokenizer_config.json", "tokenizer.json"),
    *(commands.MODEL_FILE, commands.PROJECTOR_FILE, commands.TEMPLATE_FILE),
)
_LARGEST_HASHED = 1 << 26
_NOTABLE_ROUNDING = 0.25


@dataclass(frozen=True)
class Export:
    """`command` serves it from its folder. `rounding` is the merge's rounding error, as a share of the update."""

    folder: Path
    command: str
    tensors: int
    rounding: float
    warnings: list[str]


def export_run(
    run: Served | Run | str | Path,
    output: str | Path,
    to: str = "merged",
    *,
    gguf_type: str | None = None,
    model: str | Path | None = None,
    thinking: bool | None = None,
    overwrite: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> Export:
    """Write the folder `output`, whole or not at all. Its name, in lower case, is the served model's name."""
    output, served = Path(output), open_model(run, model, thinking)
    if to not in KINDS:
        raise UsageError(f"There is no export kind {to!r}. {nearest(to, KINDS)}")
    if gguf_type and to == "merged":
        raise UsageError("--type is for GGUF; merged weights keep the base's dtypes. Add --to gguf, or leave it out.")
    if (gguf_type := (gguf_type or "bf16").lower()) not in TYPES:
        raise UsageError(f"There is no GGUF type {gguf_type!r}. {nearest(gguf_type, TYPES)}")
    llama = None if to == "merged" else LlamaCpp.find(gguf_type)
    _check_output(output, served, overwrite)
    served.check_weights()
    name = "-".join(re.findall("[a-z0-9]+", output.resolve().name.lower())) or "tuned"
    template, projector = served.template(), bool(served.checkpoint.config.get("vision_config"))

    with atomic(output, _written_by_us(output)) as folder, TemporaryDirectory(dir=folder.parent) as scratch:
        folder.mkdir()
        weights = Path(scratch) if llama else folder
        progress("Merging the adapter")
        merged = merge_weights(served.checkpoint, served.adapter, weights)
        for pattern in _COPIED:
            for file in served.checkpoint.folder.glob(pattern):
                shutil.copyfile(file, weights / file.name)
        for place in {weights, folder}:
            (place / commands.TEMPLATE_FILE).write_text(template, "utf-8")
        if llama:
            _prepare_for_converter(weights, served)
            progress(f"Writing {commands.MODEL_FILE}")
            llama.write_model(weights, folder / commands.MODEL_FILE, gguf_type, name)
            if projector:
                progress(f"Writing {commands.PROJECTOR_FILE}")
                llama.write_projector(weights, folder / commands.PROJECTOR_FILE, gguf_type, name)
        if to == "ollama":
            drop_added_bos(folder / commands.MODEL_FILE)
            (folder / "Modelfile").write_text(commands.modelfile(served), "utf-8")
        card = model_card(served, to, name, projector, merged=merged, gguf_type=gguf_type)
        (folder / "README.md").write_text(card, "utf-8")
        written = {file.name: _state(file) for file in folder.iterdir()}
        (folder / _MARKER).write_text(json.dumps({"format_version": 1, "files": written}, indent=2), "utf-8")
    command = {
        "merged": commands.vllm_command(served, name),
        "gguf": commands.llama_command(served, name, projector),
        "ollama": f"ollama create {name} --file Modelfile",
    }[to]
    return Export(output, command, *merged, list(_warnings(served, to, merged.rounding)))


def _check_output(output: Path, served: Served, overwrite: bool) -> None:
    """Refuse to replace anything by accident, and anything but an export on purpose."""
    if not output.exists() or (output.is_dir() and not any(output.iterdir())):
        return
    if not (output / _MARKER).exists():
        raise UsageError(f"{output} exists and is not an export. Choose a new or empty folder.")
    inputs = filter(None, [served.checkpoint.folder, served.adapter])
    if any(path.resolve().is_relative_to(output.resolve()) for path in inputs):
        raise UsageError(f"{output} holds the run or its base model. Choose another output.")
    if not overwrite:
        raise UsageError(f"{output} already exists. Pass --overwrite to replace it, or choose another output.")


def _written_by_us(output: Path) -> Callable[[Path], bool]:
    """Tells the files of an earlier export that are as it left them. Others stay, renamed if their name is needed."""
    marker = output / _MARKER
    if not marker.exists() or not marker.stat().st_size:
        return named(*_FIRST_RELEASES_FILES)
    written = read_json(marker, "Choose another output.")["files"]
    return lambda path: path.name == _MARKER or (path.is_file() and written.get(path.name) == _state(path))


def _state(file: Path) -> int | str:
    """Weights are too large to read again, and nobody edits them."""
    size = file.stat().st_size
    return size if size > _LARGEST_HASHED else digest_of_file(file)


def _prepare_for_converter(folder: Path, served: Served) -> None:
    """The converter does not know transformers' defaults, and prefers a template in the tokenizer's settings."""
    config, full = served.checkpoint.config, load_config(served.checkpoint).text_config
    defaults = {"rope_parameters": full.rope_parameters, "rms_norm_eps": full.rms_norm_eps}
    (folder / "config.json").write_text(json.dumps(config | {"text_config": defaults | config["text_config"]}), "utf-8")
    if (path := folder / "tokenizer_config.json").exists():
        settings = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")}
        settings |= json.loads(path.read_bytes())
        settings.pop("chat_template", None)
        path.write_text(json.dumps(settings), "utf-8")


def _warnings(served: Served, kind: str, rounding: float) -> Iterator[str]:
    yield from commands.client_duties(served)
    if kind == "ollama":
        yield from commands.ollama_differences(served)
    if kind == "merged" and (obstacle := commands.adapter_obstacle(served)):
        yield f"Serve these merged weights and not the adapter alone: {obstacle}."
    if served.quantize:
        yield (
            "The adapter was trained beside 4-bit weights and is merged into the original ones."
            " `gemma4-ft eval` with and without --no-quantize shows the difference."
        )
    if rounding > _NOTABLE_ROUNDING:
        yield "Rounding has changed much of the update. Check the export with `gemma4-ft eval --server`."
