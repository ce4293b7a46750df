import gc
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and tests run side by side

pytest_plugins = ["tests.support.finished_runs"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["GEMMA4_FT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_DATASETS_CACHE"] = str(tmp_path_factory.mktemp("datasets"))


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """accelerate collects garbage for each trainer. Without this, it would walk all that torch imports every time."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


@pytest.fixture(scope="session")
def shared():
    """The folder of outside test data: public corpora, the published configs and tokenizer, and the yardstick."""
    if not os.environ.get("GEMMA4_FT_TEST_DATA"):
        pytest.skip("GEMMA4_FT_TEST_DATA is not set")
    return Path(os.environ["GEMMA4_FT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def hub(shared, tmp_path_factory):
    """Maps a size such as "E2B" to its published checkpoint folder, without weights."""
    folder = tmp_path_factory.mktemp("hub")
    subprocess.run([sys.executable, "-B", shared / "tools" / "unpack_hub.py", folder], check=True)
    return {path.name.removeprefix("gemma-4-").removesuffix("-it"): path for path in folder.glob("gemma-4-*")}


@pytest.fixture(scope="session")
def serving_view(shared):
    """The yardstick: prompts and completions from Google's own template."""
    import runpy

    return runpy.run_path(str(shared / "tools" / "serving_view.py"))["steps"]


@pytest.fixture
def cli():
    """Run the command in this process. An exception that would print a traceback fails the test."""
    from click.testing import CliRunner

    from gemma4_ft.cli import main

    return lambda *arguments, **settings: CliRunner().invoke(
        main, [str(argument) for argument in arguments], catch_exceptions=False, **settings
    )


@pytest.fixture(scope="session")
def checkpoint(request, tmp_path_factory):
    """Maps "tiny" or a published size to a small checkpoint folder with weights. The real tokenizer is outside data."""
    import torch

    from gemma4_ft.encode.checkpoint import Checkpoint
    from gemma4_ft.model.loading import load_model
    from tests.support.models import shrink

    @cache
    def folder(size, real_tokenizer=False):
        if size == "tiny":
            load_model(Checkpoint("tiny"), torch.float32)
            return Checkpoint("tiny").folder
        published = request.getfixturevalue("hub")[size] if real_tokenizer else None
        return shrink(size, tmp_path_factory.mktemp("checkpoint") / "model", published)

    return folder
