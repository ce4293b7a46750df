"""The clock and the memory meter."""

import ctypes
import gc
import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch

from gemma4_ft.model.device import Device


def quiet() -> None:
    """The libraries' advice and deprecations would drown the tables."""
    warnings.simplefilter("ignore", FutureWarning)
    logging.disable(logging.WARNING)


def clock(device: Device) -> float:
    device.synchronize()
    return time.perf_counter()


def compiled_graphs() -> int:
    """How many this process has compiled so far."""
    return int(torch._dynamo.utils.counters["stats"]["unique_graphs"])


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
    if sys.platform == "linux":
        ctypes.CDLL("libc.so.6").malloc_trim(0)


@contextmanager
def peak_memory(device: Device, sampled: bool = False) -> Iterator[SimpleNamespace]:
    """`.bytes` is the peak above the start: allocated memory on a GPU, and resident memory on a CPU (Linux only).

    `sampled` gives allocated memory on a CPU too, from a thread that would disturb a timing.
    """
    release_memory()
    peak = SimpleNamespace(bytes=0)
    if device.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated() - before
        return
    if sys.platform != "linux":
        yield peak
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
