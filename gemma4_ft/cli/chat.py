__lazy_modules__ = ["gemma4_ft.generate.chat"]

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.generate.chat import Chat
from gemma4_ft.report.text import printable

_HELP = "/think switches thinking, /undo forgets the last turn, /new starts again, /quit or Ctrl-D ends."


@click.command("chat", epilog=_HELP)
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--thinking/--no-thinking", default=None, help="Default: as the run was trained.")
@click.option("--tools", help="A file of declarations (OpenAI or MCP). Default: the run's.")
@click.option("--system", help="The system prompt. The run's own system text goes before it.")
@click.option("--temperature", type=click.FloatRange(0), help="0 is greedy. Default: the model's.")
@click.option("--max-new-tokens", type=click.IntRange(1), default=4096, show_default=True, help="For each step.")
@click.option("--quantize/--no-quantize", default=None, help="Use 4-bit base weights. Default: as in training.")
@click.option("--model", "-m", help="Where the run's base model is now, if it has moved.")
def command(run: Path, **settings: Any) -> None:
    """Talk to the tuned model. When it calls a tool, you type the result; nothing is executed."""

    chat = Chat(run, **settings)
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  # line editing for input()
    tools = ", ".join(tool["name"] for tool in chat.conversation.tools) or "none"
    click.echo(printable(f"Thinking is {'on' if chat.thinking else 'off'}. Tools: {tools}.\n{_HELP}"), err=True)
    with suppress(EOFError):
        while (line := _ask("you")) != "/quit":
            if line == "/think":
                chat.thinking = not chat.thinking
                click.echo(f"Thinking is {'on' if chat.thinking else 'off'}.", err=True)
            elif line in ("/undo", "/new"):
                chat.undo() if line == "/undo" else chat.reset()
            elif line:
                chat.say(line)
                _turn(chat)


def _turn(chat: Chat) -> None:
    """A turn that goes wrong is forgotten whole, so the history stays one that training could have held."""
    try:
        while _step(chat):
            for call in chat.pending:
                click.secho(printable(f"call> {call.name} {json.dumps(call.arguments, ensure_ascii=False)}"), fg="cyan")
                chat.give(_ask("result"))
    except (Gemma4Error, KeyboardInterrupt) as error:
        click.echo(f"{printable(str(error)) or 'Interrupted.'} The turn is forgotten.", err=True)
        chat.undo()


def _step(chat: Chat) -> bool:
    """Stream one step, and tell whether it calls."""
    current, line_open = None, False

    def show(kind: str, text: str) -> None:
        nonlocal current, line_open
        if kind == "call" or (kind != current and not text.strip()):
            return
        if kind != current:
            text = "\n" * line_open + f"{'model' if kind == 'answer' else kind}> {text.lstrip()}"
        current, line_open = kind, not text.endswith("\n")
        click.secho(printable(text), nl=False, dim=kind == "thought")

    try:
        reply = chat.step(show)
    finally:
        click.echo(nl=line_open)
    if not reply.stopped:
        raise Gemma4Error("The model did not stop within --max-new-tokens.")
    if reply.step is None:
        raise Gemma4Error(f"The model wrote a step that does not parse: {reply.text}\n")
    return bool(chat.pending)


def _ask(label: str) -> str:
    """Piped input is shown, so that the output reads as a conversation."""
    line = input(f"{label}> ").strip()
    if not sys.stdin.isatty():
        click.echo(printable(line))
    return line
