"""A conversation that is already formatted for a model, whole or split over a prompt and an answer."""

import re

from gemma4_ft.conversation import Conversation, Json, Media, Model, System, User
from gemma4_ft.format.gemma3 import strip_bos
from gemma4_ft.format.parse import parse_text
from gemma4_ft.read.dialects import harmony
from gemma4_ft.read.dialects.chat import read_messages
from gemma4_ft.read.dialects.roles import ROLES
from gemma4_ft.read.dialects.templates import GEMMA3, HEADED, INST, Template, template_of, without_bos
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.values import embedded

# FunctionGemma has the grammar of Gemma 4, in other tokens.
_FUNCTIONGEMMA = {
    "<start_function_call>": "<|tool_call>",
    "<end_function_call>": "<tool_call|>",
    "<start_function_response>": "<|tool_response>",
    "<end_function_response>": "<tool_response|>",
    "<start_function_declaration>": "<|tool>",
    "<end_function_declaration>": "<tool|>",
    "<escape>": '<|"|>',
}
_RESULT_TURN = re.compile(r"(<end_of_turn>\s*<start_of_turn>(?:developer|tool)\s*)?(<\|tool_response>response:)")
_AFTER_RESULT = re.compile(r"<tool_response\|>\s*<end_of_turn>\s*<start_of_turn>model\n")
_LLAMA2_SYSTEM = re.compile(r"\[INST\]\s*<<SYS>>(.*?)<</SYS>>", re.DOTALL)
_OPENED_THOUGHT = re.compile(r"\s*(<think>)?\s*")


def as_gemma4(text: str) -> str:
    for token, ours in _FUNCTIONGEMMA.items():
        text = text.replace(token, ours)
    return text


def is_formatted(text: Json) -> bool:
    """Whether a text opens with a model's own tokens for a turn."""
    if not isinstance(text, str) or not text.lstrip().startswith(("<", "[")):
        return False
    if without_bos(text).startswith(("<|turn>", "<|start|>")):
        return True
    template = template_of(text)
    return template is not None and not template.is_labels


def is_conversation(text: str) -> bool:
    """Whether a text has a user's turn and a model's, and nothing before them."""
    if without_bos(text).startswith(("<|turn>", "<|start|>")):
        return "<|turn>user" in text or "<|start|>user" in text
    template = template_of(text)
    opening = template.header.match(without_bos(text)) if template else None
    return bool(template and opening and ROLES.get(template.role(opening)) != "model")


def read_text(text: str, media: list[Media], draft: Draft) -> bool:
    """Whether the text is a conversation. Gemma 4 text takes its items out of `media`."""
    text.encode()  # Raises on a lone surrogate, which the parser would take for a control token.
    template = template_of(text)
    if without_bos(text).startswith("<|start|>"):
        draft.dialect = "Harmony text"
        read_messages(harmony.messages_in(without_bos(text), draft), draft)
    elif template is GEMMA3 and "<start_function_" in text:
        draft.dialect = "FunctionGemma text"
        redraft(parse_text(_functiongemma_turns(text), draft.notes), draft)
    elif template and not (template.is_labels and ("<|turn>" in text or "<start_of_turn>" in text)):
        _read_turns(template, _turns(template, text, draft), draft)
    elif "<|turn>" in text or "<turn|>" in text:
        draft.dialect = "Gemma 4 text"
        redraft(parse_text(text, draft.notes, _in_order(text, media)), draft)
        media.clear()
    elif "<start_of_turn>" in text:
        strip_bos(text, "<start_of_turn>", draft.notes)  # It says what stands before the first turn.
        return False
    else:
        return False
    return True


