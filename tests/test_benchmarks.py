"""The benchmarks measure what they say, and the GPU check runs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from benchmarks.shapes import SIZES, Shape
from gemma4_ft.model.loading import empty_model


@pytest.mark.parametrize("size", SIZES)
def test_a_shape_is_the_published_decoder(hub, size):
    models = [
        empty_model(config, torch.bfloat16) for config in (Shape(size).config(), AutoConfig.from_pretrained(hub[size]))
    ]
    ours, published = (model.model.language_model for model in models)
    assert {name: weight.shape for name, weight in ours.state_dict().items()} == {
        name: weight.shape for name, weight in published.state_dict().items()
    }
    for key in ("layer_types", "sliding_window", "final_logit_softcapping", "rope_parameters"):
        assert getattr(ours.config, key) == getattr(published.config, key)


def test_the_gpu_check_runs_shrunken_without_outside_data():
    settings = {name: value for name, value in os.environ.items() if name != "GEMMA4_FT_TEST_DATA"}
    command, root = [sys.executable, "-m", "benchmarks.gpu_check", "26B-A4B"], Path(__file__).parents[1]
    done = subprocess.run(
        command, cwd=root, env=settings | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert "All checks passed" in done.stdout, done.stdout + done.stderr
