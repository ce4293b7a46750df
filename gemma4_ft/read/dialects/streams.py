"""A streamed response, put together again: OpenAI's, Anthropic's, Gemini's, Bedrock's or Ollama's chunks."""

from gemma4_ft.conversation import Json
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.columns import first, folded
from gemma4_ft.read.draft import UNSUPPORTED_CONTENT
from gemma4_ft.read.endings import CUT_ANSWER, REASON_KEYS, check_ending
from gemma4_ft.read.values import embedded

_EVENT_TYPES = ("message_start", "content_block_", "response.")
_BEDROCK_EVENTS = frozenset({"message_start", "content_block_start", "content_block_delta", "message_stop"})


def server_sent_events(text: str) -> list[Json]:
    events = (embedded(line.removeprefix("data:")) for line in text.splitlines() if line.startswith("data:"))
    return [event for event in events if isinstance(event, dict)]


def is_stream(items: Json) -> bool:
    if not isinstance(items, list) or not items:
        return False
    opening = items[0]
    if isinstance(opening, str):
        return opening.startswith(("data: {", "event: "))
    chunk = folded(opening)
    if str(chunk.get("type")).startswith(_EVENT_TYPES) or not _BEDROCK_EVENTS.isdisjoint(chunk):
        return True
    return "choices" in chunk or "candidates" in chunk or ("done" in chunk and "model" in chunk)


def joined(chunks: list[Json]) -> dict[str, Json]:
    """The response that the chunks add up to. A stream that never says that it finished was cut."""
    if isinstance(chunks[0], str):
        chunks = server_sent_events("\n".join(map(str, chunks)))
    reply = _Reply()
    for chunk in map(folded, chunks):
        if str(chunk.get("type")) in ("response.completed", "response.incomplete", "response.failed"):
            return folded(chunk.get("response"))  # The Responses API ends with the whole response.
        reply.add(chunk)
    if not reply.finished:
        raise RecordStopped(CUT_ANSWER, "The stream ends before its last chunk. The model would learn to stop there.")
    return {"role": "assistant", "content": reply.text, "reasoning": reply.thought, "tool_calls": reply.listed_calls()}


class _Reply:
    def __init__(self) -> None:
        self.text = self.thought = ""
        self.calls: dict[str, dict[str, Json]] = {}
        self.finished = False

    def listed_calls(self) -> list[Json]:
        return list(self.calls.values())

    def add(self, chunk: dict[str, Json]) -> None:
        self._note_ending(chunk)
        choices = first(chunk, ("choices", "candidates"))
        for choice in map(folded, choices if isinstance(choices, list) else ()):
            if choice.get("index", 0) != 0:
                raise RecordStopped(UNSUPPORTED_CONTENT, "The stream mixes the chunks of several choices.")
            self._note_ending(choice)
            self._add_delta(folded(first(choice, ("delta", "message", "content")) or choice), None)
        for name in _BEDROCK_EVENTS.intersection(chunk):
            event = folded(chunk[name])
            self._note_ending(event)
            self._add_delta(folded(first(event, ("delta", "start"))), event.get("content_block_index"))
        block = folded(chunk.get("content_block"))
        if block.get("type") == "tool_use":
            self._add_call(chunk.get("index"), block.get("id"), block.get("name"), "")
        if delta := folded(chunk.get("delta")):  # Anthropic
            self._note_ending(delta)
            self._add_delta(delta, chunk.get("index"))
        elif "done" in chunk:  # Ollama
            self._add_delta(folded(chunk.get("message")) or chunk, None)

    def _note_ending(self, holder: dict[str, Json]) -> None:
        check_ending({key: value for key, value in holder.items() if key != "done"}, "The stream")
        self.finished |= first(holder, REASON_KEYS) is not None or holder.get("done") is True

    def _add_delta(self, delta: dict[str, Json], index: Json) -> None:
        thought = first(delta, ("reasoning_content", "reasoning", "thinking"))
        text = first(delta, ("content", "text", "response", "refusal"))
        if delta.get("thought") is True:  # Gemini
            thought, text = text, None
        self.text += text if isinstance(text, str) else ""
        self.thought += thought if isinstance(thought, str) else str(folded(thought).get("text", ""))
        for part in delta["parts"] if isinstance(delta.get("parts"), list) else ():
            self._add_delta(folded(part), None)
        if "partial_json" in delta:
            self._add_call(index, None, None, delta["partial_json"])
        if use := folded(delta.get("tool_use")):
            self._add_call(index, use.get("tool_use_id"), use.get("name"), use.get("input", ""))
        if legacy := folded(delta.get("function_call")):
            key = "legacy" if "arguments" in legacy or "args" not in legacy else None
            self._add_call(key, legacy.get("id"), legacy.get("name"), first(legacy, ("arguments", "args")) or "")
        for call in map(folded, delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else ()):
            function = folded(call.get("function"))
            self._add_call(call.get("index"), call.get("id"), function.get("name"), function.get("arguments", ""))

    def _add_call(self, index: Json, key: Json, name: Json, arguments: Json) -> None:
        """The pieces of one call share an index. Without one, a name begins the next call."""
        if index is None:
            index = f"call {len(self.calls)}" if name or not self.calls else next(reversed(self.calls))
        call = self.calls.setdefault(str(index), {"id": None, "name": None, "arguments": ""})
        call["id"], call["name"] = call["id"] or key, call["name"] or name
        is_piece = isinstance(arguments, str) and isinstance(call["arguments"], str)
        call["arguments"] = call["arguments"] + arguments if is_piece else arguments or call["arguments"]
