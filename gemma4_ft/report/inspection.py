"""The page of `inspect --html`. Its size is bounded, however large the data."""

from pathlib import Path
from typing import NamedTuple

from gemma4_ft.format.options import Author
from gemma4_ft.pipeline.inspection import Inspection, RecordView
from gemma4_ft.report.charts import histogram
from gemma4_ft.report.findings import grouped
from gemma4_ft.report.page import write_page
from gemma4_ft.report.previews import Previews
from gemma4_ft.report.steps import STATUS_NOTES, Piece, ShownStep, shown_steps

_LONGEST_SPAN, _RECORD_BYTES, _MARKUP_BYTES, _TOOLS_LISTED = 4000, 60_000, 16, 12


class _ShownRecord(NamedTuple):
    view: RecordView
    steps: list[ShownStep]
    cut: bool


def write_inspection(inspection: Inspection, name: str, target: Path) -> None:
    volume, lengths = inspection.volume, inspection.lengths
    roles = [(author.name.lower(), volume[author, True], volume[author, False]) for author in Author]
    uncalled = [tool for tool, _ in inspection.declared.most_common() if tool not in inspection.called]
    previews = Previews()
    write_page(
        target,
        "inspection.html",
        name,
        inspection=inspection,
        summary=inspection.summary,
        lengths=histogram(lengths.counts, inspection.unit, "records") if lengths.counts else None,
        roles=[role for role in roles if any(role[1:])],
        largest_role=max(trained + masked for _, trained, masked in roles),
        tools=inspection.called.most_common(_TOOLS_LISTED),
        uncalled=uncalled,
        groups=grouped(inspection.summary),
        records=[_bounded(view, previews) for view in inspection.records],
        numbers={view.record[:2]: view.number for view in inspection.records},
        status_notes=STATUS_NOTES,
    )


def _bounded(view: RecordView, previews: Previews) -> _ShownRecord:
    steps, left = [], _RECORD_BYTES
    for step in shown_steps(view, longest_span=_LONGEST_SPAN, preview=previews.of):
        steps.append(ShownStep(step.title, []))
        for block in step.blocks:
            pieces: list[Piece] = []
            steps[-1].blocks.append(block._replace(pieces=pieces))
            left -= 8 * _MARKUP_BYTES
            for piece in block.pieces:
                size = 0 if piece.kind in ("image", "audio") else len(piece.text)  # previews have their own limit
                if (left := left - size - _MARKUP_BYTES) < 0:
                    return _ShownRecord(view, steps, True)
                pieces.append(piece)
    return _ShownRecord(view, steps, False)
