"""Whole runs on media: recipes, tower adapters, the cache, and two processes."""

import json
import os
import shutil
import socket
import sys

import pytest
import torch
import yaml
from peft import LoraConfig, PeftModel
from trl import SFTConfig

from gemma4_ft import FormatOptions, Gemma4Error, Gemma4Trainer, Source, convert_data, plan_recipe, train_recipe
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.store import tree_of
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.processor import Processor
from gemma4_ft.recipe.data import load_trees
from tests.support.conversations import write_jsonl
from tests.support.media import audio, chat, image, picture, processor_of
from tests.support.models import load_plain, relative_error
from tests.support.runs import finish, learned, start

MIXED = [chat([image("a.png"), "And", audio("a.wav")], "Both."), chat("Say more.", "There is more to say. " * 9)]


@pytest.fixture
def recipe(checkpoint, folder):
    def write(rows=MIXED, size="E2B", **settings):
        defaults = {
            "model": str(checkpoint(size)),
            "data": str(write_jsonl(folder / "rows.jsonl", rows)),
            "eval_data": None,
            "output": str(folder.parent / "run"),
            "precision": "fp32",
            "format": {"image_tokens": 70},
            "trainer": {"optim": "sgd", "learning_rate": 1e-3, "warmup_steps": 0, "max_steps": 2},
        }
        (path := folder / "recipe.yaml").write_text(yaml.safe_dump(defaults | settings))
        return path

    return write


@pytest.mark.parametrize(("name", "size"), [("image-qa", "31B"), ("transcribe", "E2B"), ("translate-speech", "12B")])
def test_the_recipes_train_in_four_bits_and_answer(checkpoint, tmp_path, capsys, name, size):
    settings = [f"model={checkpoint(size)}", f"output={tmp_path}", "format.image_tokens=70", "precision=fp32"]
    settings += ["quantize=4bit", "trainer.max_steps=3", "trainer.learning_rate=1e-3", "show_sample=true"]
    run = train_recipe(name, settings)
    losses = [entry["eval_loss"] for entry in run.history() if "eval_loss" in entry]
    assert losses[-1] < losses[0]
    assert all("language_model" in name for name in learned(run.folder))
    assert "Tuned model:" in capsys.readouterr().out


def test_every_requested_adapter_changes_and_loads_again(recipe, checkpoint):
    run = train_recipe(recipe(lora={"r": 4, "towers": ["image", "audio"]}, memory={"recompute_layers": 99}))
    adapters = learned(run.folder)
    assert {name.split(".")[3] for name in adapters} == {
        *("language_model", "vision_tower", "embed_vision", "audio_tower", "embed_audio")
    }
    assert all(tensor.any() for tensor in adapters.values())
    loaded = PeftModel.from_pretrained(load_plain(checkpoint("E2B")), run.adapter)
    assert sum(bool(weight.any()) for name, weight in loaded.named_parameters() if "lora_B" in name) == len(adapters)
    further = train_recipe(recipe(MIXED[1:], output=f"{run.folder}-text", lora={"start_from": str(run.folder)}))
    assert learned(further.folder).keys() == adapters.keys()


def test_a_tower_target_that_matches_nothing_is_an_error(recipe, checkpoint):
    with pytest.raises(Gemma4Error, match="has no audio"):
        plan_recipe(recipe([chat([image("a.png")], "One.")], lora={"towers": "audio"}))
    deaf = load_model(Checkpoint(checkpoint("31B")), torch.float32, frozenset({"image", "audio"}))
    with pytest.raises(Gemma4Error, match="audio, which matches nothing"):
        add_adapters(deaf, LoraConfig(), towers=["image", "audio"])
    with pytest.raises(Gemma4Error, match="matches nothing in the audio tower"):
        add_adapters(deaf, LoraConfig(target_modules=r"(vision_tower|audio_tower)\..*q_proj"))


