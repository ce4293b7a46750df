"""Small training jobs, in this process or in others."""

import subprocess
import sys

import yaml
from safetensors.torch import load_file

from tests.support.conversations import records, write_jsonl

COMMAND = [sys.executable, "-m", "gemma4_ft"]


def write_recipe(folder, count=9, trainer=None, **settings):
    """Plain SGD makes the adapter a linear record of the gradients, so runs can be compared tightly."""
    data = write_jsonl(folder / "train.jsonl", records(count, seed=5, turns=1))
    defaults = {"model": "tiny", "data": str(data), "eval_data": None, "output": str(folder / "run"), "batch_size": 4}
    trainer = {"optim": "sgd", "learning_rate": 1e-3, "warmup_steps": 0, **(trainer or {})}
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump({**defaults, "lora": {"r": 4}, "trainer": trainer, **settings}))
    return path


def learned(run):
    """The B matrices, which start at zero and so hold nothing but what was learnt."""
    tensors = load_file(run / "adapter" / "adapter_model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if "lora_B" in name}


def start(*arguments, **settings):
    return subprocess.Popen(
        list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **settings
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=400)[0]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output
