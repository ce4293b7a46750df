"""An evaluation in the terminal and as a page. Both are views of what `eval --json` prints."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.report.page import write_page
from gemma4_ft.report.text import plural, printable

_SHARES = {
    "stops": "Stops",
    "calls_parse": "Calls that parse",
    "right_decision": "Calls or answers rightly",
    "right_tool": "Right tool",
    "right_arguments": "Right tool and arguments",
    "same_answer": "Answer as in the data",
    "stray_channel": "Stray thought channel",
    "prompt_differs": "Prompt length differs",
}
_FAULTS = {
    "stops": "does not stop",
    "calls_parse": "call does not parse",
    "right_decision": "calls or answers wrongly",
    "right_tool": "wrong tool",
    "right_arguments": "wrong arguments",
    "no_stray_channel": "stray thought channel",
    "same_answer": "another answer",
}
_LEGEND = "Brackets hold 95% confidence intervals."


class Cell(NamedTuple):
    figure: str
    detail: str = ""
    share: float | None = None


def evaluation_lines(result: dict[str, Json]) -> Iterator[str]:
    rows = [(label, [f"{cell.figure:>7}  {cell.detail}" for cell in cells]) for label, cells in _rows(result)]
    table = [["", *(f"{printable(name):>7}" for name in result["models"])], *([label, *row] for label, row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield f"{_extent(result)} {_LEGEND}\n"
    for row in table:
        yield "   ".join(map(str.ljust, row, widths)).rstrip()


def write_evaluation(target: Path, result: dict[str, Json], run: str) -> None:
    values = {"result": result, "rows": list(_rows(result)), "faults": _FAULTS, "lead": f"{_extent(result)} {_LEGEND}"}
    write_page(target, "evaluation.html", f"Evaluation of {run}", **values)


def _extent(result: dict[str, Json]) -> str:
    return f"{plural(result['steps'], 'step')} of {plural(result['conversations'], 'conversation')}."


def _rows(result: dict[str, Json]) -> Iterator[tuple[str, list[Cell]]]:
    models = list(result["models"].values())
    for kind in models[0]["loss"]:
        losses = [model["loss"][kind] for model in models]
        yield f"Loss, {kind}", [Cell(f"{each['loss']:.4f}", plural(each["tokens"], "token")) for each in losses]
    for key, label in _SHARES.items():
        if any(model[key]["of"] for model in models):
            yield label, [_share(model[key]) for model in models]
    if expected := result["expected_thought_tokens"]:
        thoughts = [model["thought_tokens"] for model in models]
        cells = [Cell(f"{each['mean']:.1f}", f"median {each['median']:g}, most {each['most']:,}") for each in thoughts]
        yield f"Thought tokens (data: {expected['mean']:.1f})", cells


def _share(measure: dict[str, Json]) -> Cell:
    if not measure["of"]:
        return Cell("-")
    low, high = measure["interval"]
    detail = f"{measure['count']:,}/{measure['of']:,} [{100 * low:.0f}-{100 * high:.0f}]"
    return Cell(f"{measure['share']:.1%}", detail, measure["share"])
