"""The `gemma4-ft` command. Each subcommand is the `command` of a module here, imported only when it is wanted."""

import errno
import os
from importlib import import_module
from typing import Any

import click

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.pipeline.summary import InvalidData
from gemma4_ft.report.findings import print_summary
from gemma4_ft.report.text import printable
from gemma4_ft.version import VERSION

_COMMANDS = ("validate", "convert", "inspect", "train", "check", "eval", "chat", "export")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"{__name__}.{cmd_name}").command if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> Any:
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        try:
            return super().invoke(ctx)
        except InvalidData as error:
            print_summary(error.summary, to_stderr=True)
            message, status = error.conclusion, error.exit_status
        except Gemma4Error as error:
            message, status = str(error), error.exit_status
        except BrokenPipeError:
            raise
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "Free some space, or write to another disk." if full else "Check the path and its permissions."
            message, status = f"{error}. {remedy}", 1
        click.echo(f"error: {printable(message)}", err=True)
        raise SystemExit(status)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="gemma4-ft")
def main() -> None:
    """Validate, convert and train chat and tool data for Gemma 4."""
