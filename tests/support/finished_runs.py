"""Fixtures: finished runs to evaluate, talk to and export."""

__lazy_modules__ = [
    "gemma4_ft.model.adapters",
    "gemma4_ft.model.quantization",
    "gemma4_ft.train.job",
    "peft",
    "tests.support.models",
    "torch",
]

import json
import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

from gemma4_ft.model.adapters import add_adapters, save_adapter
from gemma4_ft.model.quantization import bitsandbytes
from gemma4_ft.pipeline.job import THINKING
from gemma4_ft.recipe.run import Run, TrainedSteps
from gemma4_ft.recipe.schema import make_recipe
from gemma4_ft.train.job import train_recipe
from tests.support.conversations import write_jsonl
from tests.support.models import load_plain, randomize_adapters

WIND = {"name": "wind", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}


def harbour_record(number):
    """Half of them think. The system prompts only make the rows distinct."""
    port, thinks = ("A", "B")[number % 2], number % 4 < 2
    messages = [
        {"role": "system", "content": str(number)},
        {"role": "user", "content": f"the wind at {port}"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "wind", "arguments": {"port": port}}}]},
        {"role": "tool", "name": "wind", "content": "9"},
        {"role": "assistant", "content": "go"},
    ]
    if thinks:
        messages[2]["reasoning_content"], messages[4]["reasoning_content"] = "I check", "I tell"
    return {"messages": messages, "tools": [WIND]}


@pytest.fixture(scope="session")
def learnt(tmp_path_factory):
    """A run of the offline model that has learnt its task, and holds a quarter of the data out."""
    folder = tmp_path_factory.mktemp("learnt")
    data = write_jsonl(folder / "data.jsonl", [harbour_record(number) for number in range(100, 148)])
    trainer = {"learning_rate": 3e-3, "max_steps": 70, "save_strategy": "no", "eval_steps": 1000}
    settings = {"model": "tiny", "data": str(data), "eval_data": 0.25, "batch_size": 6, "trainer": trainer}
    return train_recipe(make_recipe({**settings, "output": str(folder / "run")}))


@pytest.fixture
def random_run(tmp_path):
    """Makes a finished run with a random adapter, without training. It gives the run and the model in PEFT."""

    def make(base, lora=None, experts=False, recipe=None, anywhere=False):
        bitsandbytes()
        torch.manual_seed(0)
        config, plain = LoraConfig(**{"r": 4, "lora_alpha": 8, **(lora or {})}), load_plain(base)
        model = get_peft_model(plain, config) if anywhere else add_adapters(plain, config, experts)
        run = Run(tmp_path / "run")
        settings = make_recipe({"model": str(base), "data": "data.jsonl", "output": str(run.folder), **(recipe or {})})
        source = {"name": settings.data[0].path, "fingerprint": "f00d", "weight": 1, "conversations": 5}
        source["counts"] = {THINKING: 5} if settings.format.thinking == "on" else {}
        source |= {"trained_tokens": {"answer": 9}, "format": asdict(settings.format)}
        shutil.rmtree(run.folder, ignore_errors=True)
        run.begin(settings, {"data": [source], "eval_data": []}, TrainedSteps(np.zeros(0, np.uint64)))
        run.metrics.write_text(json.dumps({"step": 1, "loss": 1.0}) + "\n")
        save_adapter(randomize_adapters(model), run.adapter)
        return run, model.eval()

    return make
