"""The parts of Gemini and Vertex AI, with keys in either camel case or snake case."""

from gemma4_ft.conversation import Json
from gemma4_ft.read.columns import first
from gemma4_ft.read.draft import BAD_MESSAGE, UNSUPPORTED_CONTENT, Draft, Role
from gemma4_ft.read.media import media_from, video_found
from gemma4_ft.read.values import as_text, describe, embedded

_CODE_TOOL = "code_execution"
_METADATA = frozenset({"thought", "thoughtsignature", "mediaresolution", "partmetadata"})


def read_parts(role: Role, content: dict[str, Json], draft: Draft) -> None:
    parts = content["parts"]
    if role == "model":
        draft.turn(role)
    for part in parts if isinstance(parts, list) else [parts]:
        if isinstance(part, str):
            draft.say(role, part)
        elif isinstance(part, dict):
            draft.padded |= role == "user" and None in (part.get("functionCall", ()), part.get("function_call", ()))
            _part(role, _fields(part), draft)
        else:
            draft.fault(BAD_MESSAGE, f"has a part that is {describe(part)}")


def _fields(value: Json) -> dict[str, Json]:
    if not isinstance(value := embedded(value), dict):
        return {}
    return {str(key).replace("_", "").lower(): item for key, item in value.items() if item is not None}


def _part(role: Role, part: dict[str, Json], draft: Draft) -> None:
    if "functioncall" in part:
        call = _fields(part["functioncall"])
        draft.call(call.get("name"), call.get("args"), call.get("id"))
    elif "functionresponse" in part:
        result = _fields(part["functionresponse"])
        draft.result(result.get("response", {}), result.get("id"), result.get("name"))
        if "parts" in result:
            read_parts("tool", result, draft)
    elif "executablecode" in part:
        draft.call(_CODE_TOOL, part["executablecode"])
    elif "codeexecutionresult" in part:
        draft.result(part["codeexecutionresult"], name=_CODE_TOOL)
    elif blob := first(part, ("inlinedata", "filedata")):
        _blob(role, _fields(blob), draft)
    elif "text" in part and part.get("thought") and role == "model":
        draft.think(part["text"])
    elif "text" in part:
        draft.say(role, as_text(part["text"]))
    elif unknown := sorted(part.keys() - _METADATA):
        draft.fault(UNSUPPORTED_CONTENT, f"has a part with {', '.join(unknown):.80}, which Gemma 4 cannot hold")


def _blob(role: Role, blob: dict[str, Json], draft: Draft) -> None:
    mime_type, source = str(blob.get("mimetype", "image/")), blob.get("fileuri", blob)
    if mime_type.startswith(("image/", "audio/")):
        draft.say(role, media_from("image" if mime_type.startswith("image/") else "audio", source))
    elif mime_type.startswith("video/"):
        raise video_found()
    else:
        draft.fault(UNSUPPORTED_CONTENT, f"has a file of type {mime_type:.60}, which Gemma 4 cannot read")
