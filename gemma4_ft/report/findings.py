"""Findings in the terminal, grouped by code so that any amount of bad data gives about one screen."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import click

from gemma4_ft.findings import Finding
from gemma4_ft.pipeline.summary import Summary
from gemma4_ft.report.text import plural, printable

EXAMPLES = 6
"""How many findings of each code a summary needs to keep for this view."""

_IN_FULL, _LONGEST_MESSAGE = 8, 600
_COLOURS = {"error": "red", "warning": "yellow"}
_STATUSES = {"kept": "usable", "rejected": "rejected", "dropped": "dropped", "filtered": "left out by --where"}


class Group(NamedTuple):
    """The findings of one code: the first few, and how many there are."""

    examples: list[Finding]
    total: int


def grouped(summary: Summary) -> list[Group]:
    """Errors first, then the most frequent."""
    examples: dict[str, list[Finding]] = {}
    for finding in summary.findings:
        examples.setdefault(finding.code, []).append(finding)
    groups = [Group(findings[:EXAMPLES], summary.codes[code]) for code, findings in examples.items()]
    return sorted(groups, key=lambda group: (group.examples[0].severity != "error", -group.total))


def print_summary(summary: Summary, to_stderr: bool = False, with_account: bool = True) -> None:
    account = map(_one_line, summary.account.lines() if with_account else [])
    text = "\n".join([*_groups(summary), *account, *_totals(summary)])
    click.echo(text, err=to_stderr, color=False if os.environ.get("NO_COLOR") else None)


def finding_lines(finding: Finding) -> list[str]:
    message = finding.message[:_LONGEST_MESSAGE] + "…" * (len(finding.message) > _LONGEST_MESSAGE)
    return [_heading(finding), f"  {_one_line(message)}", f"  {finding.remedy}"]


def _groups(summary: Summary) -> Iterator[str]:
    groups = grouped(summary)
    few = summary.errors + summary.warnings <= EXAMPLES
    for examples, total in groups[:_IN_FULL]:
        shown = examples if few else examples[:1]
        for finding in shown:
            yield from finding_lines(finding)
        if total > len(shown):
            yield click.style(f"  {_others(examples[len(shown) - 1 :], total - len(shown))}", dim=True)
        yield ""
    for examples, total in groups[_IN_FULL:]:
        yield _heading(examples[0]) + (f"  and {total - 1:,} more" if total > 1 else "")
    if groups[_IN_FULL:]:
        yield "validate --json has every finding in full.\n"


def _others(examples: list[Finding], count: int) -> str:
    first, *rest = examples
    places = dict.fromkeys(str(each.line) if each.file == first.file else _place(each) for each in rest)
    if not places:
        return f"And {count:,} more."
    return f"And {count:,} more, at line {', '.join(places)}{', …' if count > len(rest) else '.'}"


def _totals(summary: Summary) -> Iterator[str]:
    statuses = [f"{summary.statuses[name]:,} {word}" for name, word in _STATUSES.items() if summary.statuses[name]]
    records = plural(summary.records, "record") + (f": {', '.join(statuses)}" if statuses else "")
    colour = "red" if summary.errors else "yellow" if summary.warnings else "green"
    faults = click.style(f"{plural(summary.errors, 'error')}, {plural(summary.warnings, 'warning')}.", fg=colour)
    yield f"{records}. {faults}"
    for name, count in summary.counts.items():
        if count:
            yield f"  {_one_line(name)}: {count:,}"
    if (lengths := summary.lengths).longest:
        yield (
            f"  tokens in a record's longest step: median {lengths.percentile(50):,},"
            f" 99th percentile {lengths.percentile(99):,}, most {lengths.longest:,}"
        )


def _heading(finding: Finding) -> str:
    severity = click.style(finding.severity, fg=_COLOURS[finding.severity], bold=True)
    return f"{_place(finding)}  {severity}  {click.style(finding.code, bold=True)}"


def _place(finding: Finding) -> str:
    return f"{_one_line(finding.file)}:{finding.line}"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")
