"""The trainer class, as a TRL script would use it."""

import json
import subprocess
import sys

import pytest
import torch
from datasets import Dataset, load_dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback
from trl import SFTConfig, SFTTrainer

from gemma4_ft import FormatOptions, Gemma4Error, Gemma4Trainer, MemoryOptions, Source, convert_data
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.quantization import bitsandbytes
from tests.support.conversations import records, trees_of
from tests.support.models import load_plain, randomize_adapters, reference, relative_error

CHATS = [
    {"prompt": f"What is {n} and {n}?" * (1 + n % 3), "completion": f"It is {2 * n}." * (1 + n % 4)} for n in range(8)
]
TARGETS = r".*language_model.*\.(q|v|up)_proj"


def config(folder, **settings):
    defaults = {"max_steps": 2, "use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "optim": "sgd"}
    return SFTConfig(str(folder), **{**defaults, "learning_rate": 1e-3, "disable_tqdm": True, **settings})


def trainer_of(model, args, **settings):
    return Gemma4Trainer(
        model, args, peft_config=LoraConfig(r=16, lora_alpha=32), **{"train_dataset": CHATS, **settings}
    )


def adapters(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if "lora_B" in name}


def test_plain_trl_on_our_tokens_learns_what_we_learn(checkpoint, tmp_path):
    folder, rows = checkpoint("tiny"), records(4, seed=4, turns=1)
    convert_data(rows, tmp_path / "tokens", folder)
    tokens = load_dataset(str(tmp_path / "tokens"), split="train")
    settings = {"per_device_train_batch_size": 99, "max_length": None}
    trainers = [
        kind(
            load_plain(folder),
            config(tmp_path / kind.__name__, **settings),
            train_dataset=data,
            processing_class=AutoTokenizer.from_pretrained(folder),
            peft_config=LoraConfig(r=4, target_modules=TARGETS),
        )
        for kind, data in ((SFTTrainer, tokens), (Gemma4Trainer, rows), (Gemma4Trainer, str(tmp_path / "tokens")))
    ]
    for trainer in trainers[1:]:
        trainer.model.load_state_dict(trainers[0].model.state_dict(), strict=False)
    losses = [trainer.train().training_loss for trainer in trainers]
    for loss, trainer in zip(losses[1:], trainers[1:], strict=True):
        assert loss == pytest.approx(losses[0], rel=1e-5)
        assert relative_error(adapters(trainer.model), adapters(trainers[0].model)) < 1e-3


def test_other_trainers_refuse_a_tree(checkpoint, tmp_path):
    convert_data(CHATS, tmp_path / "tree", "tiny", "tree")
    tree, folder = load_dataset(str(tmp_path / "tree"), split="train"), checkpoint("tiny")
    with pytest.raises((KeyError, ValueError)):
        SFTTrainer(
            load_plain(folder),
            config(tmp_path),
            train_dataset=tree,
            processing_class=AutoTokenizer.from_pretrained(folder),
        )


@pytest.mark.parametrize(("size", "real_tokenizer"), [("E2B", False), ("31B", False), ("E2B", True)])
def test_plain_peft_on_the_full_class_gives_the_logits_of_training(checkpoint, tmp_path, size, real_tokenizer):
    folder = checkpoint(size, real_tokenizer)
    model = load_model(Checkpoint(folder), torch.float32)
    trainer = trainer_of(model, config(tmp_path, learning_rate=0.05), eval_dataset=CHATS[:2])
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    plain = PeftModel.from_pretrained(load_plain(folder), tmp_path / "adapter", is_trainable=True)
    assert plain.base_model.model.model.vision_tower is not None

    (tree,) = trees = trees_of(CHATS[:1], folder)
    ids = torch.tensor(tree.ids).long()[None]
    torch.testing.assert_close(plain(input_ids=ids).logits, trainer.model(input_ids=ids).logits)
    after = trainer.evaluate()["eval_loss"]
    assert after < before - 0.1
    assert reference(plain, trees + trees_of(CHATS[1:2], folder))[0] == pytest.approx(after, rel=1e-4)
    targets = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["target_modules"]
    assert all(name.startswith("model.language_model.layers.") for name in targets)
    assert len(load_file(tmp_path / "adapter" / "adapter_model.safetensors")) == 2 * len(targets)


def test_a_script_with_its_own_four_bit_model_keeps_fp32_adapters_and_its_callbacks(checkpoint, tmp_path):
    class Count(TrainerCallback):
        steps = 0

        def on_step_end(self, *_, **__):
            self.steps += 1

    bitsandbytes()
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    model = load_plain(checkpoint("tiny"), dtype=torch.bfloat16, quantization_config=four_bits, device_map="cpu")
    model, count = get_peft_model(model, LoraConfig(r=4, target_modules=TARGETS)), Count()
    args = config(tmp_path, bf16=True, packing=True, max_steps=-1, num_train_epochs=2, per_device_train_batch_size=4)
    data = Dataset.from_list(CHATS)
    trainer = Gemma4Trainer(model, args, train_dataset=data, eval_dataset={"a": data}, callbacks=[count])
    before = trainer.evaluate()["eval_a_loss"]
    trainer.train()
    assert count.steps == 4
    assert trainer.evaluate()["eval_a_loss"] < before
    assert {weight.dtype for weight in adapters(model).values()} == {torch.float32}


def test_reentrant_checkpointing_that_a_script_switched_on_is_switched_off(checkpoint, tmp_path):
    learnt = []
    for reentrant in (False, True):
        model = load_plain(checkpoint("tiny"))
        if reentrant:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        trainer = trainer_of(model, config(tmp_path))
        trainer.train()
        learnt.append(adapters(trainer.model))
    assert relative_error(*learnt) == 0


def test_the_model_can_be_merged_and_saved_whole_afterwards(checkpoint, tmp_path):
    trainer = trainer_of(load_plain(checkpoint("tiny")), config(tmp_path))
    ids = torch.arange(2, 40)[None]
    expected = randomize_adapters(trainer.model)(input_ids=ids).logits
    trainer.model.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(load_plain(tmp_path / "merged")(input_ids=ids).logits, expected, atol=1e-3, rtol=1e-3)


def test_the_best_checkpoint_is_kept_and_loaded(tmp_path):
    every = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, "save_total_limit": 2, "max_steps": 4}
    args = config(tmp_path, load_best_model_at_end=True, greater_is_better=True, **every)
    trainer = trainer_of("tiny", args, eval_dataset=CHATS)
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-1")
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-4"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)


