"""Conversion beside its peers and on two cores, and every data command on small and large files.

python -m benchmarks.convert [peers] [cores] [commands] [split]
"""

import json
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from benchmarks.common import MB, WORKLOADS, published, run, scratch, table, test_data, workload
from gemma4_ft import convert_data
from gemma4_ft.check.meters import quiet
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.recipe.run_data import load_data
from gemma4_ft.recipe.schema import make_recipe


def write(name: str, rows: Any) -> Path:
    path = scratch() / f"{name}.jsonl"
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def clean(name: str, *sources: str) -> Path:
    convert_data(
        [str(test_data() / "corpus" / source) for source in sources],
        path := scratch() / name,
        to="messages",
        skip_invalid=True,
    )
    return path


@cache
def languages() -> dict[str, Path]:
    """Text that does not repeat. The code is Python's own library."""
    sources = islice(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), 150)
    pieces = [
        text[at : at + 3000]
        for source in sources
        for text in [source.read_text("utf-8")]
        for at in range(0, len(text), 3000)
    ]
    code = [
        [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": piece}]
        for piece in pieces
        if piece.strip()
    ]
    english = (
        "alpaca/llamafactory_en.json",
        "preference/foundry_openai_dpo.jsonl",
        "preference/llamafactory_kto_en.json",
        "preference/llamafactory_dpo_en.json",
    )
    return {
        "English": clean("english.jsonl", *english),
        "Chinese": clean("chinese.jsonl", "sharegpt/medicalgpt_sharegpt_zh.jsonl"),
        "code": write("code", ({"messages": messages} for messages in code)),
    }


def peers() -> Iterator[Sequence[str]]:
    """Each file is converted once, with a cold cache. Loading the tokenizer is left out on all sides."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from transformers import AutoTokenizer
    from trl.chat_template_utils import get_training_chat_template

    tokenizer = AutoTokenizer.from_pretrained(published("E2B"))
    settings = {"chat_template": get_training_chat_template(tokenizer), "return_assistant_tokens_mask": True}
    others: list[Callable[[Any], Any]] = [
        lambda row: tokenizer.apply_chat_template(row["messages"], row.get("tools"), **settings)
    ]
    if find_spec("renderers"):
        from renderers.gemma4 import Gemma4Renderer

        renderer = Gemma4Renderer(tokenizer)
        others.append(lambda row: renderer.render(row["messages"], tools=row.get("tools")))
    convert_data(workload("tools")[:1], scratch() / "imports", Checkpoint("tiny"))
    for name, path in (languages() | {name: write(name, workload(name)) for name in WORKLOADS}).items():
        checkpoint, marks = Checkpoint(published("E2B")), []
        assert checkpoint.tokenizer.fingerprint
        marks.append(time.process_time())
        convert_data(path, scratch() / f"{name}-tokens", checkpoint, workers=1, skip_invalid=True)
        for other in others:
            marks.append(time.process_time())
            for line in path.read_bytes().splitlines():
                other(json.loads(line))
        marks.append(time.process_time())
        ours, *theirs = (end - start for start, end in pairwise(marks))
        ratios = [f"{seconds / ours:.1f}" for seconds in theirs]
        size = path.stat().st_size / MB
        yield name, f"{size:.1f}", f"{size / ours:.1f}", ratios[0], ratios[1] if ratios[1:] else "not installed"


def repeated(source: Path, megabytes: int) -> Path:
    content, path = source.read_bytes(), scratch() / "large.jsonl"
    with path.open("wb") as file:
        file.writelines([content] * (megabytes * MB // len(content) + 1))
    return path


def cores() -> Iterator[Sequence[str]]:
    mixed = write("mixed", [row for name in WORKLOADS for row in workload(name)])
    for megabytes in (50, 250):
        command = ("convert", repeated(mixed, megabytes), "-m", published("E2B"), "--overwrite")
        (one, *_), (two, _, peak) = (run(*command, "--workers", n, "-o", scratch() / f"cores{n}") for n in (1, 2))
        outputs = [[part.read_bytes() for part in sorted((scratch() / f"cores{n}").glob("*.parquet"))] for n in (1, 2)]
        yield (
            str(megabytes),
            f"{one:.1f}",
            f"{two:.1f}",
            f"{one / two:.2f}",
            str(outputs[0] == outputs[1]),
            f"{peak:.0f}",
        )


def commands() -> Iterator[Sequence[str]]:
    files = {name: path.read_bytes() for name, path in languages().items()}
    paths = [write("small", workload("tools")[:10])]
    for name, content in files.items():
        paths.append(scratch() / f"{name}-large.jsonl")
        paths[-1].write_bytes(content * (20 * MB // len(content)))
    model, out = ("-m", published("E2B"), "--workers", 1), ("-o", scratch() / "out", "--overwrite", "--skip-invalid")
    yield "validate", *(f"{run('validate', path, '--workers', 1).seconds:.1f}" for path in paths)
    yield "validate --model", *(f"{run('validate', path, *model).seconds:.1f}" for path in paths)
    yield (
        "inspect --html",
        *(f"{run('inspect', path, '--html', scratch() / 'page.html').seconds:.1f}" for path in paths),
    )
    for kind in ("tokens", "tree", "steps", "messages", "text"):
        out = ("-o", scratch() / f"out-{kind}", *out[2:])
        yield (
            f"convert --to {kind}",
            *(f"{run('convert', path, *model, '--to', kind, *out).seconds:.1f}" for path in paths),
        )


def split() -> Iterator[Sequence[str]]:
    """CPU seconds from converted trees to the two sides, with logs counted once and trained steps left out."""

    def request(number: int, turns: int) -> Any:
        roles = ("user", "assistant") * turns
        messages = [{"role": role, "content": f"{number}.{place}"} for place, role in enumerate(roles)]
        return {"messages": messages, "case": number // 3}

    shapes = {
        "1,000,000 rows": ((request(n, 1) for n in range(10**6)), [None, "case"]),
        "a log of 100,000 requests": ((request(n // 4, n % 4 + 1) for n in range(10**5)), [None]),
    }
    for name, (rows, groups) in shapes.items():
        trees = scratch() / "split-trees"
        convert_data(rows, trees, "tiny", "tree", group_by="case", overwrite=True)
        for group in groups:
            recipe = make_recipe({"model": "tiny", "data": str(trees), "output": "unused", "eval_group": group})
            start = time.process_time()
            facts = load_data(recipe, Checkpoint("tiny")).facts()
            yield name, str(group), f"{len(facts['eval_data'][0]['records']):,}", f"{time.process_time() - start:.1f}"


def main() -> None:
    parts = sys.argv[1:] or ["cores", "commands", "peers", "split"]
    quiet()
    if "cores" in parts:
        table("convert, the whole command", ("MB", "One core, s", "Two", "Ratio", "Same bytes", "Peak MB"), cores())
    if "commands" in parts:
        table("Seconds on one core", ("Command", "10 records", "20 MB English", "Chinese", "code"), commands())
    if "peers" in parts:
        header = ("Data", "MB", "Ours, MB/s", "Ratio to apply_chat_template", "Ratio to renderers")
        table("Conversion to tokens on one core", header, peers())
    if "split" in parts:
        table("Holding out 5%", ("Data", "eval_group", "Rows held out", "Seconds"), split())


if __name__ == "__main__":
    main()
