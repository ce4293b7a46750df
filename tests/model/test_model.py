"""Loading, quantising and placing."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gemma4_ft import Gemma4Error, MemoryOptions
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine import head
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.plan.passes import plan_step
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.loading import choose_dtype, load_model
from gemma4_ft.model.placement import place
from tests.support.conversations import records, trees_of
from tests.support.models import SIZES, load_plain

CPU = torch.device("cpu")


def adapted(folder, dtype=torch.float32, **settings):
    return add_adapters(load_model(Checkpoint(folder), dtype), LoraConfig(r=4), **settings)


def step(model, folder, recomputed=0):
    footprint = Footprint(model, "cuda")
    plan = footprint.plan(float("inf"), 500, MemoryOptions(token_budget=200))
    planned = plan_step(trees_of(records(2, seed=3, turns=1), folder), make_layout(footprint, plan))
    return Engine(recomputed).loss(model, planned, lambda part: part.backward())


@pytest.mark.parametrize("size", SIZES)
def test_pitfall_54_loaded_tensors_are_the_checkpoints_and_towers_stay_out(checkpoint, size):
    saved = load_file(checkpoint(size) / "model.safetensors")
    loaded = load_model(Checkpoint(checkpoint(size)), torch.float32).state_dict()
    text = {name for name in saved if name.startswith("model.language_model.")}
    assert text < saved.keys()
    assert loaded.keys() == text | {"lm_head.weight"}
    assert all(torch.equal(loaded[name], saved[name]) for name in text)


@pytest.mark.parametrize("lost", ["layers.1.mlp.up_proj.weight", "layers.0.layer_scalar"])
def test_pitfall_53_a_missing_weight_or_buffer_is_fatal(checkpoint, tmp_path, lost):
    path = shutil.copytree(checkpoint("tiny"), tmp_path / "model") / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if not name.endswith(lost)}, path)
    with pytest.raises(Gemma4Error, match=lost):
        load_model(Checkpoint(path.parent), torch.float32)


def test_pitfall_61_new_tokens_without_embeddings_are_refused(checkpoint, tmp_path):
    from tokenizers import Tokenizer

    path = shutil.copytree(checkpoint("tiny"), tmp_path / "model") / "tokenizer.json"
    library = Tokenizer.from_file(str(path))
    library.add_tokens(["<port>"])
    library.save(str(path))
    with pytest.raises(Gemma4Error, match="added tokens"):
        load_model(Checkpoint(path.parent), torch.float32)


@pytest.mark.parametrize("size", SIZES)
def test_pitfall_44_47_48_the_reported_share_is_really_in_four_bits_and_the_rest_stays_bf16(checkpoint, size):
    model = adapted(checkpoint(size), torch.bfloat16)
    before = {name: weight.numel() for name, weight in model.named_parameters() if not weight.requires_grad}
    planned = Footprint(model, "cuda", quantize=True)
    place(model, CPU, quantize=True)
    after = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    packed = {name for name, weight in after.items() if weight.dtype == torch.uint8}
    assert all(after[name].numel() == before[name] // 2 for name in packed)
    assert sum(before[name] for name in packed) / sum(before.values()) == pytest.approx(planned.quantized_share)
    assert Footprint(model, "cuda").weight_bytes == planned.weight_bytes
    assert {weight.dtype for name, weight in after.items() if name not in packed} == {torch.bfloat16}
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert any("experts.gate_up_proj" in name for name in packed) == (size == "26B-A4B")
    assert step(model, checkpoint(size)).isfinite()


def test_pitfall_46_the_table_on_the_host_gives_the_same_logits(checkpoint):
    model, ids = load_model(Checkpoint(checkpoint("tiny")), torch.float32), torch.arange(2, 99)[None]
    place(model, CPU)
    assert torch.equal(model(input_ids=ids).logits, load_plain(checkpoint("tiny"))(input_ids=ids).logits)


@pytest.mark.parametrize("size", ["tiny", "26B-A4B", "31B"])
def test_a_step_on_another_device_leaves_the_table_behind_and_never_reads_back(checkpoint, size):
    """The meta device stands in for a GPU: it refuses host tensors as operands, and has no values to wait for."""
    model = adapted(checkpoint(size), torch.bfloat16, adapt_experts=size == "26B-A4B")
    place(model, torch.device("meta"))
    assert {tensor.device.type for tensor in [*model.parameters(), *model.buffers()]} == {"meta"}
    if size == "tiny":
        assert model.model.model.language_model.embed_tokens_per_layer.weight.device == CPU
    assert step(model, checkpoint(size), recomputed=2).is_meta
    assert all(weight.grad.is_meta for weight in model.parameters() if weight.requires_grad)


@pytest.mark.parametrize("size", ["E2B", "12B"])
def test_pitfall_38_logits_over_the_whole_vocabulary_are_never_made(checkpoint, size):
    folder, widths = checkpoint(size, real_tokenizer=True), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), settings=None):
            result = function(*arguments, **settings or {})
            widths.update(each.shape[-1] for each in tree_leaves(result) if torch.is_tensor(each) and each.ndim > 1)
            return result

    model = adapted(folder)
    with Watch():
        step(model, folder)
    assert max(widths) == head.tile_elements("cpu") // head.ROWS < 262_144 / 50


def test_pitfall_42_a_gpu_without_bf16_gets_fp32(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4", "dtype": "bfloat16"}))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: False)
    assert choose_dtype("auto", torch.device("cuda"), Checkpoint(tmp_path)) == torch.float32
    with pytest.raises(Gemma4Error, match="precision=fp32"):
        choose_dtype("bf16", torch.device("cuda"), Checkpoint(tmp_path))
