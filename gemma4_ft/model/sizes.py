"""The shapes of the five published decoders."""

from gemma4_ft.conversation import Json

VOCABULARY = 262_144
_COLUMNS = (
    "num_hidden_layers",
    "num_kv_shared_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "num_global_key_value_heads",
    "hidden_size_per_layer_input",
    "sliding_window",
)
_ROWS = {
    "E2B": (35, 20, 1536, 6144, 8, 1, None, 256, 512),
    "E4B": (42, 18, 2560, 10240, 8, 2, None, 256, 512),
    "12B": (48, 0, 3840, 15360, 16, 8, 1, 0, 1024),
    "26B-A4B": (30, 0, 2816, 2112, 16, 8, 2, 0, 1024),
    "31B": (60, 0, 5376, 21504, 32, 16, 4, 0, 1024),
}
SIZES: dict[str, dict[str, Json]] = {size: dict(zip(_COLUMNS, row, strict=True)) for size, row in _ROWS.items()}


def is_published_size(text_config: dict[str, Json]) -> bool:
    """By width and depth, so that a merged or renamed copy counts too."""
    return any(
        all(text_config.get(key) == shape[key] for key in ("hidden_size", "num_hidden_layers"))
        for shape in SIZES.values()
    )
