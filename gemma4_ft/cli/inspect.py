__lazy_modules__ = ["gemma4_ft.report.inspection", "gemma4_ft.report.page", "gemma4_ft.report.terminal"]

import sys
from pathlib import Path
from typing import Any

import click

from gemma4_ft.cli.options import format_options, model_option, read_options, workers_option
from gemma4_ft.errors import UsageError
from gemma4_ft.pipeline.inspection import Inspector
from gemma4_ft.report.findings import print_summary
from gemma4_ft.report.inspection import write_inspection
from gemma4_ft.report.page import check_replaceable
from gemma4_ft.report.terminal import print_record
from gemma4_ft.report.text import printable


@click.command("inspect")
@click.argument("data", nargs=-1, required=True)
@model_option
@click.option("--row", type=click.IntRange(0), help="The record to show, counted from 0. Default: the first.")
@click.option("--line", type=click.IntRange(1), help="The record to show, by the line that a finding names.")
@click.option("--full", is_flag=True, help="Repeat the whole prompt in every step.")
@click.option("--html", type=Path, metavar="FILE", help="Write one page about the whole dataset instead.")
@format_options
@read_options
@workers_option
def command(
    data: tuple[str, ...],
    row: int | None,
    line: int | None,
    full: bool,
    html: Path | None,
    workers: int | None,
    **settings: Any,
) -> None:
    """Show what the model sees of DATA, and what it is trained on."""
    if row is not None and line is not None:
        raise UsageError("--row and --line both choose a record. Give one of them.")
    inspector = Inspector(list(data), **settings)
    if html is None:
        view = inspector.record(row, line)
        print_record(view, inspector.setting, full)
        sys.exit(int(view.status == "rejected"))

    check_replaceable(html)
    inspection = inspector.dataset(row, line, workers, progress=True)
    write_inspection(
        inspection, ", ".join(Path(name).name or name for name in data[:3]) + ", …" * (len(data) > 3), html
    )
    print_summary(inspection.summary)
    click.echo(printable(f"Wrote {html}."))
