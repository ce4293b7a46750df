"""A thought that is written into the model's text, between tags."""

import re

from gemma4_ft.findings import Code
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.markup.mentions import first_use, runs_on

UNCLOSED_THOUGHT = Code("unclosed-thought", "error", "Close the thought before the answer.")

_OURS = {"<think>": "</think>", "<|channel>thought": "<channel|>"}
_WORDS = "thinking thought thoughts reasoning scratchpad scratch_pad inner_monologue seed:think mm:think"
_ALSO_FIELDS = ("<reason>", "<rationale>", "<analysis>", "<reflection>")  # of an answer in XML
_CLOSERS = {
    **_OURS,
    **{f"<{word}>": f"</{word}>" for word in _WORDS.split()},
    **{tag: tag.replace("<", "</") for tag in _ALSO_FIELDS},
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|start_thinking|>": "<|end_thinking|>",
    "<|thinking|>": "<|/thinking|>",
    "<|think|>": "<|/think|>",
    "<start_of_thought>": "<end_of_thought>",
    "[think]": "[/think]",
    "◁think▷": "◁/think▷",
}
OPENER = re.compile("|".join(map(re.escape, _CLOSERS)), re.IGNORECASE)
CLOSER = re.compile("|".join(map(re.escape, _CLOSERS.values())), re.IGNORECASE)
_ANSWER_FOLLOWS = re.compile(r"\s*(?:[^<\s]|<(?:answer|output|solution|response|tool))", re.IGNORECASE)
_ANSWER_TOKENS = re.compile(
    r"<\|(?:begin_of_solution|START_RESPONSE)\|>(.*)<\|(?:end_of_solution|END_RESPONSE)\|>\s*", re.DOTALL
)


def take_thought(text: str, draft: Draft, literal: bool) -> str:
    """Give the thought that a text opens with to the current turn, and return the rest."""
    opener = OPENER.match(text, len(text) - len(text.lstrip()))
    if opener and (not literal or opener[0] in _OURS):
        closing = _CLOSERS[opener[0].lower()]
        closer = re.compile(re.escape(closing), re.IGNORECASE).search(text, opener.end())
        if runs_on(opener) and (closer is None or text[opener.end() : closer.start()] in (" and ", " or ")):
            return text
        if opener[0].lower() in _ALSO_FIELDS and not (closer and _ANSWER_FOLLOWS.match(text, closer.end())):
            return text
        if closer is None:
            draft.fault(UNCLOSED_THOUGHT, f"opens a thought with {opener[0]}, but has no {closing}")
            return text[opener.end() :]
        thought = text[opener.end() : closer.start()]
    elif not literal and (closer := first_use(CLOSER, text)) and not OPENER.search(text, 0, closer.start()):
        if draft.turn("model").thought and not text[closer.end() :].strip():
            return text  # A stray tag after the answer, which gets a warning.
        thought = text[: closer.start()]  # The template opened it, in a prompt that was not kept.
    else:
        return text
    draft.uses.append((closer[0], "the end of a thought"))
    turn = draft.turn("model")
    if (thought := thought.strip()) and thought != turn.thought:
        turn.thought = f"{turn.thought}\n\n{thought}".lstrip()
    rest = text[closer.end() :].lstrip()
    wrapped = _ANSWER_TOKENS.fullmatch(rest)
    return wrapped[1].strip() if wrapped else rest


def split_opened(prompt: str) -> tuple[str, str]:
    """A prompt without the tag that it ends in to make the model think, and that tag."""
    ending = prompt.rstrip()
    opener = first_use(OPENER, ending[-24:]) if ending.endswith((">", "]")) else None
    if opener is None or opener.end() != len(opener.string):
        return prompt, ""
    return ending.removesuffix(opener[0]).rstrip(), opener[0]
