"""API logs: a request, perhaps in an envelope, and perhaps the response that it got."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read import endings
from gemma4_ft.read.columns import NAMES, first, folded, is_filled
from gemma4_ft.read.dialects import streams
from gemma4_ft.read.dialects.roles import is_message, role_of
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.values import embedded

MISSING_HISTORY = Code("missing-history", "error", "Export the whole conversation, not only its last request.")
OTHER_CHOICES = Code("other-choices", "warning", "Write a record for each choice to train on all of them.")

_REQUESTS = (
    "request",
    "request_body",
    "body",
    "responses_create_params",
    "input_body_json",
    "payload",
    "kwargs",
    "params",
)
_ENVELOPES = (*_REQUESTS, "input", "inputs", "config")
_INSIDE = frozenset({"messages", "contents", "input", "body", "tools", "system_instruction", "input_body_json"})
_STORED = ("previous_response_id", "cached_content", "cachedcontent", "previous_interaction_id")
KEYS = frozenset({*_ENVELOPES, *_STORED, "conversation", "prompt"})
OPENINGS = ("{", "[", "data:", "event:")
_RESPONSE_HOLDERS = ("body", "output_body_json", "response", "message", "messages", "output", "generations", "content")
_TEXT_KEYS = ("text", "output_text", "generated_text", "completion", "generation", "response", "content", "output")
_LOG_MARKS = ('"assistant"', "'assistant'", '"gpt"', "candidates", "function_call", "error", "choices", "Reason")


def open_request(record: Columns) -> bool:
    """Lift the fields of a request out of its envelopes. Returns whether there was one."""
    if KEYS.isdisjoint(record):
        return False
    while name := next((name for name in filter(record.__contains__, _ENVELOPES) if _is_envelope(name, record)), None):
        for key, value in folded(embedded(record.pop(name))).items():
            if is_filled(record.get(key)) and record[key] != value:
                record.aside[key] = record[key]
            record[key] = value
        record.is_request = True
    if is_example := _is_example(record):
        record.update(folded(record.pop("inputs")) | folded(record.pop("outputs")))
    if is_example or record.is_request:
        record.find_parts()
    if earlier := _stored_history(record):
        raise RecordStopped(MISSING_HISTORY, f"The conversation continues {earlier!r:.80}, which only the vendor has.")
    return is_example or record.is_request


def _is_example(record: Columns) -> bool:
    """LangSmith keeps the columns of a table in two objects."""
    if "inputs" not in record or record.mapped:
        return False
    asks = not folded(record["inputs"]).keys().isdisjoint(NAMES["prompt"])
    return asks and not folded(record.get("outputs")).keys().isdisjoint(NAMES["response"])


def _is_envelope(name: str, record: Columns) -> bool:
    if name in record.mapped:
        return False
    inner = embedded(record[name]) if name in _REQUESTS else record[name]
    if not isinstance(inner, dict):
        return False
    keys = folded(inner).keys()
    if name in ("params", "kwargs", "payload"):  # They may as well hold the arguments of a call.
        return "messages" in keys or "contents" in keys
    return not keys.isdisjoint(_INSIDE) or (name in _REQUESTS and not keys.isdisjoint(NAMES["prompt"]))


def _stored_history(record: Columns) -> Json:
    if earlier := first(record, _STORED):
        return earlier
    if record.is_request and isinstance(tokens := record.get("context"), list) and tokens and type(tokens[0]) is int:
        return "the tokens in its context"  # Ollama
    for name, prefix in (("conversation", "conv_"), ("prompt", "pmpt_")):
        if "input" in record and name in record:
            stored = folded(record[name]).get("id", record[name])
            if isinstance(stored, str) and stored and (stored.startswith(prefix) or _is_stored_id(name, record)):
                return stored
    return None


def _is_stored_id(name: str, record: Columns) -> bool:
    return name == "conversation" and (record.is_request or isinstance(record["input"], list))


def take_own_response(record: Columns) -> Json:
    """A log may merge the response's fields with the request's. A quiz has `choices` too, but of another shape."""
    choices = record.get("choices")
    if isinstance(choices, list) and any(folded(choice).keys() & {"message", "finish_reason"} for choice in choices):
        return {"choices": record.use("choices", "response")}
    if "contents" in record and "candidates" in record:
        return {"candidates": record.use("candidates", "response")}
    if "messages" in record and is_filled(first(record, ("chunks", "events", "stream_chunks", "response_chunks"))):
        name = next(name for name in record if name.endswith(("chunks", "events")) and is_filled(record[name]))
        return record.use(name, "response") if streams.is_stream(record[name]) else None
    return None


def parse_logged(answer: Json) -> Json:
    """The response that a string spells, as JSON or as server-sent events. Any other answer comes back as it is."""
    if not (isinstance(answer, str) and answer.startswith(OPENINGS)):
        return answer
    if answer.startswith(("data:", "event:")):
        return streams.server_sent_events(answer) or answer
    if any(mark in answer for mark in _LOG_MARKS):
        return embedded(answer)
    return answer


def reply_in(response: Json, draft: Draft, is_logged: bool = False) -> list[Json] | None:
    """The messages in an API response, or None if it is not one. Raises `RecordStopped` if it failed or was cut.

    Unless the response `is_logged`, it may be data that the model wrote, in which `error` or `status` mean nothing.
    """
    if isinstance(response, list):
        return _reply_in_list(response, draft, is_logged)
    if not isinstance(response, dict):
        return None
    fields = folded(response)
    if _is_reply_message(response, fields):
        return [response]
    is_logged = is_logged or _has_signs_of_api(fields)
    if is_logged:
        endings.check_ending(fields, "The response")
    if "parts" in fields:
        return [{**response, "role": "model"}]
    if isinstance(choices := first(fields, ("choices", "candidates")), list) and isinstance(choices[0], dict):
        if not (is_logged or folded(choices[0]).keys() & {"message", "content", "index", *endings.REASON_KEYS}):
            return None
        if len(choices) > 1:
            draft.notes.add(OTHER_CHOICES, f"The response has {len(choices)} choices, and only the first is read.")
        return reply_in(choices[0], draft, is_logged=True)
    for name in filter(fields.__contains__, _RESPONSE_HOLDERS):
        inner = parse_logged(fields[name]) if is_logged and name.endswith(("body", "json")) else fields[name]
        if reply := reply_in(inner, draft, is_logged):
            return reply
    if is_logged and isinstance(first(fields, _TEXT_KEYS), str | list):
        return [{"role": "assistant", "content": first(fields, _TEXT_KEYS), **_reply_extras(fields)}]
    return None


def _reply_extras(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: fields[name] for name in (*NAMES["thought"], *NAMES["calls"]) if name in fields}


def _reply_in_list(items: list[Json], draft: Draft, is_logged: bool) -> list[Json] | None:
    if streams.is_stream(items):
        draft.saw("streamed")
        return reply_in(streams.joined(items), draft, is_logged=True)
    if items and all(isinstance(item, dict) and _is_reply_message(item, folded(item)) for item in items):
        return items
    if len(items) == 1 and isinstance(items[0], list | dict):  # LangChain's generations, or a pipeline's output
        return reply_in(items[0], draft, is_logged and "type" not in folded(items[0]))
    return None


def _is_reply_message(response: dict[str, Json], fields: dict[str, Json]) -> bool:
    """An answer in JSON may have a `role` or a `from` of its own: a job, or an address."""
    if "function" in fields and "content" not in fields:  # a call, whose type is also the name of a role
        return False
    if role_of(response) is not None or fields.keys() >= {"role", "content"} or fields.keys() >= {"from", "value"}:
        return True
    return is_message(response) and fields.keys().isdisjoint(("role", "from", "parts"))


def _has_signs_of_api(fields: dict[str, Json]) -> bool:
    if not fields.keys().isdisjoint((*endings.REASON_KEYS, "prompt_feedback", "usage_metadata")):
        return True
    if any("tokens" in key for key in folded(fields.get("usage"))):
        return True
    if fields.get("object") in ("response", "error") or fields.keys() >= {"status_code", "body"}:
        return True
    if isinstance(output := fields.get("output"), list) and output and is_message(output[0]):
        return True
    return "error" in fields and (len(fields) == 1 or "message" in folded(fields["error"]))
