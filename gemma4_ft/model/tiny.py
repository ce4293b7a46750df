"""The weights of `tiny`: random, and the same on every machine."""

from pathlib import Path
from zlib import crc32

import numpy as np
import torch
from filelock import FileLock
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from gemma4_ft.files import atomic


def write_tiny_weights(folder: Path) -> None:
    path = folder / "model.safetensors"
    with FileLock(f"{folder}.lock"):
        if path.exists():
            return
        with torch.device("meta"):
            model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
        shapes = {name: tensor.shape for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
        with atomic(path) as new:
            save_file({name: _initial(name, shape) for name, shape in shapes.items()}, new, {"format": "pt"})


def _initial(name: str, shape: torch.Size) -> torch.Tensor:
    """Scaled so that adapters alone can make the frozen head confident. NumPy never changes `RandomState`."""
    if len(shape) == 1:
        scale = 6.0 if name.endswith("language_model.norm.weight") else 0.5 if "q_norm" in name else 1.0
        return torch.full(shape, scale)
    return torch.from_numpy(np.random.RandomState(crc32(name.encode())).normal(0, 0.02, shape)).float()
