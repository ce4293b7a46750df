"""A run folder: what was trained, and whether a command may continue it."""

import json
import shutil
from dataclasses import dataclass, replace
from glob import glob
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from gemma4_ft.conversation import Json
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import atomic, free_name, named, read_json, write_text
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.checkpoints import STAGING, checkpoints_in, discard
from gemma4_ft.recipe.schema import DataSource, Recipe, make_recipe

FORMAT_VERSION = 2
"""Version 2 holds data out by its openings, counts the steps of a log once, and records what was trained on."""

_REPLACEMENT = "overwriting"
_RECORD, _RECIPE, _TRAINED = "run.json", "recipe.yaml", "trained-steps.npz"
_OUR_FILES = named(_RECORD, _RECIPE, _TRAINED, "metrics.jsonl", "report.html")
_OUR_ADAPTER_FILES = named("adapter_config.json", "adapter_model.safetensors", "base_model.json", "README.md")
_DATA = {"data": "the training data", "eval_data": "the held-out data"}
# These change how a run is computed or shown, not its result, so a run continues across a change to them.
_FREE = (
    "output",
    "memory.",
    "compile",
    "device",
    "parallel",
    "show_sample",
    "data",
    "eval_data",
    "media_root",
    "fetch_media",
    "format.tools",
    "trainer.push_to_hub",
    "trainer.hub_",
    "trainer.save_",
    "trainer.logging_",
    "trainer.report_to",
    "trainer.disable_tqdm",
)


@dataclass(frozen=True)
class TrainedSteps:
    """The sorted keys of the steps that a model was trained on. `by_tokens`: some are of `store.token_keys`."""

    keys: np.ndarray
    by_tokens: bool = False

    def has(self, keys: np.ndarray | list[int]) -> np.ndarray:
        wanted = np.asarray(keys, np.uint64)
        return self.keys.searchsorted(wanted, "right") > self.keys.searchsorted(wanted, "left")

    def joined(self, other: "TrainedSteps") -> "TrainedSteps":
        return TrainedSteps(np.union1d(self.keys, other.keys), self.by_tokens or other.by_tokens)


