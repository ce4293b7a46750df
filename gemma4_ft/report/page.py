"""The shell of every HTML report: one file, with no script and nothing to fetch.

A page is a template in `templates/` that extends `page.html`. Whatever it prints is escaped.
"""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from gemma4_ft.errors import UsageError
from gemma4_ft.files import write_text
from gemma4_ft.report.text import plural, printable


def check_replaceable(target: Path) -> None:
    """Only an earlier page makes way for a new one. `--html a.jsonl b.jsonl` must not cost anyone their data."""
    if not target.exists():
        return
    if target.is_file():
        with target.open("rb") as file:
            head = file.read(1 << 14)
        if not head or (head.startswith(b"<!doctype html>") and b" gemma4-ft</title>" in head):
            return
    raise UsageError(f"{target} exists and is not a page of gemma4-ft. Give --html a new name, such as report.html.")


def write_page(target: Path, template: str, title: str, **values: Any) -> None:
    write_text(target, _environment().get_template(template).render(title=title, **values))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("gemma4_ft.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"number": "{:,}".format, "plural": plural}
    return environment
