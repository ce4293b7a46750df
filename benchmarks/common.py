"""What the benchmarks share: the test data, the clock, the memory meter and the tables."""

import atexit
import ctypes
import gc
import json
import os
import platform
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

WORKLOADS = ("instruct", "chat", "tools", "shared_tools", "agent", "reasoning")
GIB, MB = 1 << 30, 1_000_000


@cache
def scratch() -> Path:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    os.environ["GEMMA4_FT_CACHE"] = folder.name
    return Path(folder.name)


def test_data() -> Path:
    if not os.environ.get("GEMMA4_FT_TEST_DATA"):
        raise SystemExit("Set GEMMA4_FT_TEST_DATA to the folder that holds workloads/, hub/ and tools/.")
    return Path(os.environ["GEMMA4_FT_TEST_DATA"])


@cache
def published(size: str) -> Path:
    """The published configuration, tokenizer and template, without weights."""
    subprocess.run([sys.executable, "-B", test_data() / "tools" / "unpack_hub.py", scratch() / "hub"], check=True)
    return scratch() / "hub" / f"gemma-4-{size}-it"


def workload(name: str) -> list[dict[str, Any]]:
    """The conversations, in a fixed random order."""
    rows = [json.loads(line) for line in (test_data() / "workloads" / f"{name}.jsonl").read_bytes().splitlines()]
    random.Random(0).shuffle(rows)
    return rows


class Usage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    """Of the largest process."""


def run(*arguments: Any) -> Usage:
    """Run `gemma4-ft` in a process of its own."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "gemma4_ft", *map(str, arguments)]
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return Usage(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / MB)


def device() -> Any:
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def clock() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def matrix_rate() -> float:
    """Floating-point operations a second in a large bf16 product: the best of several."""
    import torch

    size = 8192 if torch.cuda.is_available() else 2048
    a, b = torch.randn(2, size, size, device=device(), dtype=torch.bfloat16)
    times = []
    for _ in range(20):
        start = clock()
        a @ b.T
        times.append(clock() - start)
    return 2 * size**3 / min(times)


def machine() -> str:
    import torch
    import transformers
    import trl

    name = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU cores"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}, trl {trl.__version__}"
    return f"{name} ({platform.machine()}), {versions}"


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ["arena", "a", "b", "c", "mapped", "d", "e", "used", "f", "g"]]


def _allocated() -> int:
    """Bytes that glibc has handed out. Unlike the resident size, it leaves out what is free for reuse."""
    mallinfo = ctypes.CDLL("libc.so.6").mallinfo2
    mallinfo.restype = _MallocInfo
    info = mallinfo()
    return info.used + info.mapped


def _resident(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(field)[2].split()[0]) * 1024


def release_memory() -> None:
    """Give back what the last side has freed, or the next would plan as if the machine were full."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)


@contextmanager
def peak_memory(sampled: bool = False) -> Iterator[SimpleNamespace]:
    """`.bytes` is the peak above the start: allocated memory on a GPU, and resident memory on a CPU (Linux).

    `sampled` gives allocated memory on a CPU too, from a thread that would disturb a timing.
    """
    import torch

    release_memory()
    peak = SimpleNamespace(bytes=0)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before
        return
    if not sampled:
        Path("/proc/self/clear_refs").write_text("5")
        before = _resident("VmRSS:")
        yield peak
        peak.bytes = _resident("VmHWM:") - before
        return
    before, done = _allocated(), threading.Event()

    def watch() -> None:
        while not done.wait(0.003):
            peak.bytes = max(peak.bytes, _allocated() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def quiet() -> None:
    """The libraries' advice and deprecations would drown the tables."""
    import logging
    import warnings

    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)
