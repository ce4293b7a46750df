import json
import shutil
import sys
from tempfile import SpooledTemporaryFile
from typing import Any

import click

from gemma4_ft.cli.options import format_options, model_option, read_options, workers_option
from gemma4_ft.findings import Finding
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.pipeline.validation import validate_data
from gemma4_ft.report.findings import EXAMPLES, print_summary

_FIELDS = ("file", "line", "code", "severity", "message", "remedy")


@click.command("validate")
@click.argument("data", nargs=-1, required=True)
@model_option
@click.option("--eval", "held_out", multiple=True, metavar="DATA", help="Evaluation data, to check for overlap too.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object with every finding.")
@click.option("--strict", is_flag=True, help="Exit with status 1 on warnings too.")
@format_options
@read_options
@workers_option
def command(data: tuple[str, ...], held_out: tuple[str, ...], as_json: bool, strict: bool, **settings: Any) -> None:
    """Find every fault in DATA. With --model, lengths are checked too, and tokenised data is audited."""
    settings |= {"eval_data": list(held_out) or None, "progress": True}
    if as_json:
        summary = _print_json(list(data), settings)
    else:
        summary = validate_data(list(data), examples=EXAMPLES, **settings)
        print_summary(summary)
    sys.exit(int(bool(summary.errors or (strict and summary.warnings))))


def _print_json(data: list[str], settings: dict[str, Any]) -> Summary:
    """The findings wait in a file, so that memory stays flat and a run that fails prints no half object."""
    with SpooledTemporaryFile(1 << 20) as findings:
        separator = b"\n"

        def write(finding: Finding) -> None:
            nonlocal separator
            findings.write(separator + json.dumps({name: getattr(finding, name) for name in _FIELDS}).encode())
            separator = b",\n"

        summary = validate_data(data, examples=0, on_finding=write, **settings)
        counts = {name: getattr(summary, name) for name in ("records", "errors", "warnings", "statuses", "counts")}
        counts["account"] = summary.account.lines()
        sys.stdout.buffer.write(json.dumps(counts)[:-1].encode() + b', "findings": [')
        findings.seek(0)
        shutil.copyfileobj(findings, sys.stdout.buffer)
        sys.stdout.buffer.write(b"]}\n")
    return summary
