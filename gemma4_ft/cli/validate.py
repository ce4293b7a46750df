import json
import sys
from dataclasses import asdict
from typing import Any

import click

from gemma4_ft.cli.options import format_options, model_option, read_options, workers_option
from gemma4_ft.pipeline.validation import validate_data
from gemma4_ft.report.findings import print_summary


@click.command("validate")
@click.argument("data", nargs=-1, required=True)
@model_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object with every finding.")
@click.option("--strict", is_flag=True, help="Exit with status 1 on warnings too.")
@format_options
@read_options
@workers_option
def command(data: tuple[str, ...], as_json: bool, strict: bool, **settings: Any) -> None:
    """Find every fault in DATA. With --model, lengths are checked too."""
    summary = validate_data(list(data), examples=None if as_json else 3, progress=True, **settings)
    if as_json:
        counts = {"records": summary.records, "errors": summary.errors, "warnings": summary.warnings}
        click.echo(json.dumps({**counts, "findings": [asdict(finding) for finding in summary.findings]}))
    else:
        print_summary(summary)
    sys.exit(int(bool(summary.errors or (strict and summary.warnings))))
