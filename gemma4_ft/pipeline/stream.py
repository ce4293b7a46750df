"""Run work over a stream of records in input order, on every core once the input proves large."""

__lazy_modules__ = ["concurrent.futures", "loky", "multiprocessing", "pickle", "tqdm"]

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Literal

import loky
from msgspec import Struct
from tqdm import tqdm

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.read import FILTERED, Record, read_records, source_size

type Work[T] = Callable[[int, Record, Notes], T | None]
"""Takes a record's number (from 0, in input order), the record, and the notes to add to. It must pickle."""

_CHUNK_BYTES, _CHUNK_RECORDS = 1 << 20, 1000
_CHUNK_DECODED = 128  # their size is not known, and they may hold pictures
_SECONDS_ALONE, _MOST_WORKERS = 0.2, 16
_SECONDS_WITHOUT_BAR = 1  # a shorter job does not even import tqdm


class Outcome[T](Struct):
    status: Literal["kept", "rejected", "dropped", "filtered"]
    notes: Notes
    value: T | None = None
    rejected_record: Record | None = None


def process[T](
    sources: Any, work: Work[T], workers: int | None = None, progress: bool = False
) -> Generator[Outcome[T]]:
    outcomes = _outcomes(_chunks(read_records(sources)), work, workers)
    deadline = time.monotonic() + _SECONDS_WITHOUT_BAR
    done = records = 0
    for size, chunk in outcomes:
        yield from chunk
        done, records = done + size, records + len(chunk)
        if progress and time.monotonic() > deadline:
            break
    else:
        return

    with tqdm(total=source_size(sources), initial=done, unit="B", unit_scale=True, leave=False, mininterval=0.5) as bar:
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


type _Done[T] = tuple[int, list[Outcome[T]]]  # a chunk's size in bytes, and its outcomes


def _outcomes[T](chunks: Iterator[_Chunk], work: Work[T], workers: int | None) -> Iterator[_Done[T]]:
    deadline = None
    for chunk in chunks:
        yield _run(chunk, work)
        deadline = deadline or time.monotonic() + _SECONDS_ALONE
        if time.monotonic() > deadline and (workers := workers or _cores()) > 1:
            break
    else:
        return
    assert workers is not None
    yield from _with_workers(chunks, work, workers - 1)


def _with_workers[T](chunks: Iterator[_Chunk], work: Work[T], others: int) -> Iterator[_Done[T]]:
    """This process works too: alone while the `others` start, and then whenever they all have enough to do."""
    # loky starts new interpreters, which is safe beside threads, and does not run the caller's script again.
    pool = loky.ProcessPoolExecutor(others, initializer=_start_worker, initargs=(os.getpid(), pickle.dumps(work)))
    # Threads of this process read the results, 64 KiB each time that they get the GIL from its own work.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(2e-4)
    try:
        started = pool.submit(os.getpid)  # any task shows that a worker is up
        pending: deque[Future[_Done[T]]] = deque()
        for chunk in chunks:
            unfinished = sum(not future.done() for future in pending)
            if started.done() and unfinished <= 2 * others:
                pending.append(pool.submit(_run_in_worker, chunk))
            else:
                pending.append(Future())
                pending[-1].set_result(_run(chunk, work))
            while pending and (pending[0].done() or len(pending) > 4 * (others + 1)):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except loky.BrokenProcessPool as error:
        raise Gemma4Error("A worker process died, perhaps for lack of memory. Try again with --workers 1.") from error
    finally:
        sys.setswitchinterval(interval)
        pool.shutdown(kill_workers=True)


def _run[T](chunk: _Chunk, work: Work[T]) -> _Done[T]:
    size, first, records = chunk
    return size, [attempt(work, number, record) for number, record in enumerate(records, first)]


_worker_work: Work[Any]


def _start_worker(parent: int, pickled_work: bytes) -> None:
    global _worker_work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    _worker_work = pickle.loads(pickled_work)  # last, since it loads the tokenizer, which takes a second or two


def _exit_with(parent: int) -> None:
    """A parent that is killed cannot stop its workers, so each watches for that."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _run_in_worker(chunk: _Chunk) -> _Done[Any]:
    return _run(chunk, _worker_work)


def _cores() -> int:
    """A daemon may have no children, and on Windows a worker cannot tell that its parent is gone."""
    if sys.platform == "win32" or multiprocessing.current_process().daemon:
        return 1
    return min(loky.cpu_count(), _MOST_WORKERS)
