"""The product on a simulated card, which fails when devices are mixed and notes each wait."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from trl import SFTConfig

from gemma4_ft import Chat, Gemma4Trainer, evaluate_run, train_recipe
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.placement import place
from gemma4_ft.train import supervised
from tests.support.conversations import records, trees_of, write_jsonl
from tests.support.media import audio, chat, image, picture, sound
from tests.support.models import load_plain, relative_error
from tests.support.runs import learned
from tests.support.simulated_gpu import CUDA, simulated_gpu

CHATS = [{"prompt": f"What is {n} and {n}?" * (1 + n % 3), "completion": f"It is {2 * n}." * 9} for n in range(6)]
SGD = {"optim": "sgd", "learning_rate": 1e-3, "warmup_steps": 0, "max_steps": 2}


def test_the_simulation_fails_and_waits_where_a_card_would():
    with simulated_gpu() as gpu:
        there = torch.ones(3, device=CUDA) * 2
        assert there.is_cuda and there[1:].device == CUDA and not gpu.waits
        for mistake in (
            lambda: there + torch.ones(3),
            there.pin_memory,
            there.numpy,
            lambda: torch.ones(3)[there.long()],
        ):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()
        there.sum().item(), there.cpu(), there[there > 0], torch.ones(3).to(CUDA), there.tolist()
        assert len(gpu.waits) == 5


def recipe(folder, model, rows=CHATS, **settings):
    folder.mkdir(exist_ok=True)
    defaults = {
        "model": str(model),
        "data": str(write_jsonl(folder / "data.jsonl", rows)),
        "output": str(folder / "run"),
    }
    defaults |= {"eval_data": 0.3, "batch_size": 2, "precision": "fp32", "lora": {"r": 4}, "trainer": SGD}
    (folder / "recipe.yaml").write_text(
        json.dumps(defaults | {"memory": {"token_budget": 64, "recompute_layers": 2}} | settings)
    )
    return folder / "recipe.yaml"


def on_both(tmp_path, make_recipe, **card):
    """The run on the card, after checking that it learns what the CPU learns."""
    on_cpu = train_recipe(make_recipe(tmp_path / "cpu"))
    with simulated_gpu(**card):
        run = train_recipe(make_recipe(tmp_path / "gpu"))
    assert relative_error(learned(run.folder), learned(on_cpu.folder)) < 1e-3
    assert run.held_out_losses() == pytest.approx(on_cpu.held_out_losses(), rel=1e-4)
    return run


@pytest.mark.parametrize(("size", "quantize"), [("E2B", None), ("E2B", "4bit"), ("26B-A4B", "4bit")])
def test_a_run_trains_evaluates_and_generates_as_on_the_cpu(checkpoint, tmp_path, capsys, size, quantize):
    lora = {"r": 4, "dropout": 0.1, "experts": False} if size == "E2B" else {"r": 4, "experts": True}
    run = on_both(tmp_path, lambda folder: recipe(folder, checkpoint(size), quantize=quantize, lora=lora))
    assert "Device    Simulated GPU, 24.0 GiB, float32, attention by SDPA" in capsys.readouterr().err

    def use():
        talk = Chat(run, temperature=0, max_new_tokens=4)
        talk.say("What is 2 and 2?")
        return evaluate_run(run, max_new_tokens=3).to_json()["models"], talk.step().text

    expected = use()
    with simulated_gpu():
        assert json.dumps(use())[:200] == json.dumps(expected)[:200]


@pytest.mark.parametrize("size", ["E2B", "12B"])
def test_images_and_audio_train_as_on_the_cpu(checkpoint, tmp_path, size):
    def make(folder):
        folder.mkdir()
        (folder / "a.png").write_bytes(picture())
        (folder / "a.wav").write_bytes(sound())
        rows = [chat([image("a.png"), f"And {n}?", audio("a.wav")], "A horn.") for n in range(3)]
        lora = {"r": 4, "towers": ["image"]}
        return recipe(folder, checkpoint(size), rows, lora=lora, format={"image_tokens": 70}, eval_data=None)

    on_both(tmp_path, make)


@pytest.mark.parametrize("size", ["E2B", "31B"])
def test_a_model_that_starts_on_the_card_trains_and_leaves_its_table_on_the_host(checkpoint, tmp_path, size):
    def train(model, **settings):
        args = SFTConfig(str(tmp_path), bf16=False, report_to="none", save_strategy="no", **SGD | settings)
        trainer = Gemma4Trainer(model, args, train_dataset=CHATS, peft_config=LoraConfig(r=4), batch_size=3)
        trainer.train()
        return {name: weight.detach().cpu() for name, weight in model.named_parameters() if "lora_B" in name}

    expected = train(load_plain(checkpoint(size)), use_cpu=True, optim="adamw_torch_fused")
    with simulated_gpu():
        model = load_plain(checkpoint(size)).to(CUDA)
        assert relative_error(train(model, optim="adamw_torch_fused"), expected) < 1e-3
        assert all(weight.is_cuda for weight in model.parameters())
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert size != "E2B" or model.model.language_model.embed_tokens_per_layer.weight.is_cpu
        assert model(input_ids=torch.arange(2, 9, device=CUDA)[None]).logits.is_cuda


@pytest.mark.parametrize(("size", "quantize"), [("E2B", False), ("31B", True), ("26B-A4B", True)])
def test_no_pass_makes_the_host_wait(checkpoint, size, quantize):
    trees = trees_of(records(2, seed=3, turns=2), checkpoint(size))
    with simulated_gpu() as gpu:
        model = add_adapters(
            load_model(Checkpoint(checkpoint(size)), torch.bfloat16), LoraConfig(r=4), size == "26B-A4B"
        )
        place(model, CUDA, quantize)
        plan, engine = plan_batch(trees, make_layout(model, 300)), Engine(model, Device.of(CUDA), recomputed=2)
        assert any(each.scoring is None for each in plan.passes)
        gpu.waits.clear()
        losses = [supervised.backward(engine, plan, trees), supervised.summed_loss(engine, plan, trees)[0]]
        engine.gradients.clip(1.0, engine.gradients.norm())
        assert gpu.waits == []
        assert all(loss.is_cuda and loss.isfinite() for loss in losses)


def test_a_card_without_bf16_gets_fp32_without_a_wide_copy_on_the_host(checkpoint, tmp_path, monkeypatch):
    folder = tmp_path / "model"
    shutil.copytree(checkpoint("E2B"), folder)
    tensors = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    on_host = set()

    def spy(model, *arguments, **settings):
        on_host.update(weight.dtype for weight in model.parameters() if not weight.requires_grad)
        place(model, *arguments, **settings)
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}

    monkeypatch.setattr("gemma4_ft.train.job.place", spy)
    with simulated_gpu(capability=(7, 5)):
        train_recipe(recipe(tmp_path, folder, precision="auto"))
    assert on_host == {torch.bfloat16}
