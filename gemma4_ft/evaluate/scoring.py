"""Judge replies against the data, and sum the verdicts up."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from gemma4_ft.conversation import Call, Json, Model
from gemma4_ft.generate.replies import Reply

_Z = 1.96


class Verdict(NamedTuple):
    """True is good, gravest fault first. None: the measure does not apply to this step."""

    stops: bool
    calls_parse: bool | None
    right_decision: bool
    right_tool: bool | None
    right_arguments: bool | None
    no_stray_channel: bool
    same_answer: bool | None


def judge(reply: Reply, expected: Model) -> Verdict:
    """Only what a client could use is a call or an answer. The order of parallel calls does not count."""
    tried, calls = reply.calls != [], reply.calls or []
    text = reply.step.text if reply.step and reply.stopped and not tried else None
    names = sorted(call.name for call in calls) == sorted(call.name for call in expected.calls)
    return Verdict(
        stops=reply.stopped,
        calls_parse=reply.calls is not None if tried else None,
        right_decision=bool(calls) if expected.calls else text is not None,
        right_tool=names if expected.calls else None,
        right_arguments=_same_calls(calls, expected.calls) if expected.calls else None,
        no_stray_channel=not reply.stray_channel,
        same_answer=None if expected.calls else text == expected.text.strip(),
    )


def share(outcomes: Iterable[tuple[int, bool | None]]) -> dict[str, Json]:
    """The count of true outcomes, each given with its conversation, and the 95% Wilson interval of their share.

    Steps of one conversation tend to fail together. The interval widens by the design effect that this gives.
    """
    groups: defaultdict[int, list[bool]] = defaultdict(list)
    for conversation, outcome in outcomes:
        if outcome is not None:
            groups[conversation].append(outcome)
    count, total = sum(map(sum, groups.values())), sum(map(len, groups.values()))
    if not total:
        return {"count": 0, "of": 0, "share": None, "interval": None}
    p, n = count / total, float(total)
    if 0 < count < total:
        n /= max(sum((sum(group) - p * len(group)) ** 2 for group in groups.values()) / (total * p * (1 - p)), 1)
    centre, reach = p + _Z**2 / (2 * n), _Z * math.sqrt(p * (1 - p) / n + _Z**2 / (4 * n**2))
    interval = [min(max(end / (1 + _Z**2 / n), 0.0), 1.0) for end in (centre - reach, centre + reach)]
    return {"count": count, "of": total, "share": p, "interval": interval}


def lengths(counts: list[int]) -> dict[str, float] | None:
    if not counts:
        return None
    return {"mean": statistics.fmean(counts), "median": statistics.median(counts), "most": max(counts)}


def _same_calls(found: list[Call], expected: list[Call]) -> bool:
    left = list(expected)
    for call in found:
        same = (n for n, each in enumerate(left) if each.name == call.name and _same(each.arguments, call.arguments))
        if (match := next(same, None)) is None:
            return False
        del left[match]
    return not left


def _same(a: Json, b: Json) -> bool:
    """Equal as JSON: 1 is 1.0, and is neither true nor "1"."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    return a == b and isinstance(a, bool) == isinstance(b, bool)
