"""Findings in the terminal."""

import re

import click

from gemma4_ft.pipeline.summary import Summary


def printable(text: str) -> str:
    """Text whose control characters are shown instead of obeyed."""
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def print_summary(summary: Summary, to_stderr: bool = False) -> None:
    for finding in summary.findings:
        click.echo(printable(str(finding)), err=to_stderr)
    click.echo(f"{summary.records} records, {dict(summary.statuses)}, {dict(summary.counts)}", err=to_stderr)
