"""What a user may say about memory."""

import re
from dataclasses import dataclass

from gemma4_ft.errors import UsageError


@dataclass(frozen=True)
class MemoryOptions:
    """All follow from free memory by default. `limit` is the size of a card, such as "24GB"."""

    limit: str | None = None
    token_budget: int | None = None
    recompute_layers: int | None = None

    def __post_init__(self) -> None:
        if self.limit is not None and not re.fullmatch(r"\d+(\.\d+)? ?Gi?B?", self.limit, re.IGNORECASE):
            raise UsageError(f"The memory limit {self.limit!r} is not a size. Write it like 24GB.")
        if (self.token_budget is not None and self.token_budget < 16) or (self.recompute_layers or 0) < 0:
            raise UsageError("memory.token_budget must be at least 16, and memory.recompute_layers at least 0.")

    @property
    def limit_gib(self) -> float | None:
        """Cards are sold in GB and built in GiB, so both spellings mean GiB."""
        return None if self.limit is None else float(self.limit.upper().rstrip(" GIB"))
