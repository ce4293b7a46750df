"""Options that several commands share."""

import re
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import Any, Literal, get_args, get_origin

import click

from gemma4_ft.format.options import FormatOptions
from gemma4_ft.read import ReadOptions
from gemma4_ft.read.mapping import is_template

Command = Callable[..., None]

_FORMAT_HELP = {
    "thinking": "auto: a conversation with any thought gets <|think|>. off removes thoughts.",
    "empty_thought": "The untrained empty channel of non-thinking steps. auto follows the model's template.",
    "preserve_thinking": "Keep the thoughts before calls in earlier turns.",
    "train_on": "Roles with loss, from thought,answer,call (the default) and system,user,result.",
    "last_turn_only": "Train only the steps after the last user message.",
    "system": "Text to put before the system prompt.",
    "tools": "A file of declarations (OpenAI or MCP) for records that have none.",
    "results": "Turn JSON strings in tool results into objects, or objects into strings.",
    "call_text": "Text beside a call. auto: both in training (the template's next prompt and llama.cpp's), else keep.",
    "control_text": "literal: control tokens and other models' markup in model text are ordinary characters.",
    "max_length": "The most tokens in a step. Default: the model's context. Nothing is ever cut.",
    "overlong": "What a longer step gives.",
    "template": "current: use today's format though the checkpoint has an older template.",
    "image_tokens": "The most tokens for an image: 70, 140, 280, 560 or 1120. Default: the model's, 280.",
    "transcribe": "The data is a table of audio and text in this language, such as English.",
    "translate": "With --transcribe: the table also has a translation into this language.",
}

_MAP_HELP = "A column (prompt=Frage), a template ('prompt={title}\\n{body}') or a role's name (user=customer)."

model_option = click.option("--model", "-m", help="A Hub name, a checkpoint folder, or tiny.")
workers_option = click.option("--workers", type=click.IntRange(1), help="Processes to use. Default: one for each core.")


def format_options(command: Command) -> Command:
    """Add every field of `FormatOptions` as a flag, and pass them on as `options`."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in _FORMAT_HELP if (value := arguments.pop(name)) is not None}
        command(options=FormatOptions(**given), **arguments)

    decorated: Command = run
    for option in reversed(fields(FormatOptions)):
        settings: dict[str, Any] = {"help": _FORMAT_HELP[option.name]}
        if get_origin(option.type) is Literal:
            settings |= {"type": click.Choice(get_args(option.type)), "default": option.default, "show_default": True}
        elif option.type is bool:
            settings["is_flag"] = True
        elif int in get_args(option.type):
            settings["type"] = int
        decorated = click.option(f"--{option.name.replace('_', '-')}", **settings)(decorated)
    return decorated


def read_options(command: Command) -> Command:
    """Add `--where`, `--map`, `--ignore` and the rules for media, and pass them on as `reading`."""

    @click.option("--where", multiple=True, metavar="CONDITION", help="Use only rows that meet it, e.g. 'reward>=1'.")
    @click.option("--map", "columns", multiple=True, metavar="PART=COLUMN", help=_MAP_HELP)
    @click.option("--ignore", multiple=True, metavar="KEY", help="A column or key that is no part of the conversation.")
    @click.option("--media-root", metavar="FOLDER", help="Another folder that image and audio paths may lead into.")
    @click.option("--fetch-media", is_flag=True, help="Download the images and audio that the data gives as URLs.")
    @wraps(command)
    def run(
        where: tuple[str, ...],
        columns: tuple[str, ...],
        ignore: tuple[str, ...],
        media_root: str | None,
        fetch_media: bool,
        **arguments: Any,
    ) -> None:
        pairs = [pair.partition("=") for text in columns for pair in _map_pairs(text)]
        if not all(part and column for part, _, column in pairs):
            raise click.UsageError("--map takes PART=COLUMN pairs, for instance --map user=question,assistant=reply.")
        mapping: dict[str, str] = {}
        for part, _, column in pairs:
            source = column if is_template(column) else column.strip()
            earlier = mapping.get(part.strip())  # A role may have several names.
            mapping[part.strip()] = f"{earlier}|{source}" if earlier else source
        keys = tuple(key.strip() for text in ignore for key in text.split(","))
        command(reading=ReadOptions(where, mapping, media_root, fetch_media, keys), **arguments)

    return run


def _map_pairs(text: str) -> list[str]:
    """Commas separate pairs, but a template runs to the end of its option."""
    head, comma, rest = text.partition(",")
    begins_pair = re.match(r"\s*\w+=", rest) is not None
    if comma and not is_template(head) and (begins_pair or not is_template(rest)):
        return [head, *_map_pairs(rest)]
    return [text]
