"""A script's datasets as trees, under the rules that a recipe's data follows."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from datasets import Dataset

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.data import join, load_trees
from gemma4_ft.recipe.overlap import count_once, trained_steps, without_trained
from gemma4_ft.recipe.source import Source
from gemma4_ft.recipe.trees import Trees
from gemma4_ft.report.findings import print_summary
from gemma4_ft.train.callbacks import tell
from gemma4_ft.train.job_data import left_out_lines
from gemma4_ft.train.ranks import launch_id


class ScriptData:
    """`train` holds the training sources. A recipe hands over `Trees` that are ready, and they stay as they are."""

    def __init__(self, train: Any, checkpoint: Checkpoint, options: FormatOptions, reading: ReadOptions) -> None:
        self._checkpoint, self._defaults = checkpoint, (options, reading)
        self.train = train if _is_ready(train) else _told(self._load(train))
        self._trained = cache(partial(trained_steps, self.train))

    def eval_table(self, data: Any) -> Any:
        """One table, or a dictionary of them, without the steps that are trained on."""
        if isinstance(data, dict):
            return {name: self.eval_table(part) for name, part in data.items()}
        if isinstance(data, Dataset) and "tree_ids" in data.column_names:
            return data
        if _is_ready(data):
            return join(data)[0]
        given = self._load(data)
        trained = self._trained(any(part.keyed_by_tokens for part in given))
        unseen = [without_trained(part, trained) for part in given]
        if not any(len(part.table) for part in unseen):
            # Scripts do this on purpose, to see the training loss without dropout.
            tell("warning: All of this evaluation data is trained on, so its loss is a training loss.")
            return join(given)[0]
        return join(_told(unseen))[0]

    def _load(self, data: Any) -> list[Trees]:
        listed = isinstance(data, list) and data and all(isinstance(part, Source) for part in data)
        sources = data if listed else [data if isinstance(data, Source) else Source(data)]
        load = partial(load_trees, checkpoint=self._checkpoint, report=partial(print_summary, to_stderr=True))
        return count_once([load(source.with_defaults(*self._defaults), launch=launch_id()) for source in sources])


def _is_ready(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and all(isinstance(part, Trees) for part in data)


def _told(parts: Sequence[Trees]) -> Sequence[Trees]:
    for part in parts:
        for line in left_out_lines(part):
            tell(f"{part.name}: {line}")
    return parts