class Run:
    """`run.json` holds the recipe, the base model's and each source's fingerprint, and the held-out rows."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.adapter, self.metrics = self.folder / "adapter", self.folder / "metrics.jsonl"
        self._record = self.folder / _RECORD

    @classmethod
    def around(cls, path: str | Path) -> "Run | None":
        """The run that is this folder, or that holds it as its adapter or a checkpoint."""
        folders = Path(path), Path(path).resolve().parent
        return next((cls(folder) for folder in folders if (folder / _RECORD).is_file()), None)

    @property
    def finished(self) -> bool:
        return self.adapter.is_dir()

    @property
    def has_work(self) -> bool:
        return self._record.exists() and (self.finished or bool(self.checkpoints()))

    @property
    def trained_steps(self) -> TrainedSteps | None:
        """None if the run has not stored them."""
        try:
            with np.load(self.folder / _TRAINED) as stored:
                return TrainedSteps(stored["keys"], bool(stored["by_tokens"]))
        except (FileNotFoundError, BadZipFile, EOFError, ValueError):
            return None

    @property
    def record(self) -> dict[str, Json]:
        if not self._record.is_file():
            raise UsageError(f"{self.folder} is not a run. Name the output folder of `gemma4-ft train`.")
        record = read_json(self._record, "Copy the run again. Its adapter folder loads in PEFT without this file.")
        if record["format_version"] > FORMAT_VERSION:
            raise Gemma4Error(f"{self.folder} was written by a newer gemma4-ft. Upgrade to open it.")
        return record

    @property
    def recipe(self) -> Recipe:
        return make_recipe(self.record["recipe"])

    @property
    def formats(self) -> list[FormatOptions]:
        """The options with which each training source was really converted."""
        return [self.options_of(source) for source in self.record["data"]]

    def options_of(self, source: dict[str, Json]) -> FormatOptions:
        options = FormatOptions(**source["format"])
        return replace(options, tools=options.tools and self.locate(options.tools))

    def reading_of(self, source: DataSource) -> ReadOptions:
        recipe = self.recipe
        root = recipe.media_root and self.locate(recipe.media_root)
        recipe.media_root = root if root and Path(root).is_dir() else None
        return replace(recipe.reading_of(source), first_format=self.record["format_version"] == 1)

    def locate(self, name: str) -> str:
        """A relative path of the recipe that leads nowhere from here starts from where the run was trained."""
        folder = Path(self.record.get("working_folder", "."))
        if _leads_somewhere(name, folder) and not _leads_somewhere(name, Path()):
            return str(folder / name)
        return name

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return checkpoints_in(self.folder)

    def check_folder(self, start: Path | None) -> None:
        """A run never writes among other people's files, nor over the adapter that it starts from."""
        if start and start.resolve().is_relative_to(self.folder.resolve()):
            raise UsageError(
                f"lora.start_from lies in {self.folder}, which this run would replace. Set another output."
            )
        if self.folder.is_file() or (not self._record.exists() and any(self.folder.glob("[!.]*"))):
            raise UsageError(f"{self.folder} exists and is not a run. Set output to a new or empty folder.")

    def place_for(self, recipe: Recipe, facts: dict[str, Json], overwrite: bool) -> "Run":
        """Where this job trains. One that overwrites a run trains beside it, until `finish_overwriting`."""
        if not (overwrite and self.has_work):
            return self
        replacement = Run(self.folder / _REPLACEMENT)
        if not (self.finished or replacement.has_work or self._changes(recipe, facts)):
            return self  # the same command, after an interruption
        replacement.check_folder(None)
        if replacement.has_work and replacement._changes(recipe, facts):
            discard([replacement.folder], self.folder)
        return replacement

    def begin(self, recipe: Recipe, facts: dict[str, Json], trained: TrainedSteps | None = None) -> None:
        """Record a new run, or make sure that the one in the folder is the same job."""
        if self.has_work and (changes := self._changes(recipe, facts)):
            remedy = "Set another output, or pass --overwrite to replace that run."
            if self.record["format_version"] == 1 and set(changes) <= set(_DATA.values()):
                remedy += " If the data is unchanged, this release reads it otherwise: finish with gemma4-ft 0.2.0."
            raise Gemma4Error(f"{self.folder} holds a run that differs in {', '.join(changes)}. {remedy}")
        recipe = _without_secrets(recipe)
        record = (self.record if self.has_work else {}) | {"format_version": FORMAT_VERSION} | facts
        record |= {"recipe": recipe.model_dump(mode="json"), "working_folder": str(Path.cwd())}
        self._write(record)
        header = f"# gemma4-ft recipe, format {record['format_version']}"
        write_text(self.folder / _RECIPE, f"{header}\n{recipe.to_yaml()}")
        if trained:
            with atomic(self.folder / _TRAINED) as path, path.open("wb") as file:
                np.savez(file, keys=trained.keys, by_tokens=trained.by_tokens)

    def finish_overwriting(self) -> bool:
        """Put a finished replacement in this run's place. If that is cut short, the next call completes it."""
        new = Run(self.folder / _REPLACEMENT)
        if not new.finished:
            return False
        if self.finished:
            for path in self.adapter.iterdir():
                if not _OUR_ADAPTER_FILES(path):
                    path.rename(free_name(new.adapter / path.name))
            discard([self.adapter], self.folder)
        if new._record.exists():
            discard(self.checkpoints(), self.folder)
            new._record.replace(self._record)
        shutil.rmtree(new.folder / STAGING, ignore_errors=True)
        for path in set(new.folder.iterdir()) - {new.adapter}:
            target = self.folder / path.name
            path.replace(target if _OUR_FILES(target) else free_name(target))
        new.adapter.rename(self.adapter)  # last, since it makes the run a finished one
        new.folder.rmdir()
        return True

    def keep(self, optimizer_step: int) -> None:
        """Record that the adapter is that of an earlier checkpoint, the best one."""
        self._write(self.record | {"kept_step": optimizer_step})

    def held_out_losses(self) -> list[float]:
        """The first is from before training, and the last is that of the adapter."""
        kept = self.record.get("kept_step")
        entries = [entry for entry in self.history() if kept is None or entry["step"] <= kept]
        return [entry["eval_loss"] for entry in entries if "eval_loss" in entry]

    def history(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in self.metrics.read_text("utf-8").splitlines()]

    def _write(self, record: dict[str, Json]) -> None:
        write_text(self._record, json.dumps(record, ensure_ascii=False) + "\n")

    def _changes(self, recipe: Recipe, facts: dict[str, Json]) -> list[str]:
        before = _settings(self.recipe, self.record)
        after = _settings(recipe, {"format_version": FORMAT_VERSION} | facts)
        return [key for key in before | after if before.get(key) != after.get(key)]


def _settings(recipe: Recipe, facts: dict[str, Json]) -> dict[str, Json]:
    """All that decides a run's result, by name. Data is compared by what it holds, not by where it lies."""
    settings: dict[str, Json] = {}
    for key, value in recipe.model_dump(mode="json").items():
        if isinstance(value, dict):
            settings |= {f"{key}.{name}": part for name, part in value.items()}
        else:
            settings[key] = value
    settings = {key: value for key, value in settings.items() if not key.startswith(_FREE)}
    for key, name in _DATA.items():
        settings[name] = [(source["fingerprint"], source["weight"], source["conversations"]) for source in facts[key]]
    return settings | {"the format version": facts["format_version"]}


def _without_secrets(recipe: Recipe) -> Recipe:
    trainer = {key: value for key, value in recipe.trainer.items() if key != "hub_token"}
    return recipe.model_copy(update={"trainer": trainer})


def _leads_somewhere(name: str, folder: Path) -> bool:
    return (folder / name).exists() or bool(glob(name, root_dir=folder))  # noqa: PTH207
