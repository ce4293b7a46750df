"""Recipes: YAML files that say what to train, checked before any work starts."""

import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from glob import glob
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.files import bundled
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.read import ReadOptions
from gemma4_ft.train.memory_options import MemoryOptions


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True)


class DataSource(_Section):
    path: str
    """A file, folder, glob, Hub dataset, or converted data."""
    weight: float = Field(1.0, gt=0, allow_inf_nan=False)
    """How often each of its conversations is seen in an epoch."""
    format: dict[str, Any] = {}
    """Format options that differ from the recipe's."""
    where: list[str] = []
    """Conditions that a row must meet, such as reward>=1."""
    map: dict[str, str] = {}
    """The column that holds each part of a conversation."""

    @field_validator("where", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _one_condition(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


_WrittenData = str | DataSource | list[str | DataSource] | float | None


class Lora(_Section):
    """Other keys are fields of peft.LoraConfig."""

    model_config = ConfigDict(extra="allow")
    r: int = Field(default=16, gt=0)
    alpha: float = Field(default=32, gt=0)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    experts: bool = False
    """Adapt the experts of 26B-A4B too."""
    towers: list[Literal["image", "audio"]] = []
    """Adapt these towers too. Otherwise they are frozen."""
    start_from: str | None = None
    """A run or adapter folder to go on from. Its shape replaces the other lora keys."""

    @field_validator("towers", mode="before")
    @classmethod
    def _one_tower(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Recipe(_Section):
    extends: str | list[str] | None = Field(None, exclude=True)
    """Presets or recipes to build on: bundled names or files."""
    model: str
    """A Hub name, a checkpoint folder, or tiny."""
    data: Annotated[list[DataSource], Field(min_length=1)]
    eval_data: Annotated[float, Field(gt=0, lt=1)] | Annotated[list[DataSource], Field(min_length=1)] | None = 0.05
    """Data to report the held-out loss on, a share to split off, or null."""
    eval_group: str | None = None
    """A column whose rows stay on one side of the split."""
    media_root: str | None = None
    """A folder that image and audio paths may lead into, besides that of their data file."""
    fetch_media: bool = False
    """Download the images and audio that the data gives as URLs."""
    output: str
    batch_size: int = Field(default=16, gt=0)
    """Conversations in an optimizer step, over all processes."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    quantize: Literal["4bit"] | None = None
    parallel: Literal["ddp", "fsdp2"] = "ddp"
    """With several processes: a copy of the weights on each, or a share."""
    compile: bool | None = None
    """Fuse kernels with torch.compile. By default, for every published size."""
    skip_invalid: bool = False
    """Train on the good records though others have errors."""
    show_sample: bool = False
    """Afterwards, let the tuned model answer a held-out request."""
    lora: Lora = Lora()
    format: FormatOptions = FormatOptions()
    memory: MemoryOptions = MemoryOptions()
    trainer: dict[str, Any] = {}
    """Fields of trl.SFTConfig."""

    @field_validator("data", "eval_data", mode="before", json_schema_input_type=_WrittenData)
    @classmethod
    def _paths_as_sources(cls, value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        parts = value if isinstance(value, list) else [value]
        return [{"path": str(part)} if isinstance(part, str | Path) else part for part in parts]

    @property
    def sources(self) -> list[DataSource]:
        return self.data + (self.eval_data if isinstance(self.eval_data, list) else [])

    def options_of(self, source: DataSource) -> FormatOptions:
        return FormatOptions(**vars(self.format) | source.format)

    def reading_of(self, source: DataSource) -> ReadOptions:
        return ReadOptions(tuple(source.where), source.map, self.media_root, self.fetch_media)

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `2e-4` is a number, and `on` and `off` are words."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":bool", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("(?i:true|false)$"), list("tTfF"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def recipe_schema() -> dict[str, Any]:
    """JSON Schema for editors. No key is required, since a preset or the command line may give it."""
    return {key: value for key, value in Recipe.model_json_schema().items() if key != "required"}


def bundled_names(folder: str = "recipes") -> list[str]:
    return sorted(path.stem for path in bundled(folder).glob("*.yaml"))


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a file or a bundled recipe or preset. An override is `key=value` or `section.key=value`."""
    settings = _read(_find(str(name), Path()), ())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UsageError(f"{override!r} is not an override. Write key=value, such as trainer.max_steps=10.")
        literal = key in ("format.system", "model", "output")
        value: Any = text if literal and text != "null" else _parse(text, override)
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = _merge(settings, value)
    return make_recipe(settings)


def make_recipe(settings: dict[str, Any]) -> Recipe:
    _check_keys(settings, Recipe, "")
    try:
        recipe = Recipe.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(str(part) for part in fault["loc"] if re.fullmatch(r"\w+", str(part)) and part != "str")
        if fault["type"] == "missing":
            raise UsageError(f"The recipe needs the key {key}. Add it, or pass {key}=VALUE.") from error
        raise UsageError(f"The recipe key {key} cannot be {fault['input']!r}. {fault['msg']}.") from error
    for source in recipe.sources:
        recipe.options_of(source)
    if recipe.quantize and recipe.parallel == "fsdp2":
        raise UsageError("4-bit weights are not sharded. Set parallel=ddp, or quantize=null.")
    return recipe


def _check_keys(settings: Any, section: Any, prefix: str) -> None:
    sections = {"data": DataSource, "eval_data": DataSource, "format": FormatOptions, "memory": MemoryOptions}
    known = [field.name for field in fields(section)] if is_dataclass(section) else list(section.model_fields)
    for part in settings if isinstance(settings, list) else [settings]:
        for key, value in part.items() if isinstance(part, dict) else ():
            if key not in known:
                raise UsageError(f"The recipe key {prefix}{key} is unknown. {nearest(str(key), known)}")
            if key in sections:
                _check_keys(value, sections[key], f"{prefix}{key}.")


def _find(name: str, beside: Path) -> Path:
    for path in (beside / name, bundled("recipes") / f"{name}.yaml", bundled("configs") / f"{name}.yaml"):
        if path.is_file():
            return path
    hint = nearest(name, bundled_names() + bundled_names("configs"))
    raise UsageError(f"{name} is neither a file nor a bundled recipe. {hint}")


def _read(path: Path, parents: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in parents:
        raise UsageError(f"{path} extends itself. Remove one `extends`.")
    settings = _parse(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise UsageError(f"{path} is not a recipe. It needs keys such as model, data and output.")
    _locate_inputs(settings, path.parent)
    bases = settings.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        merged = _merge(merged, _read(_find(str(base), path.parent), (*parents, path.resolve())))
    return _merge(merged, settings)


def _locate_inputs(settings: dict[str, Any], folder: Path) -> None:
    """A relative input path means the file beside the recipe if there is one, and else the working folder's."""

    def located(value: Any) -> Any:
        if isinstance(value, list):
            return [located(part) for part in value]
        if isinstance(value, dict):
            inputs = ("data", "eval_data", "path", "format", "tools", "media_root")
            return {key: located(part) if key in inputs else part for key, part in value.items()}
        if isinstance(value, str) and value and ((folder / value).exists() or glob(value, root_dir=folder)):  # noqa: PTH207
            return str(folder / value)
        return value

    settings.update(located(settings))


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark and isinstance(text, bytes) else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise UsageError(f"{where}{line} is not valid YAML: {problem}. Check its quotes and indentation.") from error


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged
