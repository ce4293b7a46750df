"""Which conversations make each optimizer step. Every rank draws the same ones."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from gemma4_ft.encode.store import tree_of
from gemma4_ft.encode.tree import Tree


def epoch_size(weights: np.ndarray) -> int:
    return max(round(float(weights.sum())), 1)


class Batches:
    """The order depends only on the seed and the epoch, so a resumed run can skip to where it was.

    A weight of 2.5 shows each conversation twice in an epoch, and half of them, drawn anew, a third time.
    """

    def __init__(self, weights: np.ndarray, size: int, seed: int, epoch: Callable[[], int] = int) -> None:
        self.weights, self.size, self.seed, self.epoch = weights, size, seed, epoch

    def __len__(self) -> int:
        return -(-epoch_size(self.weights) // self.size)

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self.seed, self.epoch()])
        order = random.permutation(len(self.weights))
        order = order[np.argsort(self.weights[order], kind="stable")]
        # Evenly spaced points on the weights laid end to end give each source its exact share.
        points = (np.arange(size := epoch_size(self.weights)) + random.random()) * (self.weights.sum() / size)
        rows = order[np.minimum(np.cumsum(self.weights[order]).searchsorted(points, "right"), len(order) - 1)]
        rows = random.permutation(rows)
        return (rows[start : start + self.size].tolist() for start in range(0, size, self.size))


class _TreeRows(torch.utils.data.Dataset[Tree]):
    def __init__(self, table: Dataset) -> None:
        self.table = table.with_format("arrow")

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int) -> Tree:
        return tree_of(self.table[index])


def tree_loader(table: Dataset, batches: Batches | list[list[int]]) -> DataLoader[Tree]:
    """One item is the trees of one batch. Its own generator leaves the global one undisturbed."""
    return DataLoader(_TreeRows(table), batch_sampler=batches, collate_fn=list, generator=torch.Generator())
