"""A recipe says what to train. It is checked before any work starts."""

import re
from dataclasses import fields, is_dataclass
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator

from gemma4_ft.conversation import MediaKind
from gemma4_ft.encode.keys import DEFAULT_SEED
from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.memory_options import MemoryOptions

_Path = Annotated[str, AfterValidator(expanduser)]


def _one_or_more(kind: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: [value] if isinstance(value, str) else value, kind | list[kind])


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, use_attribute_docstrings=True)


class DataSource(_Section):
    path: str
    """A file, folder, glob, Hub dataset, or converted data."""
    weight: float = Field(1.0, gt=0, allow_inf_nan=False)
    """How often each of its conversations is seen in an epoch."""
    format: dict[str, Any] = {}
    """Format options that differ from the recipe's."""
    where: Annotated[list[str], _one_or_more(str)] = []
    """Conditions that a row must meet, such as reward>=1."""
    map: dict[str, str] = {}
    """The column or template that gives each part of a conversation, and names for roles."""
    ignore: Annotated[list[str], _one_or_more(str)] = []
    """Keys that are not part of the conversation."""


_WrittenData = str | DataSource | list[str | DataSource] | float | None


class Lora(_Section):
    """Other keys are fields of peft.LoraConfig."""

    model_config = ConfigDict(extra="allow")
    r: int = Field(default=16, gt=0)
    alpha: float = Field(default=32, gt=0)
    dropout: float = Field(default=0.0, ge=0, lt=1)
    experts: bool = False
    """Adapt the experts of 26B-A4B too."""
    towers: Annotated[list[MediaKind], _one_or_more(MediaKind)] = []
    """Adapt these towers too. Otherwise they are frozen."""
    start_from: _Path | None = None
    """A run or adapter folder to go on from. Its shape replaces the other lora keys."""


class Recipe(_Section):
    extends: str | list[str] | None = Field(None, exclude=True)
    """Presets or recipes to build on: bundled names or files."""
    model: _Path
    """A Hub name, a checkpoint folder, or tiny."""
    data: Annotated[list[DataSource], Field(min_length=1)]
    eval_data: Annotated[float, Field(gt=0, lt=1)] | Annotated[list[DataSource], Field(min_length=1)] | None = 0.05
    """Data to report the held-out loss on, a share to split off, or null."""
    eval_group: str | None = None
    """A column whose rows stay on one side of the split."""
    media_root: _Path | None = None
    """A folder that image and audio paths may lead into, besides that of their data file."""
    fetch_media: bool = False
    """Download the images and audio that the data gives as URLs."""
    output: _Path
    batch_size: int = Field(default=16, gt=0)
    """Conversations in an optimizer step, over all processes."""
    device: Literal["auto", "cpu"] = "auto"
    """A published size trains on a CPU only with cpu."""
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

    @property
    def split_seed(self) -> int:
        seed = self.trainer.get("data_seed")
        return self.trainer.get("seed", DEFAULT_SEED) if seed is None else seed

    def options_of(self, source: DataSource) -> FormatOptions:
        return FormatOptions(**vars(self.format) | source.format)

    def reading_of(self, source: DataSource) -> ReadOptions:
        return ReadOptions(
            tuple(source.where), source.map, self.media_root, self.fetch_media, ignore=tuple(source.ignore)
        )

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def recipe_schema() -> dict[str, Any]:
    """JSON Schema for editors. No key is required, since a preset or the command line may give it."""
    schema = Recipe.model_json_schema()
    for section in (FormatOptions, MemoryOptions):
        schema["$defs"][section.__name__]["additionalProperties"] = False
    return {key: value for key, value in schema.items() if key != "required"}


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
