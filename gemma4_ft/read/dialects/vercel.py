"""The parts that only Vercel's AI SDK has. One message holds a whole turn: each call with its result, and the text."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import folded
from gemma4_ft.read.draft import Draft, Role, Turn
from gemma4_ft.read.endings import CUT_ANSWER
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.media import file_from

_OUTPUT_TYPES = ("text", "json", "error-text", "error-json", "content")


def read_part(role: Role, kind: str, part: Fields, draft: Draft) -> bool:
    """Whether the part is one of Vercel's."""
    if kind == "step-start":
        draft.step_ended = True
    elif kind in ("source", "source-url", "source-document") or kind.startswith("data-"):
        part.clear()  # The app shows these, and the SDK never sends them to a model.
        draft.uses.append((f"part.{kind}", "bookkeeping"))
    elif kind == "file" and (mime_type := part.take("media_type", "mime_type")):
        source = part.take("url") or {"data": part.take("data")}
        if item := file_from(str(mime_type), source, draft):
            draft.say(role, item)
    elif kind == "tool-invocation" and role == "model" and isinstance(part.get("tool_invocation"), dict):
        _call(draft.open(part.pop("tool_invocation"), "call"), None, draft)
    elif role == "model" and (kind.startswith("tool-") or kind == "dynamic-tool"):
        _call(part, kind.removeprefix("tool-"), draft)
    else:
        return False
    draft.saw("Vercel")
    return True


def read_attachments(role: Role, message: Fields, draft: Draft) -> None:
    attachments = message.take("experimental_attachments") or []
    for attachment in map(folded, attachments if isinstance(attachments, list) else [attachments]):
        if item := file_from(str(attachment.get("content_type")), attachment.get("url"), draft):
            draft.say(role, item)


def check_state(part: Fields, draft: Draft) -> None:
    if part.get("state") in ("streaming", "input-streaming", "partial-call"):
        draft.fault(CUT_ANSWER, "was saved while it was still being written")


def unwrap_output(output: Json) -> Json:
    if isinstance(output, dict) and output.keys() == {"type", "value"} and output["type"] in _OUTPUT_TYPES:
        return output["value"]
    return output


def _call(call: Fields, name: str | None, draft: Draft) -> None:
    """Calls with no `step-start` between them were made together, so all of them stand before their results."""
    check_state(call, draft)
    results: list[Turn] = []
    if not draft.step_ended:
        while draft.turns[-1].role == "tool" and draft.turns[-1].number == draft.number:
            results.insert(0, draft.turns.pop())
    draft.step_ended = False
    key = call.take("tool_call_id")
    draft.call(call.take("tool_name") or name, call.take("input", "args"), key)
    draft.turns += results
    for holder in ("output", "result", "error_text"):
        if call.get(holder) is not None:
            draft.result(call.pop(holder), key)
            break