def read_split(prompt: str, completion: str, media: list[Media], draft: Draft, is_table: bool) -> bool:
    """Whether a prompt and its completion are the two halves of a formatted text.

    In a list of messages, text is data unless it is plainly another model's whole prompt, up to its answer's header.
    """
    bare = without_bos(prompt)
    if bare.startswith("<|turn>") or (bare.startswith("<start_of_turn>") and "<start_function_" in prompt):
        closer = "<turn|>" if bare.startswith("<|turn>") else "<end_of_turn>"
        ends = (closer, "<|tool_response>", "<start_function_response>")
        is_closed = completion.rstrip().removesuffix("<eos>").rstrip().endswith(ends)
        return is_table and read_text(prompt + completion + ("" if is_closed else closer), media, draft)
    if bare.startswith("<|start|>"):
        header = "" if "<|message|>" in completion or prompt.endswith("<|message|>") else "<|message|>"
        return read_text(prompt + header + completion, media, draft)
    template = template_of(prompt) or template_of(f"{prompt}\n{completion}")
    if template is None or (template.is_labels and not is_table):
        return False
    headers = template.headers(bare)
    if not headers:
        return False
    is_open = ROLES.get(template.role(headers[-1])) == "model"
    ends_in_header = is_open and _OPENED_THOUGHT.fullmatch(bare, headers[-1].end())
    if template.header.match(completion.lstrip()):
        turns = _turns(template, f"{prompt}\n\n{completion.lstrip()}", draft, may_end_open=True)
    elif not ends_in_header and (template.is_labels or not is_table):
        return False
    elif is_open:
        *turns, _ = _turns(template, prompt, draft, may_end_open=True)
        answer = bare[headers[-1].end() :] + completion
        if template.is_labels or not template.header.search(answer):  # An answer may have headings of its own.
            turns.append(("assistant", template.without_closers(answer)[0]))
        else:
            turns = _turns(template, prompt + completion, draft, may_end_open=True)
    else:
        turns = _turns(template, prompt, draft, may_end_open=True)
        turns.append(("assistant", template.without_closers(completion)[0]))
    _read_turns(template, turns, draft)
    return True


def _turns(template: Template, text: str, draft: Draft, may_end_open: bool = False) -> list[tuple[str, str]]:
    if template is GEMMA3:
        text = strip_bos(text, "<start_of_turn>", draft.notes)
    elif template is INST:
        text = _LLAMA2_SYSTEM.sub(r"[SYSTEM_PROMPT]\1[INST]", text)
    return template.turns(text, may_end_open)


def _read_turns(template: Template, turns: list[tuple[str, str]], draft: Draft) -> None:
    draft.dialect = f"{template.name} text"
    messages: list[dict[str, Json]] = []
    for role, body in turns:
        last = messages[-1] if messages else {"role": ""}
        if role == "tools":
            draft.tools.append(body)
        elif role == "after result":
            messages += [{"role": "assistant", "content": body}] if body else []
        elif role == "tool" and template is INST:
            result = embedded(body.rpartition("[TOOL_CONTENT]")[2])
            is_wrapped = isinstance(result, dict) and result.keys() <= {"content", "call_id", "name"}
            messages.append({"role": role, "content": result.get("content") if is_wrapped else body})
        elif template is HEADED and role in ("input", "user") and last["role"] == "user":
            last["content"] = f"{last['content']}\n{body}".strip()  # as Alpaca's input follows its instruction
        else:
            messages.append({"role": "user" if role == "input" else role, "content": body})
    read_messages(messages, draft)


def _functiongemma_turns(text: str) -> str:
    """A result may stand in a turn of its own, where Gemma 4 keeps it inside the model's."""
    text = _RESULT_TURN.sub(r"\2", as_gemma4(text)).replace("<|tool_response><|tool_response>", "<|tool_response>")
    text = _AFTER_RESULT.sub("<tool_response|>", text)
    return text.replace("<start_of_turn>", "<|turn>").replace("<end_of_turn>", "<turn|>")


def _in_order(text: str, media: list[Media]) -> list[Media]:
    """Pictures and sounds come from two columns, and the placeholders say how they interleave."""
    waiting = {kind: [item for item in media if item.kind == kind] for kind in ("image", "audio")}
    placed = [waiting[kind].pop(0) for kind in re.findall(r"<\|(image|audio)\|>", text) if waiting[kind]]
    return placed + waiting["image"] + waiting["audio"]


def redraft(conversation: Conversation, draft: Draft) -> None:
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
            redraft_step(message, draft)


def redraft_step(step: Model, draft: Draft) -> None:
    draft.say("model", step.text)
    draft.think(step.thought)
    for call in step.calls:
        draft.call(call.name, call.arguments)
    for result in step.results:
        draft.result(result.value, name=result.name)
        draft.turns[-1].parts += result.media
