"""A file of declarations, as `--tools` names it."""

from os import PathLike
from pathlib import Path

from gemma4_ft.conversation import Tool
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.read.containers.json_text import json_records
from gemma4_ft.read.decode import decode_record
from gemma4_ft.read.tools import read_tools


def load_tools(path: str | PathLike[str]) -> list[Tool]:
    """The declarations in a JSON or JSONL file: an OpenAI list, or what an MCP server answers to `tools/list`."""
    notes, tools = Notes(), []
    try:
        with Path(path).expanduser().open("rb") as stream:
            for record in json_records(stream, str(path)):
                tools += read_tools(decode_record(record), notes)
    except OSError as error:
        raise UsageError(f"Cannot read the tools in {path}: {error.strerror}.") from None
    except RecordStopped as error:
        raise Gemma4Error(f"{path}:{record.line}: {error}") from None
    for finding in notes.findings:
        if finding.severity == "error":
            raise Gemma4Error(f"{path}: {finding.message} {finding.remedy}")
    if not tools:
        raise Gemma4Error(f"{path} declares no tools. Give a list of OpenAI functions or of MCP tools.")
    return tools
