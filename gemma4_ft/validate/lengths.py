"""The distribution of lengths, in bounded memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from gemma4_ft.findings import Code, Finding

LENGTH_OUTLIER = Code("length-outlier", "warning", "Look at the record, or pass --max-length with --overlong drop.")

_EXACT_BITS = 11
_OUTLIER_FACTOR, _OUTLIER_TOKENS = 4, 4096


@dataclass
class Lengths:
    """How many records have each length. Lengths over 2,048 are rounded down by less than 0.1%; `longest` is exact."""

    counts: Counter[int] = field(default_factory=Counter)
    longest: int = 0
    longest_at: tuple[str, int] = ("", 0)

    def add(self, length: int, file: str, line: int) -> None:
        spare = max(length.bit_length() - _EXACT_BITS, 0)
        self.counts[length >> spare << spare] += 1
        if length > self.longest:
            self.longest, self.longest_at = length, (file, line)

    def percentile(self, percent: int) -> int:
        left = self.counts.total() * percent / 100
        for length in sorted(self.counts):
            if (left := left - self.counts[length]) <= 0:
                return length
        return 0

    def findings(self) -> Iterator[Finding]:
        usual = self.percentile(99)
        if self.longest > max(_OUTLIER_FACTOR * usual, _OUTLIER_TOKENS):
            message = (
                f"A step has {self.longest:,} tokens, while 99% of the records stay within {usual:,}."
                " The longest step decides how much memory training needs."
            )
            yield LENGTH_OUTLIER.at(*self.longest_at, message)
