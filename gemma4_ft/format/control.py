"""Control tokens, kept apart from text that merely spells them.

Rendered text is *marked*: each control token is one lone surrogate, a character that valid Unicode cannot hold. So data
cannot forge one, and marked text cannot be written out by accident. `spell` gives the text that a template gives.
"""

import re

SPELLINGS: dict[str, str] = {}
"""The spelling of each mark."""


def _control(spelling: str) -> str:
    character = chr(0xDB80 + len(SPELLINGS))
    SPELLINGS[character] = spelling
    return character


BOS, EOS = _control("<bos>"), _control("<eos>")
PAD, UNK, MASK = _control("<pad>"), _control("<unk>"), _control("<mask>")
TURN, TURN_END = _control("<|turn>"), _control("<turn|>")
THINK = _control("<|think|>")
CHANNEL, CHANNEL_END = _control("<|channel>"), _control("<channel|>")
TOOL, TOOL_END = _control("<|tool>"), _control("<tool|>")
CALL, CALL_END = _control("<|tool_call>"), _control("<tool_call|>")
RESULT, RESULT_END = _control("<|tool_response>"), _control("<tool_response|>")
QUOTE = _control('<|"|>')
IMAGE, IMAGE_START, IMAGE_END = _control("<|image|>"), _control("<|image>"), _control("<image|>")
AUDIO, AUDIO_START, AUDIO_END = _control("<|audio|>"), _control("<|audio>"), _control("<audio|>")
VIDEO = _control("<|video|>")

THOUGHT_OPEN = f"{CHANNEL}thought\n"
PLACEHOLDERS = {"image": IMAGE, "audio": AUDIO}
STOPS = (TURN_END, RESULT, EOS)

MARKS = "".join(SPELLINGS)
MARK = re.compile(f"[{MARKS}]")
SPELLED = re.compile("|".join(map(re.escape, SPELLINGS.values())))
"""Finds the spelling of a control token in ordinary text."""

_MARK_OF = {spelling: character for character, spelling in SPELLINGS.items()}


def spell(marked: str) -> str:
    """Marked text as a chat template would write it."""
    for character, spelling in SPELLINGS.items():
        marked = marked.replace(character, spelling)
    return marked


def mark(text: str) -> str:
    """Take every control-token spelling for the token, as a server does."""
    return SPELLED.sub(lambda match: _MARK_OF[match[0]], text)