def test_non_finite_gradients_stop_the_run_before_they_are_applied(tmp_path):
    trainer = trainer_of("tiny", config(tmp_path), memory=MemoryOptions(token_budget=64))
    weight = next(weight for name, weight in trainer.model.named_parameters() if "lora_B" in name)
    weight.register_hook(lambda gradient: gradient * torch.inf if trainer.state.global_step else gradient)
    with pytest.raises(Gemma4Error, match="optimizer step 2 are not finite"):
        trainer.train()
    assert weight.isfinite().all()


def test_the_models_own_attention_kernel_is_never_used(checkpoint, tmp_path):
    from transformers import AttentionInterface

    AttentionInterface.register("limited", lambda *_, **__: pytest.fail("this kernel stops at head size 256"))
    model = load_plain(checkpoint("tiny"), attn_implementation="limited")
    assert len({layer.self_attn.head_dim for layer in model.model.language_model.layers}) == 2
    assert trainer_of(model, config(tmp_path)).train().global_step == 2


def test_fp16_and_the_text_only_class_are_refused(checkpoint, tmp_path):
    half = load_plain(checkpoint("tiny"), dtype=torch.float16)
    with pytest.raises(Gemma4Error, match="fp16"):
        trainer_of(half, config(tmp_path))
    with pytest.raises(Gemma4Error, match="all zeros"):
        trainer_of(AutoModelForCausalLM.from_config(half.config.text_config), config(tmp_path))


def test_training_opens_no_connection_and_sends_no_telemetry(tmp_path):
    script = """
import os, sys
for name in ("HF_HUB_OFFLINE", "CI"):
    os.environ.pop(name, None)

def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print(event, arguments, flush=True)
        os._exit(3)

sys.addaudithook(watch)
from gemma4_ft import train_recipe
train_recipe("demo", ["trainer.max_steps=1", "quantize=4bit"])
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


def test_a_source_without_options_of_its_own_takes_the_trainers(tmp_path):
    brief, rows = FormatOptions(system="Be brief."), CHATS[:1]
    sources = [Source(rows, 2), Source(rows, options=FormatOptions())]
    trainer = trainer_of("tiny", config(tmp_path), train_dataset=sources, format=brief)
    texts = [trainer.processing_class.decode(ids) for ids in trainer.train_dataset["tree_ids"]]
    assert ["Be brief." in text for text in texts] == [True, False]
    with pytest.raises(Gemma4Error, match="above 0"):
        Source(rows, -1)


def test_a_named_model_is_loaded_in_the_precision_that_the_script_asks_for(tmp_path):
    def trainer(dtype):
        return trainer_of("tiny", config(tmp_path, model_init_kwargs={"dtype": dtype}))

    assert [trainer(dtype).model.dtype for dtype in (torch.bfloat16, "float32")] == [torch.bfloat16, torch.float32]
    with pytest.raises(Gemma4Error, match="bfloat16 or float32"):
        trainer("float16")


def test_dropout_draws_new_masks_in_each_optimizer_step(tmp_path):
    def losses(dropout):
        lora, args = LoraConfig(r=4, lora_dropout=dropout), config(tmp_path, learning_rate=1e-30)  # nothing moves
        trainer = Gemma4Trainer("tiny", args, train_dataset=CHATS[:1], peft_config=lora)
        randomize_adapters(trainer.model)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:2]]

    (first, second), (dropped_first, dropped_second) = losses(0.0), losses(0.5)
    assert first == pytest.approx(second, rel=1e-6)
    assert dropped_first != pytest.approx(dropped_second, rel=1e-4)


def test_data_seed_takes_the_place_of_seed_in_the_order_of_the_data(tmp_path):
    def order(**seeds):
        batches = trainer_of("tiny", config(tmp_path, **seeds)).get_train_dataloader()
        return [tree.ids.tolist() for trees in batches for tree in trees]

    assert order(seed=1, data_seed=2) == order(seed=2) != order(seed=1)
