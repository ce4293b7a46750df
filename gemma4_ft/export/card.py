"""The model card. It is published with the weights, so it holds no training text, access token or local path."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from gemma4_ft.conversation import Json
from gemma4_ft.encode.checkpoint import is_hub_name
from gemma4_ft.export import commands
from gemma4_ft.model.served import Served
from gemma4_ft.recipe.run import Run
from gemma4_ft.version import VERSION

_RECIPE_KEYS = ("batch_size", "precision", "quantize")
# Any other text in a recipe may be a path, a name or a secret.
_PUBLIC_TEXT = ("precision", "quantize", "lr_scheduler_type", "optim", "target_modules", "init_lora_weights", "towers")


def model_card(served: Served, kind: str, name: str, projector: bool, **facts: Any) -> str:
    hub_name = served.checkpoint.name if is_hub_name(served.checkpoint.name) else None
    run, base = served.run, hub_name or "BASE_MODEL"
    environment = Environment(
        loader=PackageLoader("gemma4_ft.export", "."), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("card.md.jinja").render(
        kind=kind,
        name=name,
        hub_name=hub_name,
        version=VERSION,
        thinking=served.thinking,
        unified=projector and served.checkpoint.config["model_type"] == "gemma4_unified",
        recipe=run and _yaml({"model": base, **_settings(run), "format": _format(asdict(served.options))}),
        sources=run and list(_sources(run, served)),
        losses=run and run.held_out_losses(),
        keeps_call_text=any(options.call_text == "keep" for options in served.formats),
        has_adapter=served.adapter is not None,
        duties=list(commands.client_duties(served)),
        vllm=commands.vllm_command(served, name),
        vllm_adapter=served.adapter and commands.vllm_adapter_command(served, name, base),
        adapter_obstacle=commands.adapter_obstacle(served),
        llama=commands.llama_command(served, name, projector),
        ollama_differences=list(commands.ollama_differences(served)),
        **facts,
    )


def _settings(run: Run) -> dict[str, Json]:
    recipe = run.recipe.model_dump(mode="json")
    settings = _public({key: recipe[key] for key in _RECIPE_KEYS})
    return settings | {section: _public(recipe[section]) for section in ("lora", "trainer")}


def _sources(run: Run, served: Served) -> Iterator[dict[str, Json]]:
    common = asdict(served.options)
    for source, options in zip(run.record["data"], map(asdict, run.formats), strict=True):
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
