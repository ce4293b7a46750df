"""What the stages say about a record. Each code is declared beside the check that raises it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Literal

from msgspec import Struct, field

from gemma4_ft.errors import Gemma4Error

Severity = Literal["error", "warning"]


@dataclass(frozen=True, slots=True)
class Code:
    """A kind of fault. `name` is stable, since scripts depend on it; `remedy` is the way out, as a sentence."""

    name: str
    severity: Severity
    remedy: str

    def at(self, file: str, line: int, message: str, subject: str = "") -> "Finding":
        return Finding(file, line, self.name, self.severity, message, self.remedy, subject)


@dataclass(frozen=True)
class Finding:
    """Findings of one code with the same `subject`, such as a column, are reported once for the whole dataset."""

    file: str
    line: int
    code: str
    severity: Severity
    message: str
    remedy: str
    subject: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}  {self.severity}  {self.code}\n  {self.message}\n  {self.remedy}"


class RecordStopped(Gemma4Error):
    """A record goes no further: it is rejected if the code is an error, and dropped if it is a warning."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return f"{self.message} {self.code.remedy}"


class Reading(Struct, frozen=True, cache_hash=True):
    """How a record was read. Records of one shape share one.

    `uses` pairs each key with what became of it. `classes` pairs a label or split column with the class of its value,
    for the checks that only the whole source can settle.
    """

    dialect: str
    uses: tuple[tuple[str, str], ...]
    classes: tuple[tuple[str, str], ...] = ()


class Notes(Struct):
    """The findings about one record, and counts of what was done to it on purpose.

    Every record has one, which may travel between processes, so it is made of types that pickle in C.
    """

    file: str = "<record>"
    line: int = 1
    findings: list[Finding] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=partial(defaultdict, int))
    reading: Reading | None = None

    def add(self, code: Code, message: str, subject: str = "") -> None:
        self.findings.append(code.at(self.file, self.line, message, subject))

    @property
    def rejected(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)
