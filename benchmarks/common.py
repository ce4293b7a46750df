"""What the benchmarks share: the test data, a way to run the command, and the tables."""

import atexit
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from gemma4_ft.report.markdown import table_lines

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


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print Markdown, a row as soon as it is measured."""
    for line in table_lines(title, header, rows):
        print(line, flush=True)
