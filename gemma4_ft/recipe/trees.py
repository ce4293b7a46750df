"""A source's conversations as a table of trees, which is mapped from its file and never copied."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from uuid import uuid4

import numpy as np
import pyarrow as pa
from datasets import Dataset

from gemma4_ft.conversation import Json
from gemma4_ft.encode import store
from gemma4_ft.encode.tree import Tree
from gemma4_ft.format.options import Author


@dataclass(frozen=True)
class Trees:
    """`fingerprint` is that of the whole source. It changes whenever a token, a mark or any of its media does."""

    name: str
    table: Dataset
    weight: float
    manifest: dict[str, Json]
    fingerprint: str
    left_out: dict[str, int] = field(default_factory=dict)
    """Steps whose weight was taken away, by the reason."""
    original: Dataset | None = None
    """The table before that, with the rows that then had no step left."""

    @property
    def keyed_by_tokens(self) -> bool:
        """Data of format 1 has no keys, so it gets those of `store.token_keys`."""
        return self.manifest.get("keyed_by_tokens", self.manifest.get("format_version") == 1)

    def column(self, name: str) -> np.ndarray:
        return column_of(self.table, name).to_numpy()

    def lists(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column of lists: all values in turn, and how many each row has."""
        lists = column_of(self.table, name).combine_chunks()
        return lists.flatten().to_numpy(), lists.value_lengths().to_numpy().astype(np.int64)

    def step_keys(self) -> np.ndarray:
        """The key of each step of each row in turn."""
        return self.lists("tree_keys")[0][::2]

    def cells(self, name: str) -> Callable[[int], np.ndarray]:
        """Gives a row's cell in a column of lists, as a view of the file. It is many times as fast as `tree`."""
        chunks = self.table.data.column(name).chunks
        values = [chunk.values.to_numpy() for chunk in chunks]
        offsets = [chunk.offsets.to_numpy() for chunk in chunks]
        firsts = np.cumsum([0, *map(len, chunks)])
        rows = rows_of(self.table)
        chunk_of = firsts.searchsorted(rows, "right") - 1
        places = rows - firsts[chunk_of]

        def cell(row: int) -> np.ndarray:
            chunk, place = chunk_of[row], places[row]
            return values[chunk][offsets[chunk][place] : offsets[chunk][place + 1]]

        return cell

    def tree(self, row: int) -> Tree:
        indices = self.table._indices
        place = row if indices is None else indices.column(0)[row].as_py()
        return store.tree_of(self.table.data.fast_slice(place, 1))

    def trees(self) -> Iterator[Tree]:
        return map(self.tree, range(len(self.table)))

    def trained_tokens(self) -> Counter[str]:
        counts, sizes = self.lists("tree_counts")
        authors = np.arange(len(counts)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        totals = np.bincount(authors, counts, len(Author))
        return Counter({author.name.lower(): int(totals[author]) for author in Author if author and totals[author]})

    def select(self, rows: np.ndarray) -> "Trees":
        return replace(self, table=self.table.select(rows, keep_in_memory=True, new_fingerprint=uuid4().hex))

    def reweighted(self, weights: np.ndarray, reason: str, count: int) -> "Trees":
        """With these weights for each step of each row in turn. Rows that then train nothing are left out."""
        before, sizes = self.lists("tree_weights")
        starts = np.cumsum(sizes) - sizes
        kept = np.flatnonzero(np.add.reduceat(weights, starts))
        changed = np.intersect1d(kept, np.flatnonzero(np.add.reduceat(weights != before, starts)))

        cells: dict[str, dict[int, np.ndarray]] = {"tree_weights": {}, "tree_counts": {}}
        rows = rows_of(self.table)
        for row in changed.tolist():
            tree, own = self.tree(row), weights[starts[row] : starts[row] + sizes[row]]
            tree.steps = [step._replace(weight=weight) for step, weight in zip(tree.steps, own.tolist(), strict=True)]
            cells["tree_weights"][rows[row]] = own
            cells["tree_counts"][rows[row]] = tree.trained_tokens()
        whole = self.table.data.table
        for name, new in cells.items():
            whole = _with_cells(whole, name, new)
        table = dataset_of(whole).select(rows[kept], keep_in_memory=True, new_fingerprint=uuid4().hex)
        original = self.table if self.original is None else self.original
        return replace(self, table=table, left_out=self.left_out | {reason: count}, original=original)


def dataset_of(table: pa.Table) -> Dataset:
    """Without a fingerprint, `datasets` would read the whole table to make one."""
    return Dataset(table.replace_schema_metadata(), fingerprint=uuid4().hex)


def rows_of(table: Dataset) -> np.ndarray:
    """Where its rows lie in the Arrow table below it. `datasets` would gather them one by one, for minutes."""
    if table._indices is None:
        return np.arange(len(table))
    return table._indices.column(0).to_numpy().astype(np.int64)


def column_of(table: Dataset, name: str) -> pa.ChunkedArray:
    column = table.data.column(name)
    return column if table._indices is None else column.take(rows_of(table))


def _with_cells(table: pa.Table, name: str, cells: dict[int, np.ndarray]) -> pa.Table:
    column = table[name]
    both = pa.chunked_array([*column.chunks, pa.array(list(cells.values()), column.type)])
    order = np.arange(len(column))
    order[list(cells)] = len(column) + np.arange(len(cells))
    return table.set_column(table.column_names.index(name), name, both.take(order))
