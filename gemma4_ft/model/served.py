"""A finished run as a server sees it: its model, its format, and the template that gives its prompts."""

import json
from dataclasses import replace
from pathlib import Path

from gemma4_ft.conversation import Conversation
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.format.render import Style
from gemma4_ft.format.template import current_template
from gemma4_ft.pipeline.job import THINKING
from gemma4_ft.recipe.run import Run

# A request that has the text already, as those of `eval --server` do, does not get it twice.
_SYSTEM = """\
{%- set run_system = TEXT -%}
{%- if messages and messages[0]['role'] in ['system', 'developer'] -%}
    {%- set given = namespace(text='') -%}
    {%- if messages[0]['content'] is string -%}
        {%- set given.text = messages[0]['content'] | trim -%}
    {%- elif messages[0]['content'] -%}
        {%- for part in messages[0]['content'] -%}
            {%- set given.text = (given.text + '\\n' + part['text']) | trim -%}
        {%- endfor -%}
    {%- endif -%}
    {%- if not (given.text + '\\n\\n').startswith(run_system + '\\n\\n') -%}
        {%- set given.text = run_system + '\\n\\n' + given.text -%}
    {%- endif -%}
    {%- set messages = [{'role': 'system', 'content': given.text}] + messages[1:] -%}
{%- else -%}
    {%- set messages = [{'role': 'system', 'content': run_system}] + messages -%}
{%- endif -%}
"""
_PROMPT_OPTIONS = ("empty_thought", "preserve_thinking", "system", "results", "call_text", "image_tokens")


class Served:
    """`model` stands in for the recipe's base model, and `thinking` for what the run's data says."""

    def __init__(self, run: Run | str | Path, model: str | Path | None = None, thinking: bool | None = None) -> None:
        self.run = run if isinstance(run, Run) else Run(run)
        self.recipe, self.sources = self.run.recipe, self.run.record["data"]
        if not self.run.finished:
            raise Gemma4Error(f"{self.run.folder} has no adapter yet. Run its `gemma4-ft train` command to finish it.")
        self.formats = self.run.formats
        self.checkpoint = Checkpoint(model or self.run.locate(self.recipe.model))
        self.thinking = any(THINKING in source["counts"] for source in self.sources) if thinking is None else thinking

    @property
    def options(self) -> FormatOptions:
        """Those of the source that the model saw most."""
        seen = [source["weight"] * source["conversations"] for source in self.sources]
        return self.formats[seen.index(max(seen))]

    @property
    def differing_options(self) -> list[str]:
        """Options that change the prompt and on which the sources disagree."""
        return [name for name in _PROMPT_OPTIONS if len({getattr(each, name) for each in self.formats}) > 1]

    def style(self, thinking: bool) -> Style:
        options = replace(self.options, thinking="on" if thinking else "off")
        return serving_style(Style.of(Conversation([]), options, self.checkpoint.has_empty_thought(options)))

    def template(self) -> str:
        """The checkpoint's template with the run's options as its defaults. Default options leave it as it is."""
        options, empty_thought = self.options, self.style(thinking=False).empty_thought
        template = self.checkpoint.template(options)
        if empty_thought != self.checkpoint.has_empty_thought(options):
            template = current_template(empty_thought)
        switches = {"enable_thinking": self.thinking, "preserve_thinking": options.preserve_thinking}
        opening = [f"{{%- set {name} = {name} | default(true) -%}}\n" for name, on in switches.items() if on]
        if system := (options.system or "").strip():
            opening.append(_SYSTEM.replace("TEXT", json.dumps(system, ensure_ascii=False)))
        return "".join([*opening, template])


def serving_style(style: Style) -> Style:
    """No server keeps the empty channel in earlier turns, whatever training did to save time."""
    return replace(style, every_turn=False)