def test_the_trainer_takes_a_model_of_ones_own_with_only_a_tower_adapted(checkpoint, folder, tmp_path):
    data, model = write_jsonl(folder / "rows.jsonl", MIXED), checkpoint("E2B")
    args = SFTConfig(tmp_path / "run", max_steps=2, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    settings = {"train_dataset": data, "format": FormatOptions(image_tokens=70), "batch_size": 1}
    lora = LoraConfig(target_modules=r"vision_tower\..*q_proj")
    trainer = Gemma4Trainer(load_plain(model), args, processing_class=processor_of(model), peft_config=lora, **settings)
    trainer.train()
    assert [bool(weight.any()) for name, weight in trainer.model.named_parameters() if "lora_B" in name] == [True]
    with pytest.raises(Gemma4Error, match="loaded without that tower"):
        Gemma4Trainer(load_model(Checkpoint(model), torch.float32), args, peft_config=LoraConfig(), **settings)
    assert Gemma4Trainer(model, args, peft_config=LoraConfig(), **settings).model.model.model.audio_tower is not None


def test_the_memory_plan_counts_the_towers_and_keeps_room_for_a_whole_image(recipe):
    text, frozen = plan_recipe(recipe(MIXED[1:])), plan_recipe(recipe())
    adapted = plan_recipe(recipe(lora={"towers": "image"}))
    assert not text.towers
    assert text.plan.parts["weights"] < frozen.plan.parts["weights"]
    assert 0 < frozen.plan.parts["towers at work"] < adapted.plan.parts["towers at work"]
    tight = plan_recipe(recipe(size="12B", memory={"token_budget": 16}))
    assert tight.plan.budget >= tight.footprint.media["image"] > 16


def test_the_cache_and_the_fingerprint_follow_the_content_of_the_files(checkpoint, folder):
    model, conversions = Checkpoint(checkpoint("E2B")), []

    def load(where=folder):
        return load_trees(Source(where / "rows.jsonl"), model, skip_invalid=True, report=conversions.append)

    write_jsonl(folder / "rows.jsonl", [chat([image(name)], "This.") for name in ("a.png", "b.png", "late.png")])
    first = load()
    assert len(set(first.column("tree_hash"))) == 2
    os.utime(folder / "a.png", (0, 0))
    assert (load().fingerprint, len(conversions)) == (first.fingerprint, 1)
    moved = load(copy := shutil.copytree(folder, folder.with_name("copy")))
    assert moved.fingerprint == first.fingerprint
    item = tree_of(moved.table.with_format("arrow")[0]).media[0].item
    assert item.source == str(copy.resolve() / "a.png")
    (copy / "a.png").write_bytes(picture(9))
    assert load(copy).fingerprint != first.fingerprint
    with pytest.raises(Gemma4Error, match="has changed since"):
        Processor(model).input_of(item)
    (copy / "late.png").write_bytes(picture(5))
    assert len(load(copy).table) == 3


@pytest.mark.parametrize("kind", ["tokens", "tree"])
def test_converted_data_notices_a_changed_file(checkpoint, folder, tmp_path, kind):
    convert_data(write_jsonl(folder / "rows.jsonl", MIXED), tmp_path / "out", checkpoint("E2B"), kind)
    source, model = Source(tmp_path / "out"), Checkpoint(checkpoint("E2B"))
    assert len(tree_of(load_trees(source, model).table.with_format("arrow")[0]).media) == 2
    (folder / "a.png").write_bytes(picture(9))
    with pytest.raises(Gemma4Error, match=r"a\.png is gone or has changed"):
        load_trees(source, model)


# Runs each job in turn, and writes down how many items this rank had in each optimizer step.
SPY = """
import json, sys
from gemma4_ft import Gemma4Trainer, train_recipe

step, items = Gemma4Trainer.training_step, []

def spy(self, model, inputs, *rest):
    items.append(len(inputs["batch"].plan.inputs))
    with open(f"{self.args.output_dir}/rank{self.args.process_index}.json", "w") as file:
        json.dump(items, file)
    return step(self, model, inputs, *rest)

Gemma4Trainer.training_step = spy
for overrides in json.loads(sys.argv[2]):
    items.clear()
    train_recipe(sys.argv[1], overrides)
"""


def test_two_processes_equal_one_though_one_of_them_has_no_media(recipe, tmp_path):
    path = recipe(lora={"r": 4, "towers": ["image", "audio"]}, memory={"token_budget": 64})
    jobs = {"ddp": ["quantize=4bit"], "fsdp2": ["parallel=fsdp2"], "frozen": ["lora.towers=[]"]}
    (tmp_path / "spy.py").write_text(SPY)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    listed = json.dumps([[*overrides, f"output={tmp_path / name}"] for name, overrides in jobs.items()])
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "CUDA_VISIBLE_DEVICES": ""}
    finish(start(*launcher, f"--master-port={port}", tmp_path / "spy.py", path, listed, env=os.environ | loopback))
    for name, overrides in jobs.items():
        single = train_recipe(path, [*overrides, f"output={tmp_path / name}-alone"])
        assert relative_error(learned(tmp_path / name), learned(single.folder)) < 1e-3
        items = [json.loads((tmp_path / name / f"rank{rank}.json").read_text()) for rank in (0, 1)]
        assert sorted(items) == [[0, 0], [2, 2]]
