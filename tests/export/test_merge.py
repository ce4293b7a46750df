import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.export import merge
from gemma4_ft.export.exporting import export_run
from tests.support.models import SIZES, load_plain

TOLERANCE = 1e-4  # of the largest logit, in fp32
IDS = torch.arange(30, 90)[None]


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def as_published(base, folder):
    """In bf16 and two shards, with the tensors of layers that share keys and values, which transformers ignores."""
    shutil.copytree(base, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = {name: tensor.bfloat16() for name, tensor in tensors(base).items()}
    for part in ("k_proj", "v_proj", "k_norm"):
        name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
        weights[name.format(3)] = weights[name.format(0)].clone()
    places = {name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, name in enumerate(weights)}
    for file in set(places.values()):
        save_file({name: weights[name] for name in weights if places[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def assert_same_logits(folder, model):
    merged, report = load_plain(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    expected = logits(model)
    assert (logits(merged) - expected).abs().max() < TOLERANCE * expected.abs().max()
    with model.disable_adapter():
        assert (logits(model) - expected).abs().max() > 100 * TOLERANCE * expected.abs().max()


@pytest.mark.parametrize("size", ["tiny", *SIZES])
def test_merged_logits_equal_adapter_logits(size, checkpoint, random_run, tmp_path):
    run, model = random_run(checkpoint(size), experts=size == "26B-A4B")
    export = export_run(run, tmp_path / "out")
    assert_same_logits(export.folder, model)
    assert 2 * export.tensors == len(tensors(run.adapter))


@pytest.mark.parametrize(
    "lora",
    [{"use_dora": True}, {"use_rslora": True}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"up_proj": 40}}],
    ids=["dora", "rslora", "patterns"],
)
def test_variants_of_lora_merge_rightly_in_blocks_of_rows(lora, checkpoint, random_run, tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "_BLOCK", 5000)
    run, model = random_run(checkpoint("tiny"), lora)
    assert_same_logits(export_run(run, tmp_path / "out").folder, model)


@pytest.mark.parametrize("size", ["E2B", "12B", "26B-A4B"])
def test_towers_and_experts_merge_as_peft_merges_them(size, checkpoint, random_run, tmp_path):
    lora = {"target_modules": r".*\.(linear|patch_dense|embedding_projection)|.*language_model.*\.q_proj"}
    if size == "26B-A4B":
        lora |= {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        lora |= {"rank_pattern": {"experts.down_proj": 2}}
    run, model = random_run(checkpoint(size), lora, anywhere=True)
    found, before = (
        load_plain(each).state_dict() for each in (export_run(run, tmp_path / "o").folder, checkpoint(size))
    )
    torch.testing.assert_close(found, dict(model.merge_and_unload().state_dict()), atol=1e-6, rtol=1e-5)
    changed = " ".join(name for name in found if not torch.equal(found[name], before[name]))
    for part in {"E2B": ["vision_tower", "audio_tower"], "12B": ["patch_dense"], "26B-A4B": ["experts.down"]}[size]:
        assert part in changed


def test_names_shapes_dtypes_and_shards_equal_the_base_files(checkpoint, random_run, tmp_path):
    base = as_published(checkpoint("E2B"), tmp_path / "base")
    export = export_run(random_run(base)[0], tmp_path / "out")
    for shard in base.glob("*.safetensors"):
        before, after = load_file(shard), load_file(export.folder / shard.name)
        assert {n: (t.shape, t.dtype) for n, t in before.items()} == {n: (t.shape, t.dtype) for n, t in after.items()}
    before, after = tensors(base), tensors(export.folder)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert len(changed) == export.tensors
    assert "model.language_model.layers.3.self_attn.k_proj.weight" in after.keys() - changed
    assert not load_plain(export.folder, output_loading_info=True)[1]["missing_keys"]


def test_a_4_bit_run_merges_into_16_bits_and_reports_the_rounding(checkpoint, random_run, tmp_path):
    base = as_published(checkpoint("E2B"), tmp_path / "base")
    run, model = random_run(base, recipe={"quantize": "4bit"})
    export = export_run(run, tmp_path / "out")
    exact, before, after = model.merge_and_unload().state_dict(), tensors(base), tensors(export.folder)
    names = [name for name in before if not torch.equal(before[name], after[name])]
    exact, before, after = (torch.cat([each[name].flatten() for name in names]) for each in (exact, before, after))
    assert (after != exact.bfloat16()).float().mean() < 1e-3  # one rounding, of the exact sum
    assert export.rounding == pytest.approx(float((after - exact).norm() / (exact - before).norm()), rel=1e-2)
    assert any("4-bit" in warning for warning in export.warnings)


@pytest.mark.parametrize("fault", ["extra", "missing", "transposed", "not finite"])
def test_an_adapter_tensor_without_a_place_is_fatal(fault, checkpoint, random_run, tmp_path):
    run, _ = random_run(checkpoint("tiny"))
    saved = {name: tensor.clone() for name, tensor in tensors(run.adapter).items()}
    name, tensor = saved.popitem()
    saved |= {
        "extra": {name: tensor, "base_model.model.lm_head.weight": tensor.clone()},
        "missing": {},
        "transposed": {name: tensor.T.contiguous()},
        "not finite": {name: tensor * torch.nan},
    }[fault]
    save_file(saved, run.adapter / "adapter_model.safetensors")
    with pytest.raises(Gemma4Error, match=r"does not fit|not finite"):
        export_run(run, tmp_path / "exports" / "out")
    assert not any((tmp_path / "exports").iterdir())


def test_a_bias_of_the_adapter_is_refused(checkpoint, random_run, tmp_path):
    with pytest.warns(match="bias"):
        run, _ = random_run(checkpoint("tiny"), {"lora_bias": True})
        with pytest.raises(Gemma4Error, match="cannot be merged"):
            export_run(run, tmp_path / "out")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_checkpoint(checkpoint, random_run, tmp_path):
    base = shutil.copytree(checkpoint("tiny"), tmp_path / "base")
    run, _ = random_run(base)
    export_run(run, tmp_path / "warm")
    ballast = {f"ballast.{number}": torch.ones(1 << 22) for number in range(8)}
    save_file(tensors(checkpoint("tiny")) | ballast, tmp_path / "larger")
    (tmp_path / "larger").replace(base / "model.safetensors")
    del ballast

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    export_run(run, tmp_path / "out")
    assert peak() - before < 32 << 20 < (tmp_path / "out" / "model.safetensors").stat().st_size / 4
