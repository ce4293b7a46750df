"""Datasets on the Hub. Their own JSON and CSV files are read as they are, since Arrow would retype the values."""

__lazy_modules__ = ["datasets", "huggingface_hub"]

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub

from gemma4_ft.errors import Gemma4Error, UsageError, nearest
from gemma4_ft.read.containers.arrow import dataset_records
from gemma4_ft.read.containers.files import file_records, is_data_file
from gemma4_ft.read.containers.message_rows import grouped
from gemma4_ft.read.records import Record

_SPLIT_NAME = re.compile(r"(?:^|\+)([\w.-]+)")
_FILE_URL = re.compile(r"hf://datasets/([^@]+)@([^/]+)/(.+)")


def hub_records(name: str, config: str | None, split: str, file: str) -> Iterator[Record]:
    try:
        builder = datasets.load_dataset_builder(name, config)
        paths = _own_files(builder, _SPLIT_NAME.findall(split), file)
        dataset = None if paths else datasets.load_dataset(name, config, split=split)
    except Gemma4Error:
        raise
    except Exception as error:  # The library raises a dozen kinds, from itself and from its HTTP client.
        raise _explained(name, file, error) from None
    return _sliced(paths, split, file) if paths else grouped(dataset_records(dataset, file))


def _own_files(builder: Any, splits: list[str], file: str) -> dict[str, dict[str, Path]]:
    """The downloaded files of each split by name, or nothing if only the library knows how to read them."""
    listed = {str(split): urls for split, urls in (builder.config.data_files or {}).items()}
    for split in splits:
        if listed and split not in listed and split != "all":
            raise UsageError(f"{file}: the dataset has no split {split!r}. {nearest(split, listed)}")
    has_settings = any(getattr(builder.config, key, None) for key in ("field", "names", "column_names", "skiprows"))
    if builder.name not in ("json", "csv") or has_settings or not set(splits) <= listed.keys():
        return {}
    places = {split: [_FILE_URL.fullmatch(url) for url in listed[split]] for split in splits}
    if not all(place and is_data_file(Path(place[3])) for each in places.values() for place in each):
        return {}
    return {split: {place[3]: _download(*place.groups()) for place in each if place} for split, each in places.items()}


def _download(name: str, revision: str, path: str) -> Path:
    return Path(huggingface_hub.hf_hub_download(name, path, repo_type="dataset", revision=revision))


def _sliced(paths: dict[str, dict[str, Path]], split: str, file: str) -> Iterator[Record]:
    def records(name: str) -> Iterator[Record]:
        for inside, path in paths[name].items():
            yield from file_records(path, file if len(paths[name]) == 1 else f"{file}:{inside}")

    if split in paths:
        yield from records(split)
        return
    lengths = {name: sum(1 for _ in records(name)) for name in paths}
    try:
        slices = datasets.ReadInstruction.from_spec(split).to_absolute(lengths)
    except ValueError as error:
        raise UsageError(f"{file}: {error}. Write a slice as train[:1000] or train[:10%].") from None
    for each in slices:
        yield from islice(records(each.splitname), each.from_, each.to)


def _explained(name: str, file: str, error: Exception) -> Gemma4Error:
    """`datasets` words most failures alike, so the Hub is asked once more which one this is."""
    errors = huggingface_hub.errors
    try:
        huggingface_hub.auth_check(name, repo_type="dataset")
    except errors.GatedRepoError:
        return Gemma4Error(
            f"The dataset {name} is gated. Accept its terms on its page on the Hub, then log in with `hf auth login`."
        )
    except errors.RepositoryNotFoundError:
        return UsageError(
            f"{file} is not a file here, and the Hub has no dataset {name}."
            " Check the name. If it is private, log in with `hf auth login`."
        )
    except errors.HFValidationError:
        return UsageError(f"{file} is not a file here, and {name} is no valid name for a dataset on the Hub.")
    except Exception as failure:
        return Gemma4Error(
            f"The Hub cannot be reached for the dataset {name} ({_first_line(failure)})."
            " Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or download its files and name those."
        )
    return UsageError(f"The Hub has {name}, but {file} cannot be read: {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__
