"""What a pass over a dataset found."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Finding
from gemma4_ft.pipeline.stream import Outcome
from gemma4_ft.validate.account import Account
from gemma4_ft.validate.lengths import Lengths

_MOST_SUBJECTS = 10_000


@dataclass
class Summary:
    """`findings` holds the first `examples` of each code, or all if that is None; `codes` counts every one.

    A fault of a whole column is one finding and one error, though `codes` counts each of its records. `on_finding` is
    told of every finding. `lengths` has each record's longest step, if a validation had a model. `account` says how
    the files were read.
    """

    examples: int | None = None
    records: int = 0
    errors: int = 0
    warnings: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    codes: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    findings: list[Finding] = field(default_factory=list)
    lengths: Lengths = field(default_factory=Lengths)
    on_finding: Callable[[Finding], object] | None = field(default=None, repr=False, compare=False)
    account: Account = field(default_factory=Account, repr=False, compare=False)
    _reported: Counter[str] = field(default_factory=Counter, repr=False, compare=False)
    _subjects: set[tuple[str, str]] = field(default_factory=set, repr=False, compare=False)

    @property
    def kept(self) -> int:
        return self.statuses["kept"]

    def add(self, outcome: Outcome[Any]) -> None:
        self.records += 1
        self.statuses[outcome.status] += 1
        self.account.add(outcome.notes, outcome.status == "dropped")
        for name, count in outcome.notes.counts.items():
            self.counts[name] += count
        for finding in outcome.notes.findings:
            self.add_finding(finding)

    def end_source(self) -> bool:
        """Add the errors that only the whole source shows. True if there is one: skipping records cannot mend it."""
        findings = self.account.end_source()
        for finding in findings:
            self.add_finding(finding)
        return bool(findings)

    def add_finding(self, finding: Finding) -> None:
        self.codes[finding.code] += 1
        if finding.subject:
            if (finding.code, finding.subject) in self._subjects:
                return
            if len(self._subjects) < _MOST_SUBJECTS:
                self._subjects.add((finding.code, finding.subject))
        self.errors += finding.severity == "error"
        self.warnings += finding.severity == "warning"
        self._reported[finding.code] += 1
        if self.examples is None or self._reported[finding.code] <= self.examples:
            self.findings.append(finding)
        if self.on_finding:
            self.on_finding(finding)


class InvalidData(Gemma4Error):
    """The data cannot be used as it is. `summary` has the findings."""

    def __init__(self, conclusion: str, summary: Summary) -> None:
        errors = [finding for finding in summary.findings if finding.severity == "error"] or summary.findings
        super().__init__("\n".join([*map(str, errors[:3]), conclusion]))
        self.conclusion, self.summary = conclusion, summary
