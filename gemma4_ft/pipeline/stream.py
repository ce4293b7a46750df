"""Run work over a stream of records in input order, on every core once the input proves large."""

__lazy_modules__ = ["tqdm"]

import multiprocessing
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Literal

from msgspec import Struct
from tqdm import tqdm

from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.read import FILTERED, Record, read_records, source_size

type Work[T] = Callable[[int, Record, Notes], T | None]
"""Takes a record's number (from 0, in input order), the record, and the notes to add to."""

_CHUNK_BYTES, _CHUNK_RECORDS = 1 << 20, 1000
_CHUNK_DECODED = 128  # their size is not known, and they may hold pictures
_SECONDS_ALONE, _MOST_WORKERS = 0.2, 16


class Outcome[T](Struct):
    status: Literal["kept", "rejected", "dropped", "filtered"]
    notes: Notes
    value: T | None = None
    rejected_record: Record | None = None


def process[T](sources: Any, work: Work[T], workers: int | None = None, progress: bool = False) -> Iterator[Outcome[T]]:
    outcomes = _outcomes(_chunks(read_records(sources)), work, workers or _cores())
    if not progress:
        for _, chunk in outcomes:
            yield from chunk
        return

    with tqdm(total=source_size(sources), unit="B", unit_scale=True, delay=1, leave=False, mininterval=0.5) as bar:
        records = 0
        for size, chunk in outcomes:
            yield from chunk
            records += len(chunk)
            bar.set_postfix_str(f"{records:,} records", refresh=False)
            bar.update(size)


def attempt[T](work: Work[T], number: int, record: Record) -> Outcome[T]:
    notes = Notes(record.file, record.line)
    try:
        outcome = Outcome("kept", notes, work(number, record, notes))
    except RecordStopped as stop:
        if stop.code == FILTERED:
            return Outcome("filtered", Notes(record.file, record.line))
        notes.add(stop.code, stop.message)
        outcome = Outcome("dropped", notes)
    if notes.findings and notes.rejected:
        outcome = Outcome("rejected", notes, rejected_record=record)
    if outcome.status != "kept":
        notes.counts.pop("steps", None)
    return outcome


_Chunk = tuple[int, int, list[Record]]  # size in bytes, number of the first record, records


def _chunks(records: Iterable[Record]) -> Iterator[_Chunk]:
    chunk: list[Record] = []
    first = size = 0
    for record in records:
        chunk.append(record)
        size += len(record.raw) if isinstance(record.raw, bytes) else 0
        if size >= _CHUNK_BYTES or len(chunk) >= (_CHUNK_RECORDS if size else _CHUNK_DECODED):
            yield size, first, chunk
            chunk, first, size = [], first + len(chunk), 0
    if chunk:
        yield size, first, chunk


def _outcomes[T](chunks: Iterator[_Chunk], work: Work[T], workers: int) -> Iterator[tuple[int, list[Outcome[T]]]]:
    deadline = None
    for chunk in chunks:
        yield _run(chunk, work)
        deadline = deadline or time.monotonic() + _SECONDS_ALONE
        if workers > 1 and time.monotonic() > deadline:
            break
    else:
        return
    # Forked workers inherit the loaded tokenizer and its cache, and the caller's script needs no main guard.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, initializer=_start_worker, initargs=(work,)) as pool:
        pending: deque[Future[tuple[int, list[Outcome[T]]]]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(_run_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _run[T](chunk: _Chunk, work: Work[T]) -> tuple[int, list[Outcome[T]]]:
    size, first, records = chunk
    return size, [attempt(work, number, record) for number, record in enumerate(records, first)]


_worker_work: Work[Any]


def _start_worker(work: Work[Any]) -> None:
    global _worker_work
    _worker_work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _run_in_worker(chunk: _Chunk) -> tuple[int, list[Outcome[Any]]]:
    return _run(chunk, _worker_work)


def _cores() -> int:
    """Forking is safe only on Linux, so other systems use one process."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
