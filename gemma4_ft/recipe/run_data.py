"""A run's data: what is trained, what is held out, and what the run records of both."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.recipe.data import load_trees
from gemma4_ft.recipe.overlap import count_once, trained_steps, without_trained
from gemma4_ft.recipe.run import Run, TrainedSteps
from gemma4_ft.recipe.schema import DataSource, Recipe
from gemma4_ft.recipe.source import Source
from gemma4_ft.recipe.split import split, split_as_recorded
from gemma4_ft.recipe.trees import Trees, column_of


class RunData(NamedTuple):
    """A held-out source may have no row left. `trained` includes the steps of the run that this one starts from."""

    train: list[Trees]
    held_out: list[Trees]
    trained: TrainedSteps

    def facts(self) -> dict[str, Json]:
        """For the run's record. `records` are the held-out rows, from 0, and `keys` find them if they have moved."""
        held_out = []
        for part in self.held_out:
            rows = part.table if part.original is None else part.original
            with_media = column_of(rows, "tree_media").is_valid().to_pylist()  # `eval` neither opens nor scores those
            contents = zip(column_of(rows, "tree_content").to_pylist(), with_media, strict=True)
            keys = [None if media else f"{content:x}" for content, media in contents]
            held_out.append(_describe(part) | {"records": column_of(rows, "record").to_pylist(), "keys": keys})
        return {"data": [_describe(part) for part in self.train], "eval_data": held_out}


def load_data(
    recipe: Recipe,
    checkpoint: Checkpoint,
    report: Callable[[Summary], None] = lambda summary: None,
    launch: str | None = None,
    first_format: dict[str, Json] | None = None,
    start: TrainedSteps | None = None,
) -> RunData:
    """`first_format` is the record of a run of format 1 that is continued, and `start` what was trained before."""

    def load(source: DataSource, group_by: str | None = None) -> Trees:
        reading = replace(recipe.reading_of(source), first_format=bool(first_format))
        described = Source(source.path, source.weight, recipe.options_of(source), reading)
        return load_trees(described, checkpoint, recipe.skip_invalid, group_by, report, launch)

    if not isinstance(recipe.eval_data, float):
        train, held_out = list(map(load, recipe.data)), list(map(load, recipe.eval_data or []))
    else:
        parts = [load(source, recipe.eval_group) for source in recipe.data]
        if first_format and first_format["recipe"]["eval_data"] == recipe.eval_data:
            train, held_out = split_as_recorded(parts, first_format["eval_data"])
        else:
            train, held_out = split(parts, recipe.eval_data, recipe.split_seed)
    trained = trained_steps(train, by_tokens=any(part.keyed_by_tokens for part in held_out))
    if start:
        trained = trained.joined(start)
    if first_format:  # its batches and its scores go on as they began
        return RunData(train, held_out, trained)
    train = [part for part in count_once(train) if len(part.table)]
    return RunData(train, [without_trained(part, trained) for part in count_once(held_out)], trained)


def steps_trained_by(run: Run, checkpoint: Checkpoint) -> TrainedSteps | None:
    """A run of format 1 did not store them, so they are found in its data. None if that is gone or has changed."""
    if run.record["format_version"] > 1:
        return run.trained_steps
    parts = [source_as_trained(run, entry, checkpoint) for entry in run.record["data"]]
    if None in parts:
        return None
    train = [part for part in parts if part]
    if isinstance(run.recipe.eval_data, float):
        train, _ = split_as_recorded(train, run.record["eval_data"])
    trained = trained_steps(train)
    if (folder := run.recipe.lora.start_from) and (earlier := Run.around(run.locate(folder))):
        before = steps_trained_by(earlier, checkpoint)
        return before and trained.joined(before)
    return trained


def source_as_trained(run: Run, entry: dict[str, Json], checkpoint: Checkpoint) -> Trees | None:
    """The whole source behind an entry of the run's record, or None if it is gone or has changed."""
    recipe = run.recipe
    for source in recipe.sources:
        if source.path != entry["name"] or source.path == "-":
            continue
        try:
            described = Source(run.locate(source.path), 1, run.options_of(entry), run.reading_of(source))
            group_by = recipe.eval_group if isinstance(recipe.eval_data, float) else None
            trees = load_trees(described, checkpoint, recipe.skip_invalid, group_by)
        except Gemma4Error:
            continue
        if trees.fingerprint == entry["fingerprint"]:
            return trees
    return None


def _describe(part: Trees) -> dict[str, Json]:
    return {
        "name": part.name,
        "fingerprint": part.fingerprint,
        "weight": part.weight,
        "conversations": len(part.table),
        "trained_tokens": dict(part.trained_tokens()),
        "left_out": part.left_out,
        **{key: part.manifest[key] for key in ("format", "template", "counts")},
    }
