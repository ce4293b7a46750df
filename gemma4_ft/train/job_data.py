"""A recipe's data: what is trained, what is held out, and what a run records and says of both."""

from collections.abc import Callable, Iterator

import numpy as np

from gemma4_ft.conversation import Json
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.recipe.data import Trees, load_trees
from gemma4_ft.recipe.schema import DataSource, Recipe
from gemma4_ft.recipe.source import Source
from gemma4_ft.recipe.split import split
from gemma4_ft.train.ranks import launch_id

_TELLING_TOKENS, _TELLING_CONVERSATIONS = 200, 10


def load_data(
    recipe: Recipe, checkpoint: Checkpoint, report: Callable[[Summary], None]
) -> tuple[list[Trees], list[Trees]]:
    """The sources to train on, and those held out."""

    def load(source: DataSource, group_by: str | None = None) -> Trees:
        described = Source(source.path, source.weight, recipe.options_of(source), recipe.reading_of(source))
        return load_trees(described, checkpoint, recipe.skip_invalid, group_by, report, launch_id())

    if isinstance(recipe.eval_data, float):
        seed = recipe.trainer.get("data_seed") or recipe.trainer.get("seed", 42)
        return split([load(source, recipe.eval_group) for source in recipe.data], recipe.eval_data, seed)
    return list(map(load, recipe.data)), list(map(load, recipe.eval_data or []))


def data_facts(train: list[Trees], held_out: list[Trees]) -> dict[str, Json]:
    """What a run records of its data. `records` are the held-out row numbers, from 0."""

    def describe(part: Trees) -> dict[str, Json]:
        kept = {key: part.manifest[key] for key in ("format", "template", "counts")}
        counts = {"conversations": len(part.table), "trained_tokens": dict(part.trained_tokens())}
        return {"name": part.name, "fingerprint": part.fingerprint, "weight": part.weight, **counts, **kept}

    return {
        "data": [describe(part) for part in train],
        "eval_data": [describe(part) | {"records": part.column("record").tolist()} for part in held_out],
    }


def data_lines(train: list[Trees], held_out: list[Trees]) -> Iterator[str]:
    for label, parts in (("Train   ", train), ("Held out", held_out)):
        for part in parts:
            tokens = ", ".join(f"{count:,} {kind}" for kind, count in part.trained_tokens().items())
            weight = f" at weight {part.weight:g}" if part.weight != 1 and parts is train else ""
            lost = {kind: n for kind, n in part.manifest["records"].items() if kind != "kept"}
            left_out = "".join(f"; {count:,} {kind}" for kind, count in lost.items())
            yield f"{label}  {part.name}: {len(part.table):,} conversations{weight}; tokens: {tokens}{left_out}"


def data_warnings(train: list[Trees], held_out: list[Trees]) -> Iterator[str]:
    for part in {part.name: part for part in held_out + train}.values():
        if findings := ", ".join(f"{count:,} {code}" for code, count in part.manifest["findings"].items()):
            yield f"{part.name} has findings: {findings}. `gemma4-ft validate` shows them."
    if not held_out:
        return
    conversations = sum(len(part.table) for part in held_out)
    tokens = sum(part.trained_tokens().total() for part in held_out)
    if conversations < _TELLING_CONVERSATIONS or tokens < _TELLING_TOKENS:
        yield f"{conversations} held-out conversations with {tokens} trained tokens are too few to tell much."
    seen, held = (np.concatenate([p.column("tree_hash") for p in parts]) for parts in (train, held_out))
    if overlap := int(np.isin(held, seen).sum()):
        yield f"{overlap:,} held-out conversations are in the training data too, so their loss will flatter."
