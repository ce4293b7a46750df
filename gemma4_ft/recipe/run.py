"""A run folder: what was trained, and whether a command may continue it."""

import json
from dataclasses import replace
from glob import glob
from pathlib import Path

from gemma4_ft.conversation import Json
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import read_json, write_text
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.recipe.checkpoints import checkpoints_in, discard
from gemma4_ft.recipe.schema import Recipe, make_recipe

FORMAT_VERSION = 1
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
    "trainer.save_",
    "trainer.logging_",
    "trainer.report_to",
    "trainer.disable_tqdm",
)


class Run:
    """`run.json` holds the recipe, the fingerprint and format options of each source, and the held-out rows."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.adapter, self.metrics = self.folder / "adapter", self.folder / "metrics.jsonl"
        self._record = self.folder / "run.json"

    @property
    def finished(self) -> bool:
        return self.adapter.is_dir()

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

    def locate(self, name: str) -> str:
        """A relative path of the recipe that leads nowhere from here starts from where the run was trained."""
        folder = Path(self.record.get("working_folder", "."))
        here, there = ((root / name).exists() or glob(name, root_dir=root) for root in (Path(), folder))  # noqa: PTH207
        return str(folder / name) if there and not here else name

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

    def begin(self, recipe: Recipe, facts: dict[str, Json], overwrite: bool = False) -> None:
        """Record a new run, or make sure that the one in the folder is the same job."""
        recipe = recipe.model_copy(update={"trainer": {k: v for k, v in recipe.trainer.items() if k != "hub_token"}})
        record = {"format_version": FORMAT_VERSION, "recipe": recipe.model_dump(mode="json"), **facts}
        record["working_folder"] = str(Path.cwd())
        if self._record.exists() and (self.finished or self.checkpoints()):
            if overwrite:
                discard([*self.checkpoints(), *([self.adapter] if self.finished else [])], self.folder)
            elif changes := _changes({**self.record, "recipe": self.recipe.model_dump(mode="json")}, record):
                raise Gemma4Error(
                    f"{self.folder} holds a run that differs in {', '.join(changes)}."
                    " Set another output, or pass --overwrite to delete that run."
                )
        write_text(self._record, json.dumps(record, ensure_ascii=False) + "\n")
        write_text(self.folder / "recipe.yaml", f"# gemma4-ft recipe, format {FORMAT_VERSION}\n{recipe.to_yaml()}")

    def held_out_losses(self) -> list[float]:
        return [entry["eval_loss"] for entry in self.history() if "eval_loss" in entry]

    def history(self) -> list[dict[str, float]]:
        return [json.loads(line) for line in self.metrics.read_text("utf-8").splitlines()]


def _changes(old: dict[str, Json], new: dict[str, Json]) -> list[str]:
    """Data is compared by what it holds, not by where it lies."""

    def settings(record: dict[str, Json]) -> dict[str, Json]:
        flat: dict[str, Json] = {}
        for key, value in record["recipe"].items():
            flat |= {f"{key}.{name}": part for name, part in value.items()} if isinstance(value, dict) else {key: value}
        content = {
            f"the {name}": [
                (source["fingerprint"], source["weight"], source["conversations"]) for source in record[key]
            ]
            for key, name in (("data", "training data"), ("eval_data", "held-out data"))
        }
        return {key: value for key, value in flat.items() if not key.startswith(_FREE)} | content

    before, after = settings(old), settings(new)
    return [key for key in before | after if before.get(key) != after.get(key)]
