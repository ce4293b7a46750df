"""Gemma 4 training data and LoRA training. Each name loads on first use, so data work never waits for torch."""

__lazy_modules__ = [
    "gemma4_ft.conversation",
    "gemma4_ft.errors",
    "gemma4_ft.evaluate.evaluation",
    "gemma4_ft.export.exporting",
    "gemma4_ft.findings",
    "gemma4_ft.format.options",
    "gemma4_ft.format.parse",
    "gemma4_ft.generate.chat",
    "gemma4_ft.pipeline.convert",
    "gemma4_ft.pipeline.inspection",
    "gemma4_ft.pipeline.single",
    "gemma4_ft.pipeline.summary",
    "gemma4_ft.pipeline.validation",
    "gemma4_ft.read",
    "gemma4_ft.recipe.memory_options",
    "gemma4_ft.recipe.source",
    "gemma4_ft.train.job",
    "gemma4_ft.train.trainer",
]

from gemma4_ft.conversation import Call, Conversation, Media, Model, Result, System, User
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.evaluate.evaluation import evaluate_run
from gemma4_ft.export.exporting import export_run
from gemma4_ft.findings import Finding
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.format.parse import parse_completion, parse_text
from gemma4_ft.generate.chat import Chat
from gemma4_ft.pipeline.convert import convert_data
from gemma4_ft.pipeline.inspection import Inspector
from gemma4_ft.pipeline.single import read_conversations, render
from gemma4_ft.pipeline.summary import InvalidData, Summary
from gemma4_ft.pipeline.validation import validate_data
from gemma4_ft.read import ReadOptions
from gemma4_ft.recipe.memory_options import MemoryOptions
from gemma4_ft.recipe.source import Source
from gemma4_ft.train.job import plan_recipe, train_recipe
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
