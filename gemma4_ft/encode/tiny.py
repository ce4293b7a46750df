"""The files of `tiny`, the built-in model: Gemma 4's architecture and control tokens at a size for any laptop."""

__lazy_modules__ = ["tokenizers"]

import json
import string
from pathlib import Path

from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, normalizers

from gemma4_ft.conversation import Json
from gemma4_ft.files import atomic, cache_folder
from gemma4_ft.format import control
from gemma4_ft.format.template import current_template

# Runs refer to `tiny` by name, so its vocabulary, shape and weights must never change.
_WORDS = """
a an and any are at be book by can check could day do for from get give go has have high how i in is it me my need next
of on please port sail seats tell that the there tide time to want weather what when will wind with would you ferry
forecast island harbour today tomorrow name number
"""
_SYNTAX = "system user model thought declaration description parameters properties required type call response value"
_SYNTAX += " STRING OBJECT INTEGER ARRAY enum port seats"

_TEXT_CONFIG = {
    "model_type": "gemma4_text",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 16,
    "sliding_window": 64,
    "max_position_embeddings": 32768,
    "final_logit_softcapping": 30.0,
}


def tiny_folder() -> Path:
    """A checkpoint folder without weights, which the trainer adds when it first needs them."""
    folder = cache_folder() / "tiny-1"
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic(folder) as new:
                new.mkdir()
                _write(new)
    return folder


def _write(folder: Path) -> None:

    special = dict(control.SPELLINGS)
    first = [special.pop(character) for character in (control.PAD, control.EOS, control.BOS, control.UNK)]
    spellings = [*first, *special.values()]
    characters = ["▁", "\n", *string.ascii_letters, *string.digits, *string.punctuation]
    words = [f"▁{word}" for word in _WORDS.split()] + _SYNTAX.split()
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    entries = [*spellings, *(f"<0x{byte:02X}>" for byte in range(256)), *characters, *map("".join, merges)]
    ids = {entry: number for number, entry in enumerate(entries)}

    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(spellings)
    tokenizer.save(str(folder / "tokenizer.json"))

    def id_of(character: str) -> int:
        return ids[control.SPELLINGS[character]]

    stops = [id_of(character) for character in (control.EOS, control.TURN_END, control.RESULT)]
    files: dict[str, Json] = {
        "config.json": {
            "architectures": ["Gemma4ForConditionalGeneration"],
            "model_type": "gemma4",
            "dtype": "float32",
            "text_config": {**_TEXT_CONFIG, "vocab_size": len(ids), "vocab_size_per_layer_input": len(ids)},
            "vision_config": None,
            "audio_config": None,
            "image_token_id": id_of(control.IMAGE),
            "audio_token_id": id_of(control.AUDIO),
            "video_token_id": id_of(control.VIDEO),
        },
        "generation_config.json": {"bos_token_id": id_of(control.BOS), "eos_token_id": stops, "pad_token_id": 0},
        "tokenizer_config.json": {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": spellings[5:]},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2), "utf-8")
    (folder / "chat_template.jinja").write_text(current_template(empty_thought=False), "utf-8")
