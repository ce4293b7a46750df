"""Small checkpoints in the published layout, and the reference: one sequence per step through plain transformers."""

import json
import shutil
from importlib.util import find_spec

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from gemma4_ft.check.shapes import Shape
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.format import control
from gemma4_ft.format.template import current_template
from gemma4_ft.model.placement import quantizable
from gemma4_ft.model.quantization import dense

SIZES = ("E2B", "E4B", "12B", "26B-A4B", "31B")
WINDOW = 24
MEDIA_MARKS = {
    "image": control.IMAGE,
    "audio": control.AUDIO,
    "video": control.VIDEO,
    "boi": control.IMAGE_START,
    "eoi": control.IMAGE_END,
    "boa": control.AUDIO_START,
    "eoa": control.AUDIO_END,
}


def shrink(size, folder, published=None, kinds=("sliding_attention", "sliding_attention", "full_attention")):
    """Keep every switch of a published size, at toy widths.

    It has the small tokenizer of `tiny`, which keeps tests quick, unless `published` names the real files.
    """
    if published:
        shutil.copytree(published, folder)
    else:
        _write_small_files(size, folder)
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    kinds = list(kinds)
    if text["num_kv_shared_layers"]:
        kinds += ["sliding_attention", "full_attention"]
        text.update(num_kv_shared_layers=2, hidden_size_per_layer_input=16)
    text.update(layer_types=kinds, num_hidden_layers=len(kinds), sliding_window=WINDOW)
    text.update(hidden_size=64, intermediate_size=128, head_dim=16, global_head_dim=32, num_attention_heads=4)
    text["num_key_value_heads"] = min(text["num_key_value_heads"], 2)
    if text["num_global_key_value_heads"]:
        text["num_global_key_value_heads"] = 1
    if text.get("enable_moe_block"):
        text.update(num_experts=6, top_k_experts=2, moe_intermediate_size=64)
    _shrink_towers(config)
    if not published:
        _use_small_tokenizer(config, folder)
    (folder / "config.json").write_text(json.dumps(config))

    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "norm" in name or name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
                tensor.uniform_(0.6, 1.2)
        model.model.language_model.norm.weight.mul_(8)  # so that the soft cap matters
    model.save_pretrained(folder / "saved")
    (folder / "saved" / "model.safetensors").rename(folder / "model.safetensors")
    shutil.rmtree(folder / "saved")
    return folder


def _write_small_files(size, folder):
    """Our own description of a size. Whatever it leaves out is the library's default."""
    shape, is_small = Shape(size), size.startswith("E")
    family = "Gemma4Unified" if size == "12B" else "Gemma4"
    vision = {"model_type": f"{shape.model_type}_vision"}
    if size != "12B":
        vision |= {"use_clipped_linears": is_small, "standardize": not is_small}
    config = {
        "architectures": [f"{family}ForConditionalGeneration"],
        "model_type": shape.model_type,
        "dtype": "bfloat16",
        "text_config": shape.text_config() | {"model_type": f"{shape.model_type}_text"},
        "vision_config": vision,
        "audio_config": {"model_type": f"{shape.model_type}_audio"} if is_small or size == "12B" else None,
    }
    parts = {"feature_extractor": "AudioFeatureExtractor", "image_processor": "ImageProcessor"}
    parts = parts if find_spec("torchvision") else {}  # without the media extra, only text is tested
    processor = {key: getattr(transformers, family + name)().to_dict() for key, name in parts.items()}
    processor["video_processor"] = {"video_processor_type": f"{family}VideoProcessor"}
    processor |= {"processor_class": f"{family}Processor", "audio_seq_length": 750, "audio_ms_per_token": 40}
    tokenizer = {f"{name}_token": control.SPELLINGS[mark] for name, mark in MEDIA_MARKS.items() if name != "video"}
    tokenizer |= {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": [control.SPELLINGS[control.VIDEO]]}

    folder.mkdir(parents=True)
    for name, content in (("config", config), ("processor_config", processor), ("tokenizer_config", tokenizer)):
        (folder / f"{name}.json").write_text(json.dumps(content, default=lambda array: array.tolist()))
    (folder / "chat_template.jinja").write_text(current_template(empty_thought=not is_small))


def _shrink_towers(config):
    vision, audio = config["vision_config"], config["audio_config"]
    if config["model_type"] == "gemma4_unified":
        vision.update(mm_embed_dim=64, output_proj_dims=64)
        return
    vision.update(hidden_size=32, intermediate_size=64, num_hidden_layers=1, head_dim=16, global_head_dim=16)
    vision.update(num_attention_heads=2, num_key_value_heads=2)
    if audio:
        audio.update(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, output_proj_dims=64)


def _use_small_tokenizer(config, folder):
    shutil.copyfile(tiny_folder() / "tokenizer.json", folder / "tokenizer.json")
    shutil.copyfile(tiny_folder() / "generation_config.json", folder / "generation_config.json")
    ids = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    config["text_config"].update(vocab_size=len(ids), vocab_size_per_layer_input=len(ids))
    config.update({f"{name}_token_id": ids[control.SPELLINGS[mark]] for name, mark in MEDIA_MARKS.items()})
    config.update(eoa_token_index=config["eoa_token_id"], eos_token_id=[1, ids["<turn|>"]])


def load_plain(folder, **settings):
    return AutoModelForImageTextToText.from_pretrained(folder, **{"dtype": torch.float32, **settings})


def copy_unpacked(quantized, plain):
    """Give the plain model the values that the 4-bit weights of our PEFT model stand for."""
    for layers in zip(quantized.model.model.language_model.layers, plain.model.language_model.layers, strict=True):
        for (_, packed, name), (_, owner, _) in zip(*map(quantizable, layers), strict=True):
            getattr(owner, name).data = dense(getattr(packed, name)).view_as(getattr(owner, name))


def randomize_adapters(model, seed=0, size=0.05):
    """PEFT starts B at zero, which would hide every fault in the gradient of A."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.copy_(torch.randn(weight.shape, generator=generator) * size)
    return model


def gradients(model):
    found = {name: weight.grad.float().cpu() for name, weight in model.named_parameters() if weight.requires_grad}
    model.zero_grad()
    return found


def reference(model, trees):
    """The mean loss over all trained tokens and its gradients, from the model's own forward and loss."""
    steps = [step for tree in trees for step in tree.sequences()]
    rows = [(torch.tensor(ids).long(), torch.tensor(marks) > 0, step.weight) for step, ids, marks in steps]
    total, loss = sum(weight * int(trained.sum()) for _, trained, weight in rows), 0.0
    for ids, trained, weight in rows:
        if trained.any():
            labels = ids.masked_fill(~trained, -100)
            part = (
                model(input_ids=ids[None], labels=labels[None], use_cache=False).loss * trained.sum() * weight / total
            )
            part.backward()
            loss += part.item()
    return loss, gradients(model)


def relative_error(found, expected):
    """The worst over all tensors, so that one wrong layer cannot hide among the others."""
    assert found.keys() == expected.keys()
    return max(float((found[name] - expected[name]).norm() / expected[name].norm()) for name in expected)
