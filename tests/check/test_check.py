"""`gemma4-ft check` measures the published shapes, and can fail."""

import json
import logging

import pytest
import torch
from transformers import AutoConfig

from gemma4_ft.check.checks import Check
from gemma4_ft.check.shapes import Shape
from gemma4_ft.engine.carried import CarriedKV
from gemma4_ft.model.loading import empty_model
from gemma4_ft.model.sizes import SIZES, is_published_size


@pytest.mark.parametrize("size", SIZES)
def test_a_shape_is_the_published_decoder(hub, size):
    models = [
        empty_model(config, torch.bfloat16) for config in (Shape(size).config(), AutoConfig.from_pretrained(hub[size]))
    ]
    ours, published = (model.model.language_model for model in models)
    assert {name: weight.shape for name, weight in ours.state_dict().items()} == {
        name: weight.shape for name, weight in published.state_dict().items()
    }
    assert is_published_size(json.loads((hub[size] / "config.json").read_text())["text_config"])
    for key in (
        "layer_types",
        "sliding_window",
        "final_logit_softcapping",
        "rope_parameters",
        "use_bidirectional_attention",
    ):
        assert getattr(ours.config, key) == getattr(published.config, key)


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(Check, "_narrow", 64)
    monkeypatch.setattr("gemma4_ft.check.checks._LENGTH", 600)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_the_check_fails(cli):
    result = cli("check")
    assert result.exit_code == 1 and "no usable GPU" in result.stderr and "--device cpu" in result.stderr


def test_the_shrunken_check_passes_and_says_that_it_proves_nothing_of_a_gpu(cli, quick):
    result = cli("check", "e2b", "--device", "cpu")
    assert result.exit_code == 0, result.output
    assert result.stdout.count("| ok |") == 8 and "times as fast" in result.stdout
    assert "says nothing about a GPU" in result.stdout


def test_the_check_finds_lost_gradients(cli, quick, monkeypatch):
    monkeypatch.setattr(CarriedKV, "add_gradient", lambda *_: None)
    monkeypatch.setattr(Check, "_speed", lambda *_: iter(()))
    result = cli("check", "E2B", "--device", "cpu")
    assert result.exit_code == 1 and "E2B: Gradients in fp32" in result.stderr
