"""How a logged generation ended. An error, a blocked prompt or an answer that was cut is never trained."""

import re
from collections.abc import Mapping

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import first, fold, folded
from gemma4_ft.read.values import scalar

CUT_ANSWER = Code("cut-answer", "error", "Drop the record with --skip-invalid, or generate the answer again.")
FAILED_REQUEST = Code(
    "failed-request", "error", "Drop the record with --skip-invalid. If the key means something else, --ignore it."
)

REASON_KEYS = ("finish_reason", "stop_reason", "done_reason", "finish_details", "completion_reason")
_ERROR_KEYS = ("error", "errors", "error_message", "exception", "is_error")
_CODE_KEYS = ("status_code", "http_status", "status")
_CUT_FLAGS = ("truncated", "is_truncated", "incomplete", "interrupted", "aborted", "blocked", "incomplete_details")
_HOLDERS = ("response_metadata", "generation_info", "metadata", "prompt_feedback")
KEYS = frozenset({*REASON_KEYS, *_ERROR_KEYS, *_CODE_KEYS, *_CUT_FLAGS, *_HOLDERS, "done", "finish"})

# Vendors keep adding reasons to cut an answer, so only the good ones are listed.
_FINISHED = re.compile(
    r"(\w+_)?stop(ped)?|stop_\w+|end(_turn|_of_\w+)?|eos(_token)?|tool_(calls?|use)|function_call|completed?|finish(ed)?"
    r"|done|success|ok|submit(ted)?|none|null|nan|\W.*"
)
_FAILED = frozenset({"error", "errored", "failed", "timeout", "timed_out", "rate_limited", "blocked"})
_CUT = frozenset({"incomplete", "truncated"})
# In a table these are as likely the status of a ticket or an order.
_UNFINISHED = frozenset({"in_progress", "queued", "streaming", "cancelled", "canceled", "aborted", "interrupted"})
_ERROR_TEXT = re.compile(
    r"\s*(Error code: [45]\d\d - |API Error: |\[?(API )?(Error|ERROR)\]?:? (\(?[45]\d\d\b|Rate limit|Request timed out)"
    r"|(\w+\.)*(RateLimit|API(Connection|Timeout|Status)?|InternalServer|BadRequest|Authentication)Error[:(]"
    r"|Rate limit (reached for |exceeded\W*$)|429 Too Many Requests\W*$)"
)


_HTTP_ERROR = re.compile(
    r"(\A|>)\s*([45]\d\d )?(Bad Gateway|Gateway Time-?out|Service Unavailable|Internal Server Error|Too Many Requests)"
    r"\W*(<|\Z)"
)


def check_ending(holder: Mapping[str, Json], subject: str, is_column: bool = False) -> None:
    """`holder` is a record, a response or a model's message, with folded keys. Raises `RecordStopped`."""
    if KEYS.isdisjoint(holder):
        return
    for key in _ERROR_KEYS:
        if (error := scalar(holder.get(key))) and str(error).lower() not in ("none", "no", "n/a", "{}", "[]"):
            raise RecordStopped(FAILED_REQUEST, f"{subject} has the key {key!r}, so it is no answer: {error!r:.120}.")
    for key in _CODE_KEYS:
        status = scalar(holder.get(key))
        word = fold(status) if isinstance(status, str) else ""
        if word in _FAILED or (isinstance(status, int) and 400 <= status < 600):
            raise RecordStopped(FAILED_REQUEST, f"{subject} has the {key} {status!r}, so it is no answer.")
        if word in _CUT or (word in _UNFINISHED and not is_column):
            raise _cut(subject, f"{key} {status}")
    _check_reason(holder, subject)
    for key in _CUT_FLAGS:
        if (flag := scalar(holder.get(key))) is True or (flag and isinstance(flag, dict)):
            raise _cut(subject, key)
    if holder.get("finish") in ("length", "max_tokens"):  # Under this name, other words may be a colour.
        raise _cut(subject, holder["finish"])
    if holder.get("done") is False and not is_column:
        raise _cut(subject, "done is false")
    for key in _HOLDERS:
        if inner := folded(holder.get(key)):
            if reason := inner.get("block_reason"):
                raise RecordStopped(FAILED_REQUEST, f"The prompt was blocked ({reason!s:.60}), so there is no answer.")
            _check_reason(inner, subject)


def check_answer_text(text: str, is_logged: bool = False) -> None:
    """Scripts that gather answers often store the client's exception in the place of one."""
    if _ERROR_TEXT.match(text) or (is_logged and _HTTP_ERROR.search(text, 0, 200)):
        raise RecordStopped(FAILED_REQUEST, f"The answer is the error message of an API: {text!r:.120}.")


def _check_reason(holder: Mapping[str, Json], subject: str) -> None:
    reason = first(holder, REASON_KEYS)
    if isinstance(reason, dict):
        reason = first(reason, ("type", "reason", "unified"))
    if str(holder.get("native_finish_reason")).lower() in (
        "max_tokens",
        "length",
        "safety",
        "recitation",
    ):  # via a router
        raise _cut(subject, holder["native_finish_reason"])
    if type(number := holder.get("finish_reason")) is int and number > 1:  # Gemini's SDK numbers them, and 1 is STOP.
        raise _cut(subject, f"finish_reason {number}")
    if isinstance(reason := scalar(reason), str) and not _FINISHED.fullmatch(fold(reason.rpartition("Reason.")[2])):
        raise _cut(subject, reason)


def _cut(subject: str, reason: str) -> RecordStopped:
    return RecordStopped(CUT_ANSWER, f"{subject} was cut short ({reason:.60}). The model would learn to stop there.")
