"""Start-up time, throughput, memory and scaling of `gemma4-ft validate` on one core, without a model.

    GEMMA4_FT_TEST_DATA=FOLDER python -m benchmarks.validate [start] [speed] [turns] [memory]

The workloads are the files of FOLDER/workloads, repeated. Times are the CPU seconds of the whole process.
"""

import json
import sys
from itertools import count
from pathlib import Path

from benchmarks.common import MB, Usage, run, scratch, test_data


def validate(path: Path, *flags: str) -> Usage:
    return run("validate", path, "--workers", 1, *flags)


def workloads() -> list[Path]:
    return sorted((test_data() / "workloads").glob("*.jsonl"))


def repeat(workload: Path, target: Path, size: int, mark: str = "") -> None:
    """Write `size` bytes. Each copy of a record gets a number in its first message, so that none is a duplicate."""
    lines = workload.read_bytes().splitlines(keepends=True)
    with target.open("wb") as file:
        for copy in count():
            opening = f'"content": "{mark}{copy} '.encode()
            file.writelines(line.replace(b'"content": "', opening, 1) for line in lines)
            if file.tell() >= size:
                return


def start(path: Path) -> None:
    path.write_text(json.dumps({"prompt": "Is 91 prime?", "completion": "No."}))
    print(f"start: {min(validate(path).cpu_seconds for _ in range(5)):.2f} s")


def speed(path: Path) -> None:
    for workload in workloads():
        repeat(workload, path, 50 * MB)
        seconds = min(validate(path).cpu_seconds for _ in range(2))
        print(f"{workload.stem}: {path.stat().st_size / MB / seconds:.1f} MB/s")


def turns(path: Path) -> None:
    tools = [{"name": "add", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}]
    for length in (2_000, 20_000):
        messages = []
        for number in range(length):
            call = {"function": {"name": "add", "arguments": {"n": number}}}
            messages += [
                {"role": "user", "content": f"Add {number}."},
                {"role": "assistant", "reasoning_content": "Use the tool.", "tool_calls": [call]},
                {"role": "tool", "content": "ok"},
                {"role": "assistant", "content": "Done."},
            ]
        path.write_text(json.dumps({"messages": messages, "tools": tools}))
        print(f"one conversation of {length:,} turns: {validate(path).cpu_seconds:.2f} s")


def memory(path: Path) -> None:
    """The hard case: short records, a warning on every one, and all of them printed."""
    for size in (100, 1000):
        repeat(next(each for each in workloads() if each.stem == "instruct"), path, size * MB, mark="<turn|>")
        _, seconds, peak = validate(path, "--json")
        print(f"{size:,} MB with --json and a warning on every row: peak {peak:.0f} MB, {seconds:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, speed, turns, memory)}
    for name in sys.argv[1:] or parts:
        parts[name](scratch() / "data.jsonl")
