"""The pass over a draft that reads its markup. What it cannot read is an error, so none is trained as prose."""

import re
from collections.abc import Mapping, Sequence

from gemma4_ft.conversation import Media, Tool
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.format.parse import parse_steps
from gemma4_ft.read.dialects import harmony, text
from gemma4_ft.read.dialects.chat import read_messages
from gemma4_ft.read.dialects.templates import TEMPLATES
from gemma4_ft.read.draft import BAD_CALL, Draft, Turn
from gemma4_ft.read.markup import glaive, hermes, plain_calls, tagged_calls, thoughts
from gemma4_ft.read.markup.mentions import FOREIGN_MARKUP, first_use, outside_code, runs_in
from gemma4_ft.read.tools import read_tools

_MOST_STOP_TOKENS = 100
_THINK = "<|think|>"
_TAG_SIGN = re.compile(
    r"<(?:[|\uff5c]|/s>|eos>|extra_id|channel\||/?(?:\w+:)?"
    r"(?i:think|thought|reason|scratch|inner_|tool|function|api_?call|invoke|start_|end_|use_mcp))"
)
_BRACKET_SIGN = re.compile(r"\[(?:/?(?:TOOL_|THINK|INST)|\{\"name)")
_GEMMA_CALL = re.compile(r"<\|tool_call>|<start_function_call>")
_STOP_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|endoftext|>", "<|end_of_text|>")
_STOP = re.compile(
    "(?:" + "|".join(map(re.escape, (*_STOP_TOKENS, "<end_of_turn>", "<\uff5cend▁of▁sentence\uff5c>", "</s>"))) + r")\Z"
)
# What is left in a model's text after all that can be read has been.
_UNREAD = re.compile(
    "|".join(template.header.pattern for template in TEMPLATES if not template.is_labels)
    + r"|<\|(?:channel|message|begin_of_thought|end_of_thought)\|>|<start_function_\w+>"
    + r"|<[|\uff5c][\w▁]*(?:tool|func|call|think|thought|reason|action)[\w▁]*[|\uff5c]>(?<!<\|think\|>)"
)
_STRIPPED_HARMONY = re.compile(r"analysis(?=\S)(.*?)assistantfinal(.*)", re.DOTALL)
_OBSERVATION = re.compile(r"\s*(?:Observation(?: ?\d+)?|OBSERVATION):(.*)", re.DOTALL)


def read_markup(draft: Draft, listed: list[Media], is_table: bool, literal: bool, tools: Sequence[Tool]) -> bool:
    """Rewrite the draft's turns. Returns whether there is media to place.

    With `literal`, only Gemma 4's own calls, `<think>`, Hermes and Glaive are read, and all else stays text.
    """
    has_media, has_markup, has_template = bool(listed), False, False
    has_tools = bool(draft.tools or tools) and not literal
    for turn in draft.turns:
        role = turn.role
        for part in turn.parts:
            if type(part) is not str:
                has_media = True
            elif role == "model":
                if "<" in part or "[" in part or part[:1] in "◁✿a" or "✿" in part:
                    has_markup = has_markup or _has_sign(part)
                if turn.must_call or (has_tools and not turn.calls and plain_calls.may_call(part)):
                    has_markup = True
                if is_table and "#" in part[:4]:
                    has_template = True
            elif role == "user":
                # A formatted prompt opens with a token, or ends in the label of the answer.
                if part[:1] in "<[" or (is_table and (part.rstrip()[-1:] in ":>" or "##" in part)):
                    has_template = True
                if "<" in part:
                    has_markup = has_markup or _has_sign(part)
            elif "<" in part and ("</tool" in part or _THINK in part):
                has_markup = True
    if has_template:
        has_markup |= _read_split_prompts(draft, listed, is_table, literal)
    is_glaive = "Glaive" in draft.dialect or (bool(draft.turns) and glaive.introduces_tools(draft.turns[0]))
    if not has_media and (is_glaive or (has_markup and glaive.has_call(draft))):
        glaive.read_markup(draft, "Glaive" in draft.dialect)
    draft.has_markup = has_markup or is_glaive
    if has_markup:
        _read_system(draft)
        declared = {tool["name"]: tool for tool in (read_tools(draft.tools, Notes()) if draft.tools else tools)}
        _rewrite(draft, declared, literal)
    return has_media or bool(listed)


