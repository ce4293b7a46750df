"""The parts of Gemini and Vertex AI, which have no type: the one key that is filled says what each is."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import folded
from gemma4_ft.read.draft import Draft, Role
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.media import file_from
from gemma4_ft.read.values import as_text, embedded

_CODE_TOOL = "code_execution"
_METADATA = frozenset({"thought", "thought_signature", "media_resolution", "part_metadata"})


def read_part(role: Role, part: Fields, draft: Draft) -> bool:
    """Whether the part is one of Gemini's."""
    draft.padded |= role == "user" and part.get("function_call", ()) is None
    if (call := part.take("function_call")) is not None:
        draft.calls([call])
    elif isinstance(given := embedded(part.get("function_response")), dict):
        del part["function_response"]
        result = draft.open(given, "part")
        response = result.pop("response", None)
        draft.result({} if response is None else response, result.take("id"), result.take("name"))
        for inner in result.take("parts") or ():
            if isinstance(inner, dict):
                read_part("tool", draft.open(inner, "part"), draft)
    elif code := part.take("executable_code"):
        draft.call(_CODE_TOOL, code)
    elif outcome := part.take("code_execution_result"):
        draft.result(outcome, name=_CODE_TOOL)
    elif blob := part.take("inline_data", "file_data"):
        _blob(role, folded(embedded(blob)), draft)
    elif part.get("text") is not None and part.get("thought") is True and role == "model":
        draft.think(part.pop("text"))
    elif part.get("text") is not None:
        draft.say(role, as_text(part.pop("text")))
    else:
        return folded(part).keys() <= _METADATA
    return True


def _blob(role: Role, blob: dict[str, Json], draft: Draft) -> None:
    if item := file_from(str(blob.get("mime_type", "image/")), blob.get("file_uri", blob), draft):
        draft.say(role, item)
