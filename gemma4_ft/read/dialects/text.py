"""A whole conversation already formatted for a model: Gemma 4, Gemma 1 to 3, ChatML or Llama 3."""

import re

from gemma4_ft.conversation import Conversation, Media, Model, System, User
from gemma4_ft.findings import RecordStopped
from gemma4_ft.format.gemma3 import UNBALANCED_TURN, parse_gemma3
from gemma4_ft.format.parse import parse_text
from gemma4_ft.read.dialects.chat import read_messages
from gemma4_ft.read.dialects.transcript import is_transcript, read_transcript
from gemma4_ft.read.draft import Draft

_OTHER_TURNS = {
    "<|im_start|>": re.compile(r"(\w+)[ \t]*\n(.*)<\|im_end\|>\s*(?:<\|endoftext\|>\s*)?", re.DOTALL),
    "<|start_header_id|>": re.compile(r"(\w+)<\|end_header_id\|>(.*)<\|eo[tm]_id\|>\s*(?:<\|end_of_text\|>\s*)?", re.S),
}
_CLOSERS = {
    "<|turn>": "<turn|>",
    "<start_of_turn>": "<end_of_turn>",
    "<|im_start|>": "<|im_end|>",
    "<|start_header_id|>": "<|eot_id|>",
}
_OPENING = re.compile(rf"\s*(?:<bos>\s*|<\|begin_of_text\|>)*({'|'.join(map(re.escape, _CLOSERS))})")


def is_formatted(text: object) -> bool:
    return isinstance(text, str) and bool(_OPENING.match(text))


def joined(prompt: str, completion: str) -> str:
    """A formatted prompt and its completion as one text. Many tools leave the last stop token to the trainer."""
    opening = _OPENING.match(prompt)
    closer = _CLOSERS[opening[1]] if opening else ""
    closed = completion.rstrip().removesuffix("<eos>").rstrip().endswith((closer, "<|tool_response>"))
    return prompt + completion + ("" if closed else closer)


def read_text(text: str, media: list[Media], draft: Draft) -> bool:
    """Whether the text is a conversation. Gemma 4 text takes its items out of `media`."""
    text.encode()  # Raises on a lone surrogate, which the parser would take for a control token.
    opening = _OPENING.match(text)
    if opening and opening[1] in _OTHER_TURNS:
        _other(text, opening[1], draft)
    elif "<|turn>" in text or "<turn|>" in text:
        _redraft(parse_text(text, draft.notes, _in_order(text, media)), draft)
        media.clear()
    elif "<start_of_turn>" in text:
        _redraft(parse_gemma3(text, draft.notes), draft)
    elif is_transcript(text):
        read_transcript(text, draft)
    else:
        return False
    return True


def _in_order(text: str, media: list[Media]) -> list[Media]:
    """Pictures and sounds come from two columns, and the placeholders say how they interleave."""
    waiting = {kind: [item for item in media if item.kind == kind] for kind in ("image", "audio")}
    placed = [waiting[kind].pop(0) for kind in re.findall(r"<\|(image|audio)\|>", text) if waiting[kind]]
    return placed + waiting["image"] + waiting["audio"]


def _other(text: str, opener: str, draft: Draft) -> None:
    messages = []
    for piece in text.split(opener)[1:]:
        if (turn := _OTHER_TURNS[opener].fullmatch(piece)) is None:
            raise RecordStopped(UNBALANCED_TURN, f"No complete turn starts at {opener + piece[:60]!r}.")
        messages.append({"role": turn[1], "content": turn[2].strip()})
    read_messages(messages, draft)


def _redraft(conversation: Conversation, draft: Draft) -> None:
    """Parsed text must pass the same rules of order as any other dialect."""
    if conversation.tools:
        draft.tools = [conversation.tools]
    for message in conversation.messages:
        draft.next_message()
        if isinstance(message, System):
            draft.say("system", message.text)
        elif isinstance(message, User):
            draft.turn("user").parts += message.parts
        else:
            _step(message, draft)


def _step(step: Model, draft: Draft) -> None:
    draft.say("model", step.text)
    draft.think(step.thought)
    for call in step.calls:
        draft.call(call.name, call.arguments)
    for result in step.results:
        draft.result(result.value, name=result.name)
        draft.turns[-1].parts += result.media