def _has_sign(part: str) -> bool:
    """A quick test that spares nearly all text the rest."""
    if "<" in part and _TAG_SIGN.search(part):
        return True
    if "[" in part and _BRACKET_SIGN.search(part):
        return True
    return "◁" in part or "✿" in part or part.startswith("analysis")


def _read_split_prompts(draft: Draft, listed: list[Media], is_table: bool, literal: bool) -> bool:
    """Replace each formatted prompt and its answer with the turns that they spell."""
    if literal and not is_table:
        return False
    waiting, draft.turns = draft.turns[::-1], []
    found = False
    while waiting:
        prompt, start = waiting.pop(), len(draft.turns)
        answer = waiting[-1] if waiting else prompt
        is_exchange = prompt.role == "user" and answer.role == "model" and len(prompt.parts) == 1
        draft.number = prompt.number - 1
        if not (is_exchange and text.read_split(prompt.text, answer.text, listed, draft, is_table)):
            draft.turns.append(prompt)
            continue
        found = True
        waiting.pop()
        steps = [turn for turn in draft.turns[start:] if turn.role == "model"]
        for turn in steps:
            turn.trained = answer.trained and (turn is steps[-1] or not draft.is_pair)
        if steps:
            steps[-1].thought = steps[-1].thought or answer.thought
            steps[-1].calls = steps[-1].calls or answer.calls
    return found


def _read_system(draft: Draft) -> None:
    """`<|think|>` at the start turns thinking on, and Hermes' tools become declarations."""
    for turn in draft.turns:
        if turn.role != "system":
            continue
        if turn is draft.turns[0] and turn.text.lstrip().startswith(_THINK):
            turn.parts, turn.thinking = [turn.text.lstrip().removeprefix(_THINK).lstrip()], True
        if hermes.read_declarations(turn, draft):
            if not (turn.text or turn.thinking):
                draft.turns.remove(turn)
            return


def _rewrite(draft: Draft, tools: Mapping[str, Tool], literal: bool) -> None:
    turns, draft.turns = draft.turns, []
    opened = ""
    for turn, following in zip(turns, [*turns[1:], None], strict=False):
        draft.number, draft.trained = turn.number, turn.trained
        if turn.role == "model":
            _model(turn, opened, draft, tools, literal)
            opened = ""
        elif not _read_results(turn, draft):
            draft.turns.append(turn)
            may_open = turn.role == "user" and following and not literal and thoughts.CLOSER.search(following.text)
            if may_open and turn.parts and isinstance(last := turn.parts[-1], str):
                turn.parts[-1], opened = thoughts.split_opened(last)


def _read_results(turn: Turn, draft: Draft) -> bool:
    """A model that writes its calls as text gets their results as text, often in a user's turn."""
    caller = next((earlier for earlier in reversed(draft.turns) if earlier.role != "tool"), None)
    if turn.role == "system" or caller is None or not caller.calls or turn.id:
        return False
    if turn.text.lstrip().startswith("<tool_response>"):
        hermes.read_results(turn, caller, draft)
    elif (turn.role == "user" and (found := tagged_calls.RESULT.fullmatch(turn.text.rstrip()))) or (
        plain_calls.REACT in draft.uses and (found := _OBSERVATION.fullmatch(turn.text))
    ):
        draft.result(found[1].strip())
    else:
        return False
    return True


