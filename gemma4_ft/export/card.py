"""The model card. It is published with the weights, so it holds no training text, access token or local path."""

from collections.abc import Iterator
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from gemma4_ft.conversation import Json
from gemma4_ft.encode.checkpoint import TINY
from gemma4_ft.export import commands
from gemma4_ft.model.served import Served

_RECIPE_KEYS = ("batch_size", "precision", "quantize")
# Any other text in a recipe may be a path, a name or a secret.
_PUBLIC_TEXT = ("precision", "quantize", "lr_scheduler_type", "optim", "target_modules", "init_lora_weights", "towers")


def model_card(served: Served, kind: str, name: str, projector: bool, **facts: Any) -> str:
    base = served.checkpoint.name
    hub_name = None if Path(base).is_dir() or base == TINY else base
    recipe = served.recipe.model_dump(mode="json")
    settings = _public({key: recipe[key] for key in _RECIPE_KEYS})
    settings |= {section: _public(recipe[section]) for section in ("lora", "trainer")}
    environment = Environment(
        loader=PackageLoader("gemma4_ft.export", "."), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("card.md.jinja").render(
        kind=kind,
        name=name,
        hub_name=hub_name,
        version=version("gemma4-ft"),
        thinking=served.thinking,
        unified=projector and served.checkpoint.config["model_type"] == "gemma4_unified",
        recipe=_yaml({"model": hub_name or "BASE_MODEL", **settings, "format": _format(asdict(served.options))}),
        sources=list(_sources(served)),
        losses=served.run.held_out_losses(),
        duties=list(commands.client_duties(served)),
        vllm=commands.vllm_command(served, name),
        vllm_adapter=commands.vllm_adapter_command(served, name, hub_name or "BASE_MODEL"),
        adapter_obstacle=commands.adapter_obstacle(served),
        llama=commands.llama_command(served, name, projector),
        ollama_differences=list(commands.ollama_differences(served)),
        **facts,
    )


def _sources(served: Served) -> Iterator[dict[str, Json]]:
    common = asdict(served.options)
    for source, options in zip(served.sources, map(asdict, served.formats), strict=True):
        own = _format({key: value for key, value in options.items() if value != common[key]})
        yield source | {"format": ", ".join(f"{key}: {value}" for key, value in own.items())}


def _format(options: dict[str, Json]) -> dict[str, Json]:
    hidden = {"system": "SYSTEM_TEXT", "tools": "TOOLS_FILE"}
    shown = {key: hidden[key] if key in hidden and value else value for key, value in options.items()}
    return {key: ",".join(value) if key == "train_on" else value for key, value in shown.items()}


def _public(section: dict[str, Json]) -> dict[str, Json]:
    def numeric(value: Json) -> bool:
        if isinstance(value, dict | list):
            return all(map(numeric, value.values() if isinstance(value, dict) else value))
        return isinstance(value, int | float)

    return {key: value for key, value in section.items() if key in _PUBLIC_TEXT or numeric(value)}


def _yaml(value: Json) -> str:
    return yaml.safe_dump(value, sort_keys=False).rstrip()
