"""A model as a server sees it: a base, perhaps an adapter, its format, and the template that gives its prompts.

Evaluation, chat and export take this, and nothing else. `open_model` makes it from what a user names.
"""

__lazy_modules__ = ["gemma4_ft.model.fingerprint"]

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from gemma4_ft.conversation import Conversation
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.format.render import Style
from gemma4_ft.format.template import current_template
from gemma4_ft.model.fingerprint import Base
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


@dataclass(frozen=True)
class Served:
    """Only `checkpoint` is required: the defaults describe a plain model that nobody here has tuned."""

    checkpoint: Checkpoint
    adapter: Path | None = None
    """A folder that PEFT loads."""
    formats: list[FormatOptions] = field(default_factory=lambda: [FormatOptions()])
    """Those that it was trained in, the one that it saw most first."""
    thinking: bool = False
    precision: str = "auto"
    quantize: bool = False
    """Whether it was trained beside 4-bit weights."""
    run: Run | None = None
    """Its training, if that is known. It supplies held-out data and the card's history, never the model."""

    @property
    def options(self) -> FormatOptions:
        return self.formats[0]

    def check_weights(self) -> None:
        """Fetch the base's weights, and raise if the adapter says that it was trained on others."""
        if self.adapter and (recorded := Base.of_adapter(self.adapter)):
            recorded.require(Base.of_checkpoint(self.checkpoint), self.checkpoint.name, self.adapter)

    @property
    def differing_options(self) -> list[str]:
        """Options that change the prompt and on which the sources disagree."""
        # To a client, `both` and `keep` are the same.
        formats = [each if each.call_text == "drop" else replace(each, call_text="keep") for each in self.formats]
        return [name for name in _PROMPT_OPTIONS if len({getattr(each, name) for each in formats}) > 1]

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


def open_model(
    source: Served | Run | str | Path, base: str | Path | None = None, thinking: bool | None = None
) -> Served:
    """`base` stands in for the base model that the source names, and `thinking` for what its data says."""
    if isinstance(source, str | os.PathLike):
        source = Run(source)
    served = _of_run(source) if isinstance(source, Run) else source
    if base and str(base) != served.checkpoint.name:
        served = replace(served, checkpoint=Checkpoint(base))
    return served if thinking is None else replace(served, thinking=thinking)


def _of_run(run: Run) -> Served:
    record, recipe = run.record, run.recipe
    if not run.finished:
        raise Gemma4Error(f"{run.folder} has no adapter yet. Run its `gemma4-ft train` command to finish it.")
    sources = sorted(record["data"], key=lambda source: -source["weight"] * source["conversations"])
    return Served(
        Checkpoint(run.locate(recipe.model), record.get("base", {}).get("revision")),
        run.adapter,
        formats=[run.options_of(source) for source in sources],
        thinking=any(THINKING in source["counts"] for source in sources),
        precision=recipe.precision,
        quantize=bool(recipe.quantize),
        run=run,
    )


def serving_style(style: Style) -> Style:
    """No server keeps the empty channel in earlier turns, whatever training did to save time."""
    return replace(style, every_turn=False)
