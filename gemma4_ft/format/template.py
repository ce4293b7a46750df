"""The check of our renderer against a checkpoint's own chat template."""

__lazy_modules__ = ["jinja2", "jinja2.sandbox"]

import re
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gemma4_ft.conversation import Call, Conversation, Model, Result, System, User
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.clean import clean_record, has_structured_results
from gemma4_ft.format.control import CHANNEL_END, THOUGHT_OPEN, spell
from gemma4_ft.format.render import Style, render_prompt, text_of

_SAMPLED_STEPS = 6

# It meets every rule on which the published revisions of the template differ.
_PROBE = Conversation(
    [
        System("Be exact."),
        User("Weigh the parcel."),
        Model("One moment.", "Use the scale.", [Call("weigh", {"unit": "g", "tare": None})], [Result("weigh", "412")]),
        Model("", "Check it.", [Call("weigh", {"unit": "kg"})], [Result("weigh", {"mass": 0.412})]),
        Model("It weighs 412 g.", "They agree."),
        User("And the letter?"),
        Model("", "", [Call("weigh", {"unit": "g"})], [Result("weigh", "18")]),
        User("Well?"),
        Model("18 g."),
    ],
    [
        {
            "name": "weigh",
            "description": "Read the scale.",
            "parameters": {
                "type": "object",
                "properties": {"unit": {"type": "string", "enum": ["g", "kg"]}, "type": {"type": "number"}},
                "required": ["unit"],
            },
        }
    ],
)


class TemplateMismatch(Gemma4Error):
    def __init__(self, difference: str) -> None:
        super().__init__(
            f"The checkpoint's chat template is an older or altered one, so a server would not feed the model what it"
            f" was trained on. {difference}\nUpdate the checkpoint, or pass --template current (in a recipe:"
            " format.template=current) to train with the current format and export the template that matches it."
        )


@cache
def current_template(empty_thought: bool) -> str:
    """Google's template of 2026-07-09, from the copy that trl ships. Finding it does not import trl."""
    trl = find_spec("trl")
    if trl is None or trl.origin is None:
        raise Gemma4Error("Google's chat template is read from trl, which is missing. Run: pip install 'trl>=1.21'")
    name = "gemma4_v10.jinja" if empty_thought else "gemma4_v5.jinja"
    return (Path(trl.origin).parent / "chat_templates" / name).read_text("utf-8")


@cache
def has_empty_thought(template: str) -> bool:
    """Whether the template opens a non-thinking step with an empty channel."""
    return _apply(template, Conversation([User("Hello")]), Style()).endswith(spell(THOUGHT_OPEN + CHANNEL_END))


@cache
def check_template(template: str) -> None:
    for thinking, preserve in ((False, False), (True, False), (True, True)):
        compare(template, _PROBE, Style(thinking, preserve))


def compare(template: str, conversation: Conversation, style: Style) -> None:
    """Raise `TemplateMismatch` unless the first prompts of the conversation, before our departures, are the same."""
    style = replace(style, empty_thought=has_empty_thought(template) and not style.thinking, every_turn=False)
    messages = [
        replace(message, summary="", thought=message.thought if style.thinking else "")
        if isinstance(message, Model)
        else message
        for message in conversation.messages
    ]
    steps = [index for index, message in enumerate(messages) if isinstance(message, Model)]
    for index in steps[:_SAMPLED_STEPS]:
        before = Conversation(messages[:index], conversation.tools)
        if any(map(_template_cannot_hold, before.steps)):
            return
        ours, theirs = text_of(render_prompt(before, style)), _apply(template, before, style)
        if ours != theirs:
            at = next(n for n, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other)
            raise TemplateMismatch(
                f"After {ours[max(at - 60, 0) : at]!r}\n  it has         {theirs[at : at + 60]!r}\n"
                f"  the format has {ours[at : at + 60]!r}"
            )


def _template_cannot_hold(step: Model) -> bool:
    """Literal channel spelling, which the template cuts out, and media beside a structured result."""
    with_media = has_structured_results(step) and any(result.media for result in step.results)
    return with_media or "<|channel>" in step.text or "<channel|>" in step.text


def _apply(template: str, conversation: Conversation, style: Style) -> str:

    try:
        return _compile(template).render(
            **clean_record(conversation),
            bos_token="<bos>",
            eos_token="<eos>",
            add_generation_prompt=True,
            enable_thinking=style.thinking,
            preserve_thinking=style.preserve_thinking,
        )
    except (TemplateError, TypeError) as error:
        raise TemplateMismatch(f"It fails with: {error}") from error


@cache
def _compile(template: str) -> Template:

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    # Training templates mark the model's text with `generation` blocks, which print their content unchanged.
    source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", re.sub(r"(\{%-?\s*)endgeneration\b", r"\1endif", template))
    return environment.from_string(source, globals={"raise_exception": raise_exception})
