"""A checkpoint's small files, from a folder or the Hub, read without transformers."""

__lazy_modules__ = ["gemma4_ft.encode.tiny", "gemma4_ft.encode.tokenizer", "huggingface_hub"]

import errno
import re
from functools import cached_property
from pathlib import Path

import huggingface_hub

from gemma4_ft.conversation import Json
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.encode.tokenizer import Tokenizer
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.files import read_json
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.format.template import check_template, current_template, has_empty_thought

TINY = "tiny"
MODEL_TYPES = ("gemma4", "gemma4_unified")
_PUBLISHED = re.compile(r"google/gemma-4-(E2B|E4B|12B|26B-A4B|31B)(-it)?", re.IGNORECASE)
_SMALL_FILES = ["*.json", "*.jinja"]
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class Checkpoint:
    """Nothing is read or fetched until it is asked for. `revision` pins a Hub model to a commit."""

    def __init__(self, name: str | Path, revision: str | None = None) -> None:
        self.name, self._wanted_revision = str(name), revision

    @property
    def revision(self) -> str | None:
        """The commit of a Hub model, which names its folder in the Hub's cache."""
        return self.folder.name if is_hub_name(self.name) else None

    @cached_property
    def folder(self) -> Path:
        """A local folder with the configuration and tokenizer."""
        return self._locate(_SMALL_FILES, self._wanted_revision)

    def with_weights(self) -> Path:
        return self._locate([*_SMALL_FILES, "*.safetensors"], self.revision)

    @property
    def published_size(self) -> str | None:
        """The size, if this is a published Hub name. Text output needs no more than that, so it works offline."""
        match = _PUBLISHED.fullmatch(self.name)
        return match[1].upper() if match and not Path(self.name).is_dir() else None

    @cached_property
    def config(self) -> dict[str, Json]:
        config = self._json("config.json")
        if (kind := config.get("model_type")) not in MODEL_TYPES:
            raise Gemma4Error(
                f"{self.name} is a {kind!r} model, not Gemma 4 in the published layout."
                " Name one such as google/gemma-4-E2B-it."
            )
        return config

    @property
    def context(self) -> int:
        return int(self.config["text_config"].get("max_position_embeddings", 131072))

    @cached_property
    def processor_config(self) -> dict[str, Json]:
        if not (self.folder / "processor_config.json").is_file():
            raise Gemma4Error(
                f"Images and audio need a processor, and {self.name} has no processor_config.json. Name a whole"
                " checkpoint; to Gemma4Trainer, pass the processor as processing_class, not its tokenizer."
            )
        return self._json("processor_config.json")

    @cached_property
    def own_template(self) -> str | None:
        if (path := self.folder / "chat_template.jinja").exists():
            return path.read_text("utf-8")
        if not (self.folder / "tokenizer_config.json").exists():
            return None
        template = self._json("tokenizer_config.json").get("chat_template")
        if isinstance(template, list):
            return next((entry["template"] for entry in template if entry["name"] == "default"), None)
        return template

    def template(self, options: FormatOptions) -> str:
        """The template that a server of this run must use. Raises if it is not the current format."""
        large = not self.config["text_config"].get("hidden_size_per_layer_input")
        if self.own_template is None or options.template == "current":
            return current_template(empty_thought=large)
        check_template(self.own_template)
        return self.own_template

    def has_empty_thought(self, options: FormatOptions) -> bool:
        return has_empty_thought(self.template(options))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file("tokenizer.json"))

    def file(self, name: str) -> Path:
        if not (path := self.folder / name).is_file():
            raise Gemma4Error(f"{self.name} has no {name}. Name a whole Gemma 4 checkpoint, as the Hub publishes it.")
        return path

    def _json(self, name: str) -> dict[str, Json]:
        return read_json(self.file(name), "Download it again.")

    def _locate(self, patterns: list[str], revision: str | None) -> Path:
        if Path(self.name).is_dir():
            return Path(self.name)
        if self.name == TINY:
            return tiny_folder()
        if not is_hub_name(self.name):
            raise UsageError(
                f"There is no model folder {self.name}. Give a folder, tiny, or a Hub name like google/gemma-4-E2B-it."
            )
        return _download(self.name, patterns, revision)


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).is_dir()


def _download(name: str, patterns: list[str], revision: str | None) -> Path:
    errors = huggingface_hub.errors
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.HFValidationError as error:
        raise UsageError(f"{name} is neither a folder nor a valid name on the Hub. Check the name.") from error
    except errors.RevisionNotFoundError as error:
        raise Gemma4Error(
            f"The Hub no longer has revision {revision} of {name}. Name a downloaded copy of it as the model."
        ) from error
    except errors.GatedRepoError as error:
        raise Gemma4Error(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then run: hf auth login"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise Gemma4Error(
            f"{name} is neither a folder nor a model on the Hub. Check the name; for a private one run: hf auth login"
        ) from error
    except Exception as error:  # the Hub's client passes on those of its HTTP and transfer libraries, which vary
        if isinstance(error, OSError) and error.errno in _LOCAL_FAULTS:
            raise
        raise Gemma4Error(
            f"{name} is not on this machine and the Hub did not deliver it ({_reason(error)})."
            " Check the network, or give the path of a downloaded copy. The model tiny works offline."
        ) from error


def _reason(error: BaseException) -> str:
    while error.__cause__ and not hasattr(error, "response"):
        error = error.__cause__
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"HTTP {status}" if status else type(error).__name__
