"""Nothing is lost: a run that is stopped in any way ends as if it had not been."""

import errno
import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from gemma4_ft import Gemma4Error, Gemma4Trainer, train_recipe
from gemma4_ft.recipe.run import Run
from tests.support.conversations import records, write_jsonl
from tests.support.models import relative_error
from tests.support.runs import learned, write_recipe


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Adam, dropout, a schedule and several epochs: all the state that a checkpoint must hold."""
    trainer = {"optim": "adamw_torch", "max_steps": 14, "save_steps": 1, "warmup_steps": 2}
    recipe = write_recipe(tmp_path_factory.mktemp("resume"), 10, trainer, eval_data=0.1, lora={"r": 4, "dropout": 0.1})
    return recipe, train_recipe(recipe)


def train_elsewhere(recipe, folder):
    """Children of a server that has imported everything start at once."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gemma4_ft.train.job", "gemma4_ft.cli"])
    process = context.Process(target=exec, args=(_RUN, {"arguments": ["train", str(recipe), f"output={folder}"]}))
    process.start()
    return process


_RUN = "from gemma4_ft.cli import main; main(arguments)"


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition() and process.is_alive():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def assert_same(folder, whole):
    assert relative_error(learned(folder), learned(whole.folder)) < 1e-6
    losses = [
        [(entry["step"], entry.get("loss"), entry.get("eval_loss")) for entry in run.history()]
        for run in (Run(folder), whole)
    ]
    assert losses[0] == losses[1]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_run_killed_at_random_moments_ends_with_the_same_adapter(job, tmp_path):
    (recipe, whole), run, rng, kills = job, Run(tmp_path), random.Random(0), 0
    while not run.finished:
        process, before = train_elsewhere(recipe, tmp_path), run.checkpoints()
        wait_until(lambda before=before: run.checkpoints()[-1:] != before[-1:], process)
        if kills % 2:
            wait_until((tmp_path / ".saving").exists, process)
        time.sleep(rng.random() * (0.02 if kills % 2 else 0.3))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        kills += 1
        assert load_file(run.checkpoints()[-1] / "adapter_model.safetensors")
    assert kills > 2
    assert_same(tmp_path, whole)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(job, tmp_path, monkeypatch, number):
    (recipe, whole), step = job, Gemma4Trainer.training_step

    def interrupted(self, *arguments):
        if self.state.global_step == 4:
            os.kill(os.getpid(), number)
        return step(self, *arguments)

    monkeypatch.setattr(Gemma4Trainer, "training_step", interrupted)
    with pytest.raises(Gemma4Error, match="saved after optimizer step 5"):
        train_recipe(recipe, [f"output={tmp_path}", "trainer.save_steps=100"])
    assert [path.name for path in Run(tmp_path).checkpoints()] == ["checkpoint-5"]
    assert_same(train_recipe(recipe, [f"output={tmp_path}"]).folder, whole)


def test_a_run_that_died_after_its_last_checkpoint_trains_no_further(job, tmp_path):
    recipe, whole = job
    train_recipe(recipe, [f"output={tmp_path}"]).adapter.rename(tmp_path / ".gone")
    assert_same(train_recipe(recipe, [f"output={tmp_path}"]).folder, whole)


def test_a_changed_recipe_or_dataset_neither_continues_nor_overwrites(cli, tmp_path):
    recipe = write_recipe(tmp_path)
    first = learned(train_recipe(recipe).folder)
    changed = cli("train", recipe, "trainer.learning_rate=5e-4")
    assert (changed.exit_code, "differs in trainer.learning_rate" in changed.stderr) == (1, True)
    assert "finished already" in cli("train", recipe, "memory.token_budget=64").stderr
    write_jsonl(tmp_path / "train.jsonl", records(9, seed=6, turns=1))
    changed = cli("train", recipe)
    assert (changed.exit_code, "differs in the training data" in changed.stderr) == (1, True)
    assert relative_error(learned(tmp_path / "run"), first) == 0
    assert cli("train", recipe, "--overwrite").exit_code == 0
    assert relative_error(learned(tmp_path / "run"), first) > 0.1


def test_a_folder_of_other_files_is_left_alone(cli, tmp_path):
    result = cli("train", write_recipe(tmp_path), f"output={tmp_path}", "--overwrite")
    assert (result.exit_code, "is not a run" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("target", "error", "remedy"),
    [
        ("_save_optimizer_and_scheduler", OSError(errno.ENOSPC, "No space left on device"), "Free some space"),
        ("_save_optimizer_and_scheduler", RuntimeError("unexpected pos 704 vs 598"), "Free some space"),
        ("training_step", torch.OutOfMemoryError("CUDA out of memory"), "memory.token_budget="),
    ],
)
def test_a_full_disk_or_device_gives_a_remedy_and_no_partial_checkpoint(
    cli, tmp_path, monkeypatch, target, error, remedy
):
    def fail(*_):
        raise error

    monkeypatch.setattr(Gemma4Trainer, target, fail)
    result = cli("train", write_recipe(tmp_path))
    assert (result.exit_code, remedy in result.stderr) == (1, True)
    assert not list((tmp_path / "run").rglob("checkpoint-*"))
