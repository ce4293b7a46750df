"""How other models and datasets write turns into one text. Each is a header before a turn, and perhaps a closer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from gemma4_ft.findings import RecordStopped
from gemma4_ft.format.gemma3 import UNBALANCED_TURN

_LEAD = re.compile(
    r"\s*(?:(?:<bos>|<s>|<\|(?:begin_of_text|startoftext)\|>|<BOS_TOKEN>|\[gMASK\]<sop>"
    r"|<\uff5cbegin▁of▁sentence\uff5c>)\s*)*"
)
_ENDS = ("<eos>", "</s>", "<s>", "<|endoftext|>", "<|end_of_text|>", "<|begin_of_text|>", "<bos>")
_ALPACA_PREAMBLE = re.compile(r"Below (is|are) (an|some) instructions? that describes? [^\n]*(\n[^\n]+)?")


@dataclass(frozen=True)
class Template:
    """The last group of `header` that matches is the role, which `roles` may translate.

    A turn must end in one of `closers` if the template `is_strict`. `is_labels` marks headers that are ordinary words,
    which count only where a user's and a model's turn are both there. `has_preface`: text may precede the first header.
    """

    name: str
    header: re.Pattern[str]
    closers: tuple[str, ...] = ()
    roles: Mapping[str, str] = field(default_factory=dict)
    is_strict: bool = False
    is_labels: bool = False
    has_preface: bool = False

    def role(self, header: re.Match[str]) -> str:
        label = header[header.lastindex or 0].lower()
        return self.roles.get(label, label)

    def headers(self, text: str) -> list[re.Match[str]]:
        """An answer may have headings of its own, so only the next question's ends it."""
        found: list[re.Match[str]] = []
        for header in self.header.finditer(text):
            in_answer = self is HEADED and found and self.role(found[-1]) == "assistant"
            is_alike = not found or header[0].endswith(":") == found[0][0].endswith(":")
            if not in_answer or (self.role(header) in ("user", "system") and is_alike):
                found.append(header)
        return found

    def turns(self, text: str, may_end_open: bool = False) -> list[tuple[str, str]]:
        """The role and text of each turn. Raises `RecordStopped`."""
        text = without_bos(text)
        headers = self.headers(text)
        preface = text[: headers[0].start()].strip()
        turns = [("system", preface)] if preface and not _ALPACA_PREAMBLE.fullmatch(preface) else []
        for header, end in zip(headers, [*(later.start() for later in headers[1:]), len(text)], strict=True):
            body, is_closed = self.without_closers(text[header.end() : end])
            is_open = not is_closed and not (may_end_open and header is headers[-1])
            if self.is_strict and (is_open or any(closer in body for closer in self.closers)):
                raise RecordStopped(UNBALANCED_TURN, f"No complete turn starts at {text[header.start() :][:60]!r}.")
            turns.append((self.role(header), body))
        return turns

    def without_closers(self, body: str) -> tuple[str, bool]:
        body, is_closed = body.strip(), False
        while closer := next((each for each in (*self.closers, *_ENDS) if body.endswith(each)), None):
            body, is_closed = body.removesuffix(closer).rstrip(), is_closed or closer in self.closers
        return body, is_closed


_ASKERS = dict.fromkeys(("human", "instruction", "question", "prompt", "prompter", "problem"), "user")
_ANSWERERS = dict.fromkeys(("response", "answer", "output", "bot", "ai", "gpt", "chatbot"), "assistant")
_LABELS = _ASKERS | _ANSWERERS | {"context": "input", "function response": "tool"}

GEMMA3 = Template("Gemma 3", re.compile(r"<start_of_turn>(\w+)[ \t]*\r?\n"), ("<end_of_turn>",), is_strict=True)
INST = Template(
    "[INST]",
    re.compile(r"\[(/?INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|/?TOOL_RESULTS)\]"),
    ("[/SYSTEM_PROMPT]", "[/AVAILABLE_TOOLS]"),
    {"inst": "user", "/inst": "assistant", "system_prompt": "system", "tool_results": "tool"}
    | {"/tool_results": "after result", "available_tools": "tools"},
)
HEADED = Template(
    "headed",
    re.compile(
        r"(?:^##|###) ?(System|Instruction|Input|Context|Question|Prompt|Problem|Human|User|Response|Answer|Output"
        r"|Assistant)(?::|[ \t]*\r?$)",
        re.MULTILINE | re.IGNORECASE,
    ),
    ("### End",),
    _LABELS,
    is_labels=True,
    has_preface=True,
)
TEMPLATES = (
    GEMMA3,
    Template("ChatML", re.compile(r"<\|im_start\|>(\w+)[ \t]*(?:\r?\n|<\|im_sep\|>)"), ("<|im_end|>",), is_strict=True),
    Template(
        "Llama 3",
        re.compile(r"<\|(?:start_header_id|header_start)\|>(\w+)<\|(?:end_header_id|header_end)\|>"),
        ("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),
        is_strict=True,
    ),
    INST,
    Template("Zephyr", re.compile(r"<\|(system|user|prompter|assistant|observation|tool)\|>"), ("<|end|>",), _LABELS),
    Template("Granite", re.compile(r"<\|start_of_role\|>(\w+)<\|end_of_role\|>")),
    Template(
        "DeepSeek",
        re.compile("<\uff5c(User|Assistant)\uff5c>"),
        ("<\uff5cend▁of▁sentence\uff5c>",),
        has_preface=True,
    ),
    Template(
        "Command R",
        re.compile(r"<\|START_OF_TURN_TOKEN\|><\|(\w+)_TOKEN\|>"),
        ("<|END_OF_TURN_TOKEN|>",),
        _LABELS,
    ),
    Template("Nemotron", re.compile(r"<extra_id_[01]>(System|User|Assistant)\n"), ("<extra_id_1>",)),
    HEADED,
    Template(
        "labelled",
        re.compile(r"(?:^|(?<=\s)|(?<=\|>)|(?<=</s>))(USER|ASSISTANT|FUNCTION RESPONSE|SYSTEM):"),
        roles=_LABELS,
        is_labels=True,
        has_preface=True,
    ),
    Template("labelled", re.compile(r"(?:\A|\n\n)(Human|Assistant):"), roles=_LABELS, is_labels=True),
    Template(
        "labelled",
        re.compile(r"^(System|User|Human|Assistant|AI|Bot):|<(human|bot)>:", re.MULTILINE | re.IGNORECASE),
        roles=_LABELS,
        is_labels=True,
    ),
)


def without_bos(text: str) -> str:
    lead = _LEAD.match(text)
    return text[lead.end() :] if lead else text


def template_of(text: str) -> Template | None:
    """The template that the text is written in, as opposed to one that it mentions."""
    text = without_bos(text)
    for template in TEMPLATES:
        opening = template.header.search(text) if template.has_preface else template.header.match(text)
        if opening is None:
            continue
        roles = [template.role(header) for header in template.header.finditer(text)]
        if template.is_labels and not ({"user", "input"} & {*roles} and "assistant" in roles):
            continue
        if template is INST and "assistant" not in roles:
            continue
        return template
    return None
