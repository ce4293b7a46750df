"""Nothing is lost: a run that is stopped in any way ends as if it had not been."""

import errno
import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import time
from contextlib import redirect_stderr

import pytest
import torch
from safetensors.torch import load_file

from gemma4_ft import Gemma4Error, Gemma4Trainer, evaluate_run, train_recipe
from gemma4_ft.model.adapters import ADAPTER_FILE
from gemma4_ft.recipe.run import Run
from gemma4_ft.train.callbacks import Progress
from tests.support.conversations import records, write_jsonl
from tests.support.models import randomize_adapters, relative_error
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
    context.set_forkserver_preload(
        [
            "gemma4_ft.train.job",
            "gemma4_ft.train.trainer",
            "gemma4_ft.cli",
            "transformers.models.gemma4.modeling_gemma4",
        ]
    )
    process = context.Process(target=exec, args=(_RUN, {"arguments": ["train", str(recipe), f"output={folder}"]}))
    process.start()
    return process


# A child that collects garbage among the server's objects would copy every page that they lie on.
_RUN = "import gc; gc.freeze(); from gemma4_ft.cli import main; main(arguments)"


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
    while kills < 4 and not run.finished:  # twice in training, twice while saving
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
    if not run.finished:
        train_recipe(recipe, [f"output={tmp_path}"])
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
    (recipe, whole), run = job, shutil.copytree(job[1].folder, tmp_path / "run")
    shutil.rmtree(run / "adapter")
    assert_same(train_recipe(recipe, [f"output={run}"]).folder, whole)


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
        ("training_step", torch.OutOfMemoryError("CUDA out of memory"), "memory.limit"),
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


@pytest.mark.parametrize(
    ("name", "damage"),
    [("optimizer.pt", "gone"), ("optimizer.pt", "cut"), ("trainer_state.json", "cut"), (ADAPTER_FILE, "flipped")],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(cli, job, tmp_path, name, damage):
    (recipe, whole), run = job, shutil.copytree(job[1].folder, tmp_path / "run")
    shutil.rmtree(run / "adapter")
    file = run / "checkpoint-14" / name
    content = file.read_bytes()
    file.unlink()
    if damage != "gone":
        file.write_bytes(content[:200] if damage == "cut" else content[:-1] + bytes([content[-1] ^ 1]))
    said = cli("train", recipe, f"output={run}").stderr
    assert f"checkpoint-14 is skipped, since its {name}" in said and f"Continuing from {run}/checkpoint-13" in said
    assert_same(run, whole)


def test_ctrl_c_saves_though_it_has_closed_the_pipe_of_the_output(job, tmp_path, monkeypatch):
    (reading, writing), step = os.pipe(), Gemma4Trainer.training_step

    def interrupted(self, *arguments):
        if self.state.global_step == 2:
            os.close(reading)
            os.kill(os.getpid(), signal.SIGINT)
            self.pop_callback(Progress)
            self.add_callback(progress := Progress())
            progress.on_train_begin(None, self.state, None)  # so that a line is due
        return step(self, *arguments)

    monkeypatch.setattr(Gemma4Trainer, "training_step", interrupted)
    with os.fdopen(writing, "w") as pipe, redirect_stderr(pipe), pytest.raises(Gemma4Error, match="saved after"):
        train_recipe(job[0], [f"output={tmp_path}", "trainer.save_steps=100"])
    assert [path.name for path in Run(tmp_path).checkpoints()] == ["checkpoint-3"]


def test_an_overwritten_run_stays_whole_until_its_successor_is(cli, tmp_path, monkeypatch):
    def content():
        return {path: path.read_bytes() for path in [*run.folder.glob("*.*"), *run.adapter.iterdir()]}

    def interrupted(self, *arguments):
        if self.state.global_step == 0:
            os.kill(os.getpid(), signal.SIGINT)
        return step(self, *arguments)

    recipe, step = write_recipe(tmp_path), Gemma4Trainer.training_step
    run, command = train_recipe(recipe), ("train", recipe, "trainer.max_steps=2", "--overwrite")
    for folder in (run.folder, run.adapter):
        (folder / "notes.txt").write_text("mine")
    before, first = content(), learned(run.folder)
    monkeypatch.setattr(Gemma4Trainer, "training_step", interrupted)
    assert cli(*command).exit_code == 1
    assert content() == before
    assert "overwriting/checkpoint-1" in cli(*command).stderr
    assert relative_error(learned(run.folder), first) > 0.01
    assert (run.recipe.trainer["max_steps"], run.history()[-1]["step"], run.checkpoints()[-1].name) == (
        2,
        2,
        "checkpoint-2",
    )
    assert [(folder / "notes.txt").read_text() for folder in (run.folder, run.adapter)] == ["mine", "mine"]
    assert not (run.folder / "overwriting").exists()


@pytest.mark.parametrize(
    "overrides",
    [["max_steps=0"], ["learning_rate=0"], ["num_train_epochs=0"], ["max_steps=1", "warmup_steps=5"]],
    ids=" ".join,
)
def test_no_run_succeeds_with_an_untrained_adapter(cli, tmp_path, overrides):
    result = cli("train", write_recipe(tmp_path), *(f"trainer.{override}" for override in overrides))
    assert result.exit_code and not Run(tmp_path / "run").finished


def test_the_reported_loss_is_that_of_the_best_adapter_when_that_is_kept(cli, tmp_path, monkeypatch):
    step = Gemma4Trainer.training_step

    def ruined_at_the_end(self, model, *arguments):
        if self.state.global_step == 2:
            randomize_adapters(model)
        return step(self, model, *arguments)

    monkeypatch.setattr(Gemma4Trainer, "training_step", ruined_at_the_end)
    trainer = {"max_steps": 3, "eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    said = cli("train", write_recipe(tmp_path, 9, trainer, eval_data=0.3, format={"call_text": "keep"})).stdout
    kinds = evaluate_run(tmp_path / "run", base=False, max_new_tokens=1).models["tuned"].losses.values()
    loss = sum(kind["loss"] * kind["tokens"] for kind in kinds) / sum(kind["tokens"] for kind in kinds)
    assert float(re.search(r"(\S+) after", said)[1]) == pytest.approx(loss, abs=1e-3)
    assert abs(Run(tmp_path / "run").history()[-1]["eval_loss"] - loss) > 0.01


def test_the_trainer_shows_each_epoch_in_another_order(tmp_path, monkeypatch):
    lengths, step = [], Gemma4Trainer.training_step

    def noting(self, model, inputs, *others):
        lengths.extend(len(tree.ids) for tree in inputs["batch"].trees)
        return step(self, model, inputs, *others)

    monkeypatch.setattr(Gemma4Trainer, "training_step", noting)
    train_recipe(write_recipe(tmp_path, 8, {"num_train_epochs": 2}))
    assert lengths[:8] != lengths[8:] and sorted(lengths[:8]) == sorted(lengths[8:])
