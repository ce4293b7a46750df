"""An adapter is used only on the weights that it was trained on."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gemma4_ft import export_run, train_recipe
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.model.fingerprint import BASE_FILE, Base
from tests.support.conversations import chat_record, write_jsonl
from tests.support.models import SIZES, load_plain
from tests.support.runs import write_recipe


def test_a_merged_model_is_refused_in_place_of_the_base_by_every_command(cli, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("tiny"), tmp_path / "base")
    recipe = write_recipe(tmp_path, model=str(base), trainer={"optim": "adamw_torch", "max_steps": 1})
    run, data = train_recipe(recipe), write_jsonl(tmp_path / "other.jsonl", [chat_record("q", "a")])
    (export_run(run, tmp_path / "merged").folder / "model.safetensors").replace(base / "model.safetensors")
    commands = [
        ["train", recipe],
        ["train", recipe, f"lora.start_from={run.folder}", f"output={tmp_path / 'next'}"],
        ["eval", run.folder, data],
        ["chat", run.folder],
        ["export", run.folder, "-o", tmp_path / "out"],
    ]
    for command in commands:
        result = cli(*command)
        assert (result.exit_code, "has other weights" in result.stderr) == (1, True), command
    (run.adapter / BASE_FILE).unlink()
    assert cli(*commands[-1]).exit_code == 0


@pytest.mark.parametrize("size", SIZES)
def test_a_model_in_memory_has_the_fingerprint_of_its_files_in_either_precision(checkpoint, size):
    stored = Base.of_checkpoint(Checkpoint(checkpoint(size))).fingerprint
    for dtype in (torch.float32, torch.bfloat16):
        loaded = Base.of_model(load_plain(checkpoint(size)).to(dtype)).fingerprint
        assert loaded.items() <= stored.items() and {"norm", "self_attn.k_proj", "mlp.up_proj"} < loaded.keys()


def test_a_four_bit_checkpoint_matches_its_full_weights_and_no_others(checkpoint, tmp_path):
    full, folder = (
        Base.of_checkpoint(Checkpoint(checkpoint("tiny"))),
        shutil.copytree(checkpoint("tiny"), tmp_path / "q"),
    )
    tensors = load_file(checkpoint("tiny") / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:  # as bitsandbytes stores them
        packed = torch.zeros(tensors[name].numel() // 2, 1, dtype=torch.uint8)
        tensors |= {name: packed, f"{name}.absmax": torch.ones(4)}
    save_file(tensors, folder / "model.safetensors")
    full.require(Base.of_checkpoint(Checkpoint(folder)), "it", folder)
    tensors["model.language_model.norm.weight"] = tensors["model.language_model.norm.weight"] + 1
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(Exception, match="differ in norm"):
        full.require(Base.of_checkpoint(Checkpoint(folder)), "it", folder)


def test_a_run_loads_the_revision_that_it_was_trained_on_after_the_hub_has_moved_on(
    cli, checkpoint, tmp_path, monkeypatch
):
    repository = tmp_path / "hub" / "models--someone--model"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    (repository / "refs").mkdir(parents=True)

    def publish(commit):
        (repository / "refs" / "main").write_text(commit)
        return Path(shutil.copytree(checkpoint("tiny"), repository / "snapshots" / commit))

    publish("a" * 40)
    recipe = write_recipe(tmp_path, model="someone/model", trainer={"max_steps": 1})
    run = train_recipe(recipe)
    (publish("b" * 40) / "model.safetensors").write_text("other")
    assert run.record["base"]["revision"] == "a" * 40
    assert "finished already" in cli("train", recipe).stderr
    assert f"--revision {'a' * 40}" in (export_run(run, tmp_path / "out").folder / "README.md").read_text()
