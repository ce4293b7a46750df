"""From a YAML file or a bundled name, what it extends, and overrides, to one recipe."""

import re
from collections.abc import Sequence
from glob import glob
from pathlib import Path
from typing import Any

import yaml

from gemma4_ft.errors import UsageError, nearest
from gemma4_ft.files import bundled
from gemma4_ft.recipe.schema import Recipe, make_recipe

_SECTIONS = ("lora", "format", "memory", "trainer")


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `2e-4` is a number, and `on` and `off` are words. No key may stand twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark, "Join the two.")
            seen.add(key.value)
        return node


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":bool", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile("(?i:true|false)$"), list("tTfF"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def bundled_names(folder: str = "recipes") -> list[str]:
    return sorted(path.stem for path in bundled(folder).glob("*.yaml"))


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """`name` is a file or a bundled recipe or preset. An override is `key=value` or `section.key=value`."""
    settings = _read(_find(str(name), Path()), ())
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise UsageError(f"{override!r} is not an override. Write key=value, such as trainer.max_steps=10.")
        literal = key in ("format.system", "model", "output")
        value: Any = text if literal and text != "null" else _parse(text, override)
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = _merge(settings, value)
    return make_recipe(settings)


def _find(name: str, beside: Path) -> Path:
    for path in (beside / name, bundled("recipes") / f"{name}.yaml", bundled("configs") / f"{name}.yaml"):
        if path.is_file():
            return path
    hint = nearest(name, bundled_names() + bundled_names("configs"))
    raise UsageError(f"{name} is neither a file nor a bundled recipe. {hint}")


def _read(path: Path, parents: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in parents:
        raise UsageError(f"{path} extends itself. Remove one `extends`.")
    settings = _parse(path.read_bytes(), str(path))
    if not isinstance(settings, dict):
        raise UsageError(f"{path} is not a recipe. It needs keys such as model, data and output.")
    # A section whose keys are all commented out changes nothing.
    settings = {key: value for key, value in settings.items() if value is not None or key not in _SECTIONS}
    _locate_inputs(settings, path.parent)
    bases = settings.pop("extends", None) or []
    merged: dict[str, Any] = {}
    for base in bases if isinstance(bases, list) else [bases]:
        merged = _merge(merged, _read(_find(str(base), path.parent), (*parents, path.resolve())))
    return _merge(merged, settings)


def _locate_inputs(settings: dict[str, Any], folder: Path) -> None:
    """A relative input path means the file beside the recipe if there is one, and else the working folder's."""

    def located(value: Any) -> Any:
        if isinstance(value, list):
            return [located(part) for part in value]
        if isinstance(value, dict):
            inputs = ("data", "eval_data", "path", "format", "tools", "media_root")
            return {key: located(part) if key in inputs else part for key, part in value.items()}
        if isinstance(value, str) and value and ((folder / value).exists() or glob(value, root_dir=folder)):  # noqa: PTH207
            return str(folder / value)
        return value

    settings.update(located(settings))


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = f":{mark.line + 1}" if mark and isinstance(text, bytes) else ""
        problem = getattr(error, "problem", None) or getattr(error, "reason", "")
        remedy = getattr(error, "note", None) or "Check its quotes and indentation."
        raise UsageError(f"{where}{line} is not valid YAML: {problem}. {remedy}") from error


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged
