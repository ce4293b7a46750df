"""Files to records, and records of any dialect to conversations."""

from gemma4_ft.read.conditions import FILTERED
from gemma4_ft.read.decode import decode_record
from gemma4_ft.read.options import ReadOptions
from gemma4_ft.read.reader import read_conversation
from gemma4_ft.read.records import Record
from gemma4_ft.read.selection import unused_scores
from gemma4_ft.read.sources import read_records, source_files, source_size
from gemma4_ft.read.splits import check_sources
from gemma4_ft.read.tool_files import load_tools
from gemma4_ft.read.tools import read_tools

__all__ = [
    "FILTERED",
    "ReadOptions",
    "Record",
    "check_sources",
    "decode_record",
    "load_tools",
    "read_conversation",
    "read_records",
    "read_tools",
    "source_files",
    "source_size",
    "unused_scores",
]
