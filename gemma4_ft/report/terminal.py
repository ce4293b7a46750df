"""One record in the terminal. The margin says what is trained, so colour is never needed."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from gemma4_ft.pipeline.inspection import RecordView
from gemma4_ft.report.findings import finding_lines
from gemma4_ft.report.steps import STATUS_NOTES, Block, shown_steps
from gemma4_ft.report.text import printable

_ROLE_COLOURS = {"thought": "magenta", "call": "cyan"}
_PIECE_STYLES = {"text": "", "token": "bold", "spelled": "not dim underline yellow", "note": "italic"}
_MARGIN = len("trained thought")


def print_record(view: RecordView, setting: str, full: bool = False) -> None:
    console = Console(soft_wrap=True)
    console.print(Text(printable(f"Row {view.number}, {view.record.file}:{view.record.line}"), "bold"))
    console.print(Text(printable(setting), "dim"))
    for step in shown_steps(view, full):
        lines = [line for block in step.blocks for line in _lines(block, console)]
        console.print(Text("\n").join([Text(), Text(step.title, "bold"), *lines]))
    for finding in view.findings:
        console.print(Text.from_ansi("\n".join(["", *finding_lines(finding)])))
    if view.status in STATUS_NOTES and not view.tokenised:
        console.print(Text(f"\n{STATUS_NOTES[view.status]}", "bold"))


def _lines(block: Block, console: Console) -> Iterator[Text]:
    style = _ROLE_COLOURS.get(block.role, "green") if block.trained else "dim"
    label, bar = (f"trained {block.role}".strip(), "┃") if block.trained else ("masked", "│")
    body = Text()
    for kind, text in block.pieces:
        body.append(f"[text: {text}]" if kind == "spelled" else text.replace("\n", "↵\n"), _PIECE_STYLES[kind])
    for line in body.split("\n"):
        # A pipe gets whole lines, so that they can be searched.
        for part in line.wrap(console, max(console.width - _MARGIN - 3, 20)) if console.is_terminal else [line]:
            yield Text.assemble(f"{label:>{_MARGIN}} {bar} ", part, style=style)
            label = ""
