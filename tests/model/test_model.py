"""Loading, quantising and placing."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForImageTextToText

from gemma4_ft import Gemma4Error
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine import head
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.memory import Footprint
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import load_config, load_model, load_unconverted
from gemma4_ft.model.placement import place
from gemma4_ft.model.structure import MODULES
from gemma4_ft.train import supervised
from tests.support.conversations import records, trees_of
from tests.support.models import SIZES, load_plain

CPU = torch.device("cpu")


def adapted(folder, dtype=torch.float32, **settings):
    return add_adapters(load_model(Checkpoint(folder), dtype), LoraConfig(r=4), **settings)


def step(model, folder, recomputed=0):
    trees, engine = trees_of(records(2, seed=3, turns=1), folder), Engine(model, Device.of(CPU), recomputed=recomputed)
    return supervised.backward(engine, plan_batch(trees, make_layout(model, 200)), trees)


@pytest.mark.parametrize("size", SIZES)
def test_loaded_tensors_are_the_checkpoints_and_towers_stay_out(checkpoint, size):
    saved = load_file(checkpoint(size) / "model.safetensors")
    loaded = load_model(Checkpoint(checkpoint(size)), torch.float32).state_dict()
    text = {name for name in saved if name.startswith("model.language_model.")}
    assert text < saved.keys()
    assert loaded.keys() == text | {"lm_head.weight"}
    assert all(torch.equal(loaded[name], saved[name]) for name in text)


@pytest.mark.parametrize("lost", ["layers.1.mlp.up_proj.weight", "layers.0.layer_scalar"])
def test_a_missing_weight_or_buffer_is_fatal(checkpoint, tmp_path, lost):
    path = shutil.copytree(checkpoint("tiny"), tmp_path / "model") / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if not name.endswith(lost)}, path)
    with pytest.raises(Gemma4Error, match=lost):
        load_model(Checkpoint(path.parent), torch.float32)


def test_new_tokens_without_embeddings_are_refused(checkpoint, tmp_path):
    from tokenizers import Tokenizer

    path = shutil.copytree(checkpoint("tiny"), tmp_path / "model") / "tokenizer.json"
    library = Tokenizer.from_file(str(path))
    library.add_tokens(["<port>"])
    library.save(str(path))
    with pytest.raises(Gemma4Error, match="added tokens"):
        load_model(Checkpoint(path.parent), torch.float32)


@pytest.mark.parametrize("size", SIZES)
def test_the_reported_share_is_really_in_four_bits_and_the_rest_stays_bf16(checkpoint, size):
    model = adapted(checkpoint(size), torch.bfloat16)
    before = {name: weight.numel() for name, weight in model.named_parameters() if not weight.requires_grad}
    planned = Footprint(model, Device.planned(24), quantize=True)
    place(model, CPU, quantize=True)
    after = {name: weight for name, weight in model.named_parameters() if not weight.requires_grad}
    packed = {name for name, weight in after.items() if weight.dtype == torch.uint8}
    assert all(after[name].numel() == before[name] // 2 for name in packed)
    assert sum(before[name] for name in packed) / sum(before.values()) == pytest.approx(planned.quantized_share)
    assert Footprint(model, Device.planned(24)).weight_bytes == planned.weight_bytes
    assert {weight.dtype for name, weight in after.items() if name not in packed} == {torch.bfloat16}
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert any("experts.gate_up_proj" in name for name in packed) == (size == "26B-A4B")
    assert step(model, checkpoint(size)).isfinite()


def test_the_table_on_the_host_gives_the_same_logits(checkpoint):
    model, ids = load_model(Checkpoint(checkpoint("tiny")), torch.float32), torch.arange(2, 99)[None]
    place(model, CPU)
    assert torch.equal(model(input_ids=ids).logits, load_plain(checkpoint("tiny"))(input_ids=ids).logits)


@pytest.mark.parametrize("size", ["E2B", "12B"])
def test_logits_over_the_whole_vocabulary_are_never_made(checkpoint, size):
    config, widths = load_config(Checkpoint(checkpoint(size))), set()
    config.text_config.vocab_size = 262_144

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), settings=None):
            result = function(*arguments, **settings or {})
            widths.update(each.shape[-1] for each in tree_leaves(result) if torch.is_tensor(each) and each.ndim > 1)
            return result

    model = add_adapters(AutoModelForImageTextToText.from_config(config, dtype=torch.float32), LoraConfig(r=4))
    with Watch():
        step(model, checkpoint(size))
    assert max(widths) == head.tile_elements(on_cpu=True) // head.ROWS < 262_144 / 50


def test_a_gpu_without_bf16_gets_fp32(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma4", "dtype": "bfloat16"}))
    assert Device.planned(16, (8, 0)).dtype_for("auto", Checkpoint(tmp_path)) == torch.bfloat16
    assert Device.planned(16, (7, 5)).dtype_for("auto", Checkpoint(tmp_path)) == torch.float32
    with pytest.raises(Gemma4Error, match="precision=fp32"):
        Device.planned(16, (7, 5)).dtype_for("bf16", Checkpoint(tmp_path))


@pytest.mark.parametrize("size", ["E2B", "12B", "26B-A4B"])
def test_weights_that_are_widened_after_their_move_equal_those_loaded_in_fp32(checkpoint, tmp_path, size):
    folder = shutil.copytree(checkpoint(size), tmp_path / "model")
    narrow = {name: tensor.bfloat16() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(narrow, folder / "model.safetensors", {"format": "pt"})
    model = load_unconverted(Checkpoint(folder), torch.float32, frozenset(MODULES))
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}

    place(model, CPU, dtype=torch.float32)
    plain, ids = load_plain(folder), torch.arange(30, 99)[None]
    for tensors in (dict(plain.named_parameters()), dict(plain.named_buffers())):
        ours = dict(model.named_parameters()) | dict(model.named_buffers())
        assert all(torch.equal(ours[name], tensor) for name, tensor in tensors.items() if name in ours)
    assert torch.equal(model(input_ids=ids).logits, plain(input_ids=ids).logits)
    if size == "E2B":
        assert model.model.language_model.embed_tokens_per_layer.weight.dtype == torch.bfloat16
