"""The content of a message: text, or the typed parts of OpenAI, Anthropic, LlamaFactory and transformers."""

from gemma4_ft.conversation import Json, Media, MediaKind
from gemma4_ft.read.columns import first, fold
from gemma4_ft.read.dialects import bedrock, gemini, vercel
from gemma4_ft.read.draft import BAD_MESSAGE, HIDDEN_THOUGHT, TEXT, UNSUPPORTED_CONTENT, Draft, Role
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.media import media_from, video_found
from gemma4_ft.read.values import as_text, describe

_TEXTS = frozenset({"text", "input_text", "output_text", "refusal", "summary_text", "reasoning_text"})
_THOUGHTS = frozenset({"thinking", "reasoning", "thought", "redacted_thinking", "redacted_reasoning"})
_CALLS = frozenset({"tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "function_call", "function"})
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
_RESULTS = ("tool_result", "tool_call_response")
_TEXT_KEYS = ("text", "value", "content", "refusal")


def read_content(role: Role, content: Json, draft: Draft) -> None:
    """An object that is not plainly a part is data, such as an answer in JSON."""
    if isinstance(content, str):
        draft.say(role, content)
    elif isinstance(content, list) or (isinstance(content, dict) and _kind(content) in _IN_RESULTS):
        read_parts(role, content, draft)
    elif content is not None:
        draft.say(role, as_text(content))


def read_parts(role: Role, parts: Json, draft: Draft) -> None:
    parts = parts if isinstance(parts, list) else [parts]
    for part in _with_citations_joined(parts) if role == "model" and len(parts) > 1 else parts:
        if not isinstance(part, dict):
            read_content(role, part, draft)
        elif len(part) == 2 and part.get("type") == "text" and type(text := first(part, _TEXT_KEYS)) is str:
            draft.say(role, text)
        else:
            _part(role, part, draft)


def read_result(content: Json, key: Json, name: Json, draft: Draft) -> None:
    """A list is the result's parts if it looks like parts, and otherwise the value that the tool returned."""
    if isinstance(content, list) and content and all(isinstance(part, dict) for part in content):
        if all(_kind(part).endswith(_RESULTS) or "toolResult" in part for part in content):
            read_parts("user", content, draft)
            return
        if all(map(_is_result_part, content)):
            draft.result(TEXT, key, name)
            read_parts("tool", content, draft)
            return
    draft.result("" if content is None else content, key, name)


def _kind(part: dict[str, Json]) -> str:
    kind = part.get("type")
    if isinstance(kind, str):
        return fold(kind)
    filled = [key for key, value in part.items() if value is not None]
    return filled[0] if len(filled) == 1 and filled[0] in _IN_RESULTS else ""


def _is_result_part(part: dict[str, Json]) -> bool:
    kind = _kind(part)
    return "type" in part and kind in _IN_RESULTS and (kind not in _TEXTS or any(key in part for key in _TEXT_KEYS))


def _with_citations_joined(parts: list[Json]) -> list[Json]:
    """A vendor cuts a sentence into parts where it cites a source, so such parts are joined with nothing."""
    if not any(isinstance(part, dict) and (part.get("citations") or part.get("citationsContent")) for part in parts):
        return parts
    joined: list[Json] = []
    for part in map(bedrock.cited_text, parts):
        if joined and _is_text(joined[-1]) and _is_text(part):
            joined[-1] = joined[-1] | part | {"text": joined[-1]["text"] + part["text"]}
        else:
            joined.append(part)
    return joined


def _is_text(part: Json) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") in (None, *_TEXTS)


def _part(role: Role, given: dict[str, Json], draft: Draft) -> None:
    kind = _kind(given)
    part = draft.open(given, "part")
    written = part.take("type")
    if written is None and (bedrock.read_block(role, part, draft) or gemini.read_part(role, part, draft)):
        return
    if kind in _TEXTS:
        _text(role, part, draft)
    elif kind in _MEDIA:
        draft.say(role, _media(_MEDIA[kind], kind, part))
    elif kind in _VIDEOS:
        raise video_found()
    elif kind.endswith(_RESULTS):
        _tool_result(part, draft)
    elif kind == "document" and isinstance(source := part.get("source"), dict) and source.get("type") == "text":
        for text in (part.take("title"), part.take("context"), source.get("data")):
            read_content(role, text, draft)
    elif role == "model" and (kind in _THOUGHTS or kind.startswith("reasoning.")):
        _thought(part, draft)
    elif role == "model" and (kind in _CALLS or (not kind and part.keys() >= {"name", "arguments"})):
        if (calls := part.take("value")) is None:
            calls = {key: part.pop(key) for key in list(part)}
        draft.calls(calls)
    elif not (isinstance(written, str) and vercel.read_part(role, written, part, draft)):
        part.clear()
        what = f"a part of type {kind!r:.40}" if kind else f"a part that is {describe(given)}"
        draft.fault(UNSUPPORTED_CONTENT, f"has {what}, which a {role} turn of Gemma 4 cannot hold")


def _text(role: Role, part: Fields, draft: Draft) -> None:
    draft.padded |= part.get("input", ()) is None
    if part.keys().isdisjoint(_TEXT_KEYS):
        draft.fault(BAD_MESSAGE, f"has a text part with no text: it is {describe(part)}")
        part.clear()
    vercel.check_state(part, draft)
    text = part.take(*_TEXT_KEYS)
    draft.say(role, "" if text is None else as_text(text.get("value", text) if isinstance(text, dict) else text))


def _media(kind: MediaKind, name: str, part: Fields) -> Media:
    """A part that names no source stands for the next item of the record's media column."""
    source = part.take(name, kind, f"{kind}_url", "source", "value", "url", "path")
    if source is None and first(part, ("data", "bytes", "file_id")):
        source = dict(part)
    if isinstance(source, dict) and isinstance(source.get("source"), dict):
        source = bedrock.media_source(source["source"])
    return Media(kind, "") if source is None else media_from(kind, source)


def _thought(part: Fields, draft: Draft) -> None:
    thought = part.take("thinking", "reasoning", "thought", "summary", *_TEXT_KEYS)
    if thought is None and first(part, ("signature", "data")):
        draft.fault(HIDDEN_THOUGHT, "has a thought that its vendor encrypted")
    part.discard("details", "summaries")  # Vercel's copy of the text, and the captions in Claude's export
    for item in thought if isinstance(thought, list) else [thought or ""]:
        draft.think(item.get("text") if isinstance(item, dict) else item)


def _tool_result(part: Fields, draft: Draft) -> None:
    content = vercel.unwrap_output(part.take("content", "value", "output", "result", "response"))
    items = content if isinstance(content, list) else [content]
    if any(isinstance(item, dict) and item.get("encrypted_content") for item in items):
        draft.fault(UNSUPPORTED_CONTENT, "has an encrypted tool result. The model would learn to make up what it says")
    read_result(content, part.take("tool_use_id", "tool_call_id", "id"), part.take("tool_name"), draft)
