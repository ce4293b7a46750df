"""Files to records, and records of any dialect to conversations."""

from gemma4_ft.read.decode import decode_record
from gemma4_ft.read.reader import read_conversation
from gemma4_ft.read.records import ReadOptions, Record
from gemma4_ft.read.selection import FILTERED, unused_scores
from gemma4_ft.read.sources import read_records, source_files, source_size
from gemma4_ft.read.splits import mixed_splits
from gemma4_ft.read.tools import load_tools, read_tools

__all__ = [
    "FILTERED",
    "ReadOptions",
    "Record",
    "decode_record",
    "load_tools",
    "mixed_splits",
    "read_conversation",
    "read_records",
    "read_tools",
    "source_files",
    "source_size",
    "unused_scores",
]
