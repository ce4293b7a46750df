"""A log has a record for each request, so each record repeats the steps of the one before. They count once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Request(NamedTuple):
    """A record by its `Keys`: the key and thought of each trained step, and the key of its last step."""

    steps: Sequence[tuple[int, int]]
    last_step: int


def repeated_steps(requests: Iterable[Request]) -> Iterator[list[bool]]:
    """For each step of each record, whether a record that is a strict prefix of this one trains it.

    The shorter record is the request that generated the step, and often the only one that still has its thought.
    Exact repeats, and records that only begin alike, repeat nothing.
    """
    requests = list(requests)
    trained_by: dict[int, set[tuple[int, int]]] = {}
    for steps, last_step in requests:
        trained = trained_by.setdefault(last_step, set())
        trained.update(steps)
        trained.update((key, 0) for key, thought in steps if thought)  # as a history shows it
    for steps, last_step in requests:
        prefixes, repeated = [], []
        for step in reversed(steps):
            if step[0] != last_step and step[0] in trained_by:
                prefixes.append(trained_by[step[0]])
            repeated.append(any(step in trained for trained in reversed(prefixes)))
        yield repeated[::-1]
