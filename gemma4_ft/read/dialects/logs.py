"""API logs: a request, perhaps in an envelope, and perhaps the response that it got."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import first, folded
from gemma4_ft.read.dialects.chat import is_message
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.values import embedded

MISSING_HISTORY = Code("missing-history", "error", "Export the whole conversation, not only its last request.")
CUT_ANSWER = Code("cut-answer", "error", "Drop the record, or generate the answer again with a higher limit.")
OTHER_CHOICES = Code("other-choices", "warning", "Write a record for each choice to train on all of them.")

_ENVELOPES = ("request", "request_body", "body", "responses_create_params", "input", "inputs", "config")
_INSIDE = ("messages", "contents", "input", "body", "tools", "system_instruction", "systemInstruction")
_CUT = ("length", "max_tokens", "MAX_TOKENS", "content_filter")


def open_request(record: dict[str, Json]) -> dict[str, Json]:
    """The record with the fields of its request at the top."""
    for name in filter(record.__contains__, _ENVELOPES):
        inner = record[name] if name.startswith("input") else embedded(record[name])
        if isinstance(inner, dict) and any(key in inner for key in _INSIDE):
            return open_request({key: value for key, value in record.items() if key != name} | folded(inner))
    if earlier := first(record, ("previous_response_id", "cachedcontent", "cached_content")):
        raise RecordStopped(MISSING_HISTORY, f"The conversation continues {earlier!r:.80}, which only the vendor has.")
    return record


def reply_in(response: Json, draft: Draft) -> list[Json] | None:
    """The messages in an API response, or None if it is not one."""
    if isinstance(response, list):
        return response if response and all(map(is_message, response)) else None
    if not isinstance(response, dict):
        return None
    reason = first(response, ("finish_reason", "finishReason", "stop_reason"))
    if reason in _CUT or response.get("status") == "incomplete":
        raise RecordStopped(CUT_ANSWER, f"The response was cut short ({reason or 'incomplete'}), but would end a turn.")
    if "role" in response or "from" in response:
        return [response]
    if "parts" in response:
        return [{**response, "role": "model"}]
    if isinstance(choices := first(response, ("choices", "candidates")), list):
        if len(choices) > 1:
            draft.notes.add(OTHER_CHOICES, f"The response has {len(choices)} choices, and only the first is read.")
        choice = choices[0]
        is_legacy = isinstance(choice, dict) and isinstance(choice.get("text"), str)
        return reply_in({**choice, "role": "assistant"} if is_legacy else choice, draft)
    return reply_in(first(response, ("body", "message", "messages", "output", "content")), draft)
