"""Gemma 4 training data and LoRA training. Names load on first use, so data work never waits for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemma4_ft.conversation import Call, Conversation, Media, Model, Result, System, User
    from gemma4_ft.errors import Gemma4Error
    from gemma4_ft.findings import Finding
    from gemma4_ft.format.options import FormatOptions
    from gemma4_ft.format.parse import parse_completion, parse_text
    from gemma4_ft.pipeline.convert import convert_data
    from gemma4_ft.pipeline.inspection import Inspector
    from gemma4_ft.pipeline.single import read_conversations, render
    from gemma4_ft.pipeline.summary import InvalidData, Summary
    from gemma4_ft.pipeline.validation import validate_data
    from gemma4_ft.read import ReadOptions
    from gemma4_ft.serve.chat import Chat
    from gemma4_ft.serve.evaluate import evaluate_run
    from gemma4_ft.serve.export import export_run
    from gemma4_ft.train.data import Source
    from gemma4_ft.train.job import plan_recipe, train_recipe
    from gemma4_ft.train.memory_options import MemoryOptions
    from gemma4_ft.train.trainer import Gemma4Trainer

__all__ = [
    "Call",
    "Chat",
    "Conversation",
    "Finding",
    "FormatOptions",
    "Gemma4Error",
    "Gemma4Trainer",
    "Inspector",
    "InvalidData",
    "Media",
    "MemoryOptions",
    "Model",
    "ReadOptions",
    "Result",
    "Source",
    "Summary",
    "System",
    "User",
    "convert_data",
    "evaluate_run",
    "export_run",
    "parse_completion",
    "parse_text",
    "plan_recipe",
    "read_conversations",
    "render",
    "train_recipe",
    "validate_data",
]

_MODULES = {
    "conversation": ("Call", "Conversation", "Media", "Model", "Result", "System", "User"),
    "errors": ("Gemma4Error",),
    "findings": ("Finding",),
    "format.options": ("FormatOptions",),
    "format.parse": ("parse_completion", "parse_text"),
    "pipeline.convert": ("convert_data",),
    "pipeline.inspection": ("Inspector",),
    "pipeline.single": ("read_conversations", "render"),
    "pipeline.summary": ("InvalidData", "Summary"),
    "pipeline.validation": ("validate_data",),
    "read": ("ReadOptions",),
    "serve.chat": ("Chat",),
    "serve.evaluate": ("evaluate_run",),
    "serve.export": ("export_run",),
    "train.data": ("Source",),
    "train.job": ("plan_recipe", "train_recipe"),
    "train.memory_options": ("MemoryOptions",),
    "train.trainer": ("Gemma4Trainer",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
