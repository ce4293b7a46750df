"""The content of a message: text, or the typed parts of OpenAI, Anthropic, LlamaFactory and transformers."""

from gemma4_ft.conversation import Json, Media, MediaKind
from gemma4_ft.read.columns import first
from gemma4_ft.read.draft import BAD_MESSAGE, HIDDEN_THOUGHT, TEXT, UNSUPPORTED_CONTENT, Draft, Role
from gemma4_ft.read.media import media_from, video_found
from gemma4_ft.read.values import as_text, describe

_TEXTS = frozenset({"text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"})
_THOUGHTS = frozenset({"thinking", "reasoning", "redacted_thinking"})
_CALLS = frozenset({"tool_use", "server_tool_use", "mcp_tool_use"})
_VIDEOS = frozenset({"video", "video_url", "input_video"})
_MEDIA: dict[str, MediaKind] = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
_IN_RESULTS = frozenset({*_TEXTS, *_MEDIA, *_VIDEOS, "document", "input_file"})
_TEXT_KEYS = ("text", "value", "content", "refusal")


def read_content(role: Role, content: Json, draft: Draft) -> None:
    if isinstance(content, str):
        draft.say(role, content)
    elif isinstance(content, list):
        for part in content:
            if isinstance(part, dict):
                _part(role, part, draft)
            else:
                read_content(role, part, draft)
    elif isinstance(content, dict) and _kind(content) in _IN_RESULTS:
        _part(role, content, draft)
    elif content is not None:
        draft.say(role, as_text(content))


def read_result(content: Json, key: Json, name: Json, draft: Draft) -> None:
    """A list is the result's parts if it looks like parts, and otherwise the value that the tool returned."""
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        if all(_kind(part).endswith("tool_result") for part in content):
            read_content("user", content, draft)
            return
        if all(map(_is_result_part, content)):
            draft.result(TEXT, key, name)
            read_content("tool", content, draft)
            return
    draft.result("" if content is None else content, key, name)


def _kind(part: dict[str, Json]) -> str:
    kind = part.get("type")
    if isinstance(kind, str):
        return kind.lower()
    filled = [key for key, value in part.items() if value is not None]
    return filled[0] if len(filled) == 1 and filled[0] in _IN_RESULTS else ""


def _is_result_part(part: dict[str, Json]) -> bool:
    kind = _kind(part)
    return "type" in part and kind in _IN_RESULTS and (kind not in _TEXTS or any(key in part for key in _TEXT_KEYS))


def _part(role: Role, part: dict[str, Json], draft: Draft) -> None:
    kind = _kind(part)
    if kind in _TEXTS:
        draft.padded |= part.get("input", ()) is None
        if (text := first(part, _TEXT_KEYS)) is None and not any(key in part for key in _TEXT_KEYS):
            draft.fault(BAD_MESSAGE, f"has a text part with no text: it is {describe(part)}")
        draft.say(role, "" if text is None else as_text(text.get("value", text) if isinstance(text, dict) else text))
    elif kind in _MEDIA:
        draft.say(role, _media(_MEDIA[kind], kind, part))
    elif kind in _VIDEOS:
        raise video_found()
    elif kind.endswith("tool_result"):
        _tool_result(part, draft)
    elif kind == "document" and isinstance(source := part.get("source"), dict) and source.get("type") == "text":
        read_content(role, source.get("data"), draft)
    elif role == "model" and (kind in _THOUGHTS or kind.startswith("reasoning.")):
        _thought(part, draft)
    elif role == "model" and kind in _CALLS:
        draft.call(part.get("name"), part.get("input"), part.get("id"))
    elif role == "model" and kind in ("tool_call", "function_call"):
        draft.calls(first(part, ("value", kind)) or part)
    else:
        what = f"a part of type {kind!r:.40}" if kind else f"a part that is {describe(part)}"
        draft.fault(UNSUPPORTED_CONTENT, f"has {what}, which a {role} turn of Gemma 4 cannot hold")


def _media(kind: MediaKind, name: str, part: dict[str, Json]) -> Media:
    """A part that names no source stands for the next item of the record's media column."""
    source = first(part, (name, kind, f"{kind}_url", "source", "value", "url", "path"))
    if source is None and first(part, ("data", "bytes", "file_id")):
        source = part
    return Media(kind, "") if source is None else media_from(kind, source)


def _thought(part: dict[str, Json], draft: Draft) -> None:
    thought = first(part, ("thinking", "reasoning", "summary", *_TEXT_KEYS))
    if thought is None and first(part, ("signature", "data")):
        draft.fault(HIDDEN_THOUGHT, "has a thought that its vendor encrypted")
    for item in thought if isinstance(thought, list) else [thought or ""]:
        draft.think(item.get("text") if isinstance(item, dict) else item)


def _tool_result(part: dict[str, Json], draft: Draft) -> None:
    content = first(part, ("content", "value"))
    items = content if isinstance(content, list) else [content]
    if any(isinstance(item, dict) and item.get("encrypted_content") for item in items):
        draft.fault(UNSUPPORTED_CONTENT, "has an encrypted tool result. The model would learn to make up what it says")
    read_result(content, first(part, ("tool_use_id", "tool_call_id")), None, draft)
