"""A conversation as a clean OpenAI-style record: what Google's template, and a server, take as input."""

from base64 import b64encode

from gemma4_ft.conversation import Conversation, Json, Media, Model, Result, System, User


def clean_record(conversation: Conversation, spell_thinking: bool = False) -> dict[str, Json]:
    """With `spell_thinking`, a typed `<|think|>` is written back where no thought shows that thinking is on."""
    messages: list[dict[str, Json]] = []
    for index, message in enumerate(conversation.messages):
        written: list[dict[str, Json]]
        if isinstance(message, System):
            spelled = spell_thinking and message.thinking and not any(step.thought for step in conversation.steps)
            written = [{"role": "system", "content": f"<|think|>\n{message.text}" if spelled else message.text}]
        elif isinstance(message, User):
            written = [{"role": "user", "content": _content(message.parts)}]
        else:
            written = _model(message, index)
        if not message.trained:
            written[0]["weight"] = 0
        messages += written
    tools = [{"type": "function", "function": tool} for tool in conversation.tools]
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def has_structured_results(step: Model) -> bool:
    """Such results ride on the calling message, because a `tool` message can hold only text."""
    return any(not isinstance(result.value, str) for result in step.results)


def _model(step: Model, index: int) -> list[dict[str, Json]]:
    message: dict[str, Json] = {"role": "assistant", "content": step.text}
    if step.thought:
        message["reasoning_content"] = step.thought
    if step.summary:
        message["thought_summary"] = step.summary
    calls = [(f"call_{index}_{number}", call) for number, call in enumerate(step.calls)]
    if calls:
        message["tool_calls"] = [
            {"id": key, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for key, call in calls
        ]
    if has_structured_results(step):
        message["tool_responses"] = [{"name": result.name, "response": result.value} for result in step.results]
        return [message]
    unanswered = {key: call.name for key, call in calls}
    return [message, *[_tool(result, unanswered) for result in step.results]]


def _tool(result: Result, unanswered: dict[str, str]) -> dict[str, Json]:
    key = next((key for key, name in unanswered.items() if name == result.name), None)
    unanswered.pop(key or "", None)
    link = {"tool_call_id": key} if key else {"name": result.name}
    return {"role": "tool", "content": _content((result.value, *result.media)), **link}


def _content(parts: tuple[str | Media, ...]) -> Json:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"type": "text", "text": part} if isinstance(part, str) else _media(part) for part in parts]


def _media(media: Media) -> dict[str, str]:
    source = media.source
    url = source if isinstance(source, str) else f"data:application/octet-stream;base64,{b64encode(source).decode()}"
    return {"type": media.kind, media.kind: url}