def _model(turn: Turn, opened: str, draft: Draft, tools: Mapping[str, Tool], literal: bool) -> None:
    """`opened` is the tag with which the prompt began the thought."""
    said = turn.text
    if opened and not thoughts.OPENER.match(said.lstrip()):
        said = opened + said
    turn.parts = [part for part in turn.parts if not isinstance(part, str)]
    draft.turns.append(turn)
    stated = len(turn.calls or ())
    if not literal:
        said = _without_stop_tokens(said, draft)
        if harmony.OPENING.match(said):
            _read_harmony(said, turn, draft)
            return
        if stripped := _STRIPPED_HARMONY.fullmatch(said):  # decoded without its special tokens
            draft.think(stripped[1])
            said = stripped[2]
    while said:
        while (after := thoughts.take_thought(said, draft, literal)) != said:
            said = after
        rest = _read_gemma_calls(said, draft, literal)
        if rest is None:
            opener = tagged_calls.HERMES_OPENER if literal else tagged_calls.OPENER
            rest = tagged_calls.read_calls(said, draft, tools, opener)
        if rest is None and tools and not (literal or turn.calls):
            rest = plain_calls.read_react(said, draft, tools)
            if rest is None:
                rest = plain_calls.read_bare(said, draft, tools)
        if rest is None:
            if not literal:
                _refuse_unread(said, draft, {} if turn.calls else tools)
            draft.say("model", said)
            break
        turn.parts = [part for part in turn.parts if part != ""]
        said = rest
    draft.forget_restated_calls(turn, stated)
    if turn.must_call and not turn.calls:
        draft.calls(turn.text)  # It says why this is no call.


def _without_stop_tokens(said: str, draft: Draft) -> str:
    for _ in range(_MOST_STOP_TOKENS):
        ending = said.rstrip()
        stop = _STOP.search(ending, max(len(ending) - 32, 0))
        if stop is None or runs_in(stop) or (stop[0] == "</s>" and "<s>" in said):  # The last is struck-out HTML.
            break
        said = ending[: stop.start()].rstrip()
        draft.notes.counts["stop tokens of other models removed"] += 1
    return said


def _read_harmony(said: str, turn: Turn, draft: Draft) -> None:
    start = len(draft.turns)
    read_messages(harmony.messages_in(said, draft), draft)
    for added in draft.turns[start:]:
        added.number, added.trained = turn.number, turn.trained


def _read_gemma_calls(said: str, draft: Draft, literal: bool) -> str | None:
    """Gemma 4's own spelling, and FunctionGemma's. If ours is not well-formed, it is reported as control text."""
    call = next(outside_code(_GEMMA_CALL, said), None)
    if call is None or (literal and call[0] != "<|tool_call>"):
        return None
    try:
        steps = parse_steps(text.as_gemma4(said[call.start() :]))
    except RecordStopped as stop:
        if call[0] != "<|tool_call>" and said[call.end() :].lstrip().startswith("call:") and not runs_in(call):
            draft.fault(BAD_CALL, f"has a call in {call[0]} that cannot be read. {stop.message.rstrip('.')}")
            draft.call("?", None)
            return ""
        return None
    if runs_in(call) and steps[0].text:  # A sentence that shows the markup.
        return None
    draft.uses.append((call[0], "calls"))
    steps[0].text = f"{said[: call.start()].strip()}\n{steps[0].text}".strip()
    for step in steps:
        text.redraft_step(step, draft)
    return ""


def _refuse_unread(said: str, draft: Draft, tools: Mapping[str, Tool]) -> None:
    if tools and (line := plain_calls.unread_call(said, tools)):
        draft.fault(FOREIGN_MARKUP, f"seems to call a declared tool with {line!r:.80}, which would be trained as prose")
        return
    if "<" not in said and "[" not in said:
        return
    if found := (text.is_formatted(said) and _UNREAD.search(said)) or first_use(_UNREAD, said):
        draft.fault(
            FOREIGN_MARKUP, f"has {found[0].strip()}, the markup of another model. Gemma 4 would learn to spell it"
        )
    elif (found := first_use(thoughts.OPENER, said)) and first_use(thoughts.CLOSER, said[found.end() :]):
        is_element = said.lstrip().startswith("<") and not thoughts.OPENER.match(said.lstrip())  # part of an XML answer
        if found[0] != "<|channel>thought" and "think" in found[0].lower() and not is_element:
            draft.fault(FOREIGN_MARKUP, f"has a thought in {found[0]} after text, and Gemma 4 thinks only before it")
