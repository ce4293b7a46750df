"""Several processes give the adapter that one gives. The last batch has fewer conversations than there are ranks."""

import json
import os
import socket
import sys

import pytest

from gemma4_ft import train_recipe
from gemma4_ft.files import bundled
from gemma4_ft.recipe.run import Run
from tests.support.conversations import records, write_jsonl
from tests.support.models import relative_error
from tests.support.runs import finish, learned, start, write_recipe

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}

# Trains, and then writes down how much of a decoder weight this rank really holds.
SPY = """
import json, os, sys
from gemma4_ft import Gemma4Trainer
from gemma4_ft.cli import main

train = Gemma4Trainer.train

def spy(self, **settings):
    result = train(self, **settings)
    weight = self.model.get_base_model().model.language_model.layers[0].mlp.up_proj.base_layer.weight
    held = weight.to_local().numel() / weight.numel() if hasattr(weight, "to_local") else 1
    with open(os.path.join(self.args.output_dir, f"rank{self.args.process_index}.json"), "w") as file:
        json.dump({"held": held, "wrapped": self.model_wrapped is not self.model}, file)
    return result

Gemma4Trainer.train = spy
main(sys.argv[1:])
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    held_out = write_jsonl(folder / "held.jsonl", records(3, seed=8, turns=1))
    recipe = write_recipe(folder, eval_data=str(held_out), memory={"token_budget": 200, "recompute_layers": 2})
    (folder / "spy.py").write_text(SPY)
    return recipe, train_recipe(recipe)


def launch(*arguments):
    return start(*arguments, env=os.environ | LOOPBACK)


def assert_same(folder, single):
    assert relative_error(learned(folder), learned(single.folder)) < 1e-3
    for found, expected in zip(Run(folder).history(), single.history(), strict=True):
        for key in expected.keys() & {"step", "loss", "eval_loss", "grad_norm"}:
            assert found[key] == pytest.approx(expected[key], rel=1e-4)


@pytest.mark.parametrize(("parallel", "held"), [("ddp", 1), ("fsdp2", 0.5)])
def test_two_processes_equal_one_without_the_buckets_of_ddp(job, tmp_path, parallel, held):
    recipe, single = job
    node = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    finish(launch(*node, recipe.parent / "spy.py", "train", recipe, f"output={tmp_path}", f"parallel={parallel}"))
    assert_same(tmp_path, single)
    for rank in (0, 1):
        assert json.loads((tmp_path / f"rank{rank}.json").read_text()) == {"held": held, "wrapped": False}


def test_two_nodes_equal_one_process_and_convert_once(job, tmp_path, monkeypatch):
    recipe, single = job
    monkeypatch.setenv("GEMMA4_FT_CACHE", str(tmp_path / "cache"))
    node = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "gemma4_ft", "train", recipe, f"output={tmp_path / 'run'}"]
    nodes = [launch(*node, f"--node-rank={rank}", *command) for rank in (0, 1)]
    assert "".join(map(finish, nodes)).count("9 records: 9 usable") == 1
    assert_same(tmp_path / "run", single)


def test_the_accelerate_settings_start_a_sharded_run_that_continues_a_single_one(job, tmp_path):
    recipe, single = job
    run = train_recipe(recipe, [f"output={tmp_path}", "trainer.save_steps=1", "trainer.save_total_limit=9"])
    for folder in (run.adapter, *run.checkpoints()[1:]):
        folder.rename(tmp_path / f".{folder.name}")
    settings = ["--config_file", bundled("configs") / "launch" / "accelerate.yaml", "--main_process_ip=127.0.0.1"]
    launcher = [sys.executable, "-m", "accelerate.commands.launch", *settings, f"--main_process_port={free_port()}"]
    output = finish(launch(*launcher, "-m", "gemma4_ft", "train", recipe, f"output={tmp_path}", "parallel=fsdp2"))
    assert "Continuing from" in output
    assert (tmp_path / "checkpoint-3" / "rng_state_1.pth").exists()
    assert_same(tmp_path, single)
