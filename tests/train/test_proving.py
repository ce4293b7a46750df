"""A run proves itself before it trains, and recovers when memory runs out."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig

from gemma4_ft import Gemma4Error, Gemma4Trainer, MemoryOptions
from gemma4_ft.check.shapes import Shape
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine import decoder, engine, layer
from gemma4_ft.engine.attention.flex import Flex
from gemma4_ft.engine.compiling import call_eager
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.model.device import Device
from gemma4_ft.train.batching import Batches
from tests.support.conversations import write_jsonl
from tests.support.engines import FlexByItsBlockLists
from tests.support.models import relative_error
from tests.support.runs import write_recipe

CHATS = [{"prompt": f"What is {n} and {n}? " * 9, "completion": f"It is {2 * n}. " * 9} for n in range(4)]


def trainer(folder, model="tiny", use_cpu=True, **settings):
    args = SFTConfig(
        str(folder), max_steps=2, use_cpu=use_cpu, bf16=False, report_to="none", optim="sgd", save_strategy="no"
    )
    return Gemma4Trainer(model, args, train_dataset=CHATS, peft_config=LoraConfig(r=4), **settings)


def learnt(made):
    made.train()
    return {name: weight.detach() for name, weight in made.model.named_parameters() if "lora_B" in name}


@pytest.fixture
def every_fast_path(monkeypatch):
    """Both paths are wanted and both work, without the wait for a compiler."""
    monkeypatch.setattr(FastPaths, "best", lambda *_: FastPaths(compile=True, flex_attention=True))
    monkeypatch.setattr(decoder, "call_compiled", call_eager)
    monkeypatch.setattr("gemma4_ft.engine.head.call_compiled", call_eager)
    monkeypatch.setattr(Flex, "__call__", lambda _, *arguments: FlexByItsBlockLists()(*arguments))


def test_paths_that_agree_are_kept_and_the_probe_leaves_no_trace(tmp_path, every_fast_path, capsys):
    made = trainer(tmp_path)
    before, random_state = {name: each.clone() for name, each in made.model.state_dict().items()}, torch.get_rng_state()
    made.runner.start(np.arange(2, 99))
    assert made.runner.paths == FastPaths(compile=True, flex_attention=True)
    assert all(torch.equal(each, before[name]) for name, each in made.model.state_dict().items())
    assert all(weight.grad is None for weight in made.model.parameters())
    assert made.model.config.text_config.sliding_window == 64 and torch.equal(torch.get_rng_state(), random_state)
    assert "attention by FlexAttention, layers compiled" in capsys.readouterr().err


def ignoring_the_window(_, query, key, value, plan):
    *rest, expiry = plan.by_token
    return FlexByItsBlockLists()(query, key, value, plan._replace(by_token=(*rest, expiry + 10**6)))


def with_half_the_key_gradient(_, query, key, value, plan):
    return FlexByItsBlockLists()(query, (key + key.detach()) / 2, value, plan)


def failing(*_):
    raise RuntimeError("out of resource: shared memory")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(ignoring_the_window, "it differs"), (with_half_the_key_gradient, "it differs"), (failing, "shared memory")],
)
def test_a_kernel_that_differs_or_fails_gives_way_to_the_plain_one(
    tmp_path, every_fast_path, monkeypatch, capsys, kernel, reason
):
    expected = learnt(trainer(tmp_path))
    monkeypatch.setattr(Flex, "__call__", kernel)
    made = trainer(tmp_path)
    assert relative_error(learnt(made), expected) < 1e-3
    assert made.runner.paths == FastPaths(compile=True)
    warning, device = capsys.readouterr().err.partition("Training without FlexAttention")[2].splitlines()[:2]
    assert reason in warning and "attention by SDPA" in device


def test_nothing_is_trained_if_the_plain_path_differs_too(tmp_path, monkeypatch):
    monkeypatch.setattr(layer, "_rotate", lambda states, cos, sin: states)
    made = trainer(tmp_path)
    with pytest.raises(Gemma4Error, match=r"Even without its fast paths.*differs"):
        made.train()
    assert made.state.global_step == 0


def test_evaluation_follows_an_adapter_that_is_switched_off_before_or_within_training(tmp_path):
    class BaseLoss(TrainerCallback):
        def on_step_end(self, *_, **__):
            with made.model.disable_adapter():
                losses.append(made.evaluate(CHATS)["eval_loss"])

    made, losses = trainer(tmp_path, callbacks=[watch := BaseLoss()]), []
    watch.on_step_end()
    assert relative_error(learnt(made), learnt(trainer(tmp_path))) < 1e-5
    assert losses == [losses[0]] * 3 and made.evaluate(CHATS)["eval_loss"] < losses[0]


def test_out_of_memory_replans_smaller_and_repeats_the_optimizer_step(tmp_path, monkeypatch, capsys):
    memory = MemoryOptions(token_budget=4096)
    expected, forward, sizes = learnt(trainer(tmp_path, memory=memory)), engine.Engine._forward, []

    def tight(self, current, *arguments):
        sizes.append(len(current.ids))
        if len(current.ids) > 300 or (sizes[-2:-1] > [200] and sizes.count(sizes[-1]) == 1):  # also between two passes
            raise torch.OutOfMemoryError
        return forward(self, current, *arguments)

    monkeypatch.setattr(engine.Engine, "_forward", tight)
    made = trainer(tmp_path, memory=memory)
    assert relative_error(learnt(made), expected) < 1e-3
    assert max(sizes) > 300 and made.runner.memory.budget < 4096
    assert "ran out of memory" in capsys.readouterr().err

    monkeypatch.setattr(engine.Engine, "_forward", lambda *_: (_ for _ in ()).throw(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        made.evaluate(CHATS)


@pytest.fixture
def published_size(checkpoint, tmp_path):
    """The small files of a checkpoint with E2B's shape, and no weights."""
    folder = tmp_path / "model"
    shutil.copytree(checkpoint("E2B"), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] = Shape("E2B").text_config()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_published_size_refuses_a_cpu_before_its_weights_are_fetched(cli, published_size, tmp_path, monkeypatch):
    def fetch(_):
        raise Gemma4Error("fetching")

    monkeypatch.setattr(Checkpoint, "with_weights", fetch)
    monkeypatch.setattr(Device, "free_memory", lambda _: 1 << 40)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    recipe = write_recipe(tmp_path, model=str(published_size))
    refused = cli("train", recipe)
    assert refused.exit_code == 1 and "CUDA_VISIBLE_DEVICES" in refused.stderr and "set device=cpu" in refused.stderr
    assert "fetching" in cli("train", recipe, "device=cpu").stderr
    assert "Device    CPU" in cli("train", recipe, "--dry-run").stdout
    planned = cli("train", recipe, "--dry-run", "--memory", "24GB").stdout
    assert "A planned GPU, 24.0 GiB, bfloat16, attention by FlexAttention" in planned

    with pytest.raises(Gemma4Error, match="use_cpu=True"):
        trainer(tmp_path, published_size, use_cpu=False)
    with pytest.raises(Gemma4Error, match="fetching"):
        trainer(tmp_path, published_size, use_cpu=True)


def test_advice_to_drop_long_steps_gives_its_price_and_never_takes_most_of_the_data(cli, published_size, tmp_path):
    def advice(long_rows):
        rows = [{"prompt": f"{n} " + "x" * (30_000 if n < long_rows else 9), "completion": "Yes."} for n in range(4)]
        data = write_jsonl(tmp_path / f"{long_rows}.jsonl", rows)
        recipe = write_recipe(tmp_path, model=str(published_size), data=str(data), quantize="4bit")
        result = cli("train", recipe, "--dry-run", "--memory", "3.7GB")
        assert result.exit_code == 1
        return result.stderr

    assert "format.overlong=drop, which drops 1 of 4 steps" in advice(1)
    assert "overlong" not in advice(4)


def test_each_epoch_has_its_own_order_and_each_conversation_its_share():
    def epoch(number):
        return [row for batch in Batches(np.array([1.0] * 20 + [2.5] * 4), 7, 0, lambda: number) for row in batch]

    assert epoch(0) == epoch(0) != epoch(1)
    counts = np.bincount(epoch(1))
    assert counts[:20].tolist() == [1] * 20 and sorted(counts[20:]) == [2, 2, 3, 3]
