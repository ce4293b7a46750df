"""Compiled layers give the gradients of the plain ones. Here the compiler makes code for the CPU."""

import numpy as np
import pytest
import torch
from peft import LoraConfig

from gemma4_ft.check.meters import compiled_graphs
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.paths import FastPaths
from gemma4_ft.engine.probe import probe
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.placement import place
from tests.support.conversations import records, trees_of
from tests.support.engines import engine_step
from tests.support.models import randomize_adapters, relative_error

COMPILED = FastPaths(compile=True)


@pytest.mark.parametrize(("size", "quantize", "dropout"), [("E2B", False, 0.0), ("26B-A4B", True, 0.2)])
def test_the_probe_builds_every_graph_and_they_change_nothing(checkpoint, size, quantize, dropout):
    model = load_model(Checkpoint(checkpoint(size)), torch.float32)
    model = randomize_adapters(add_adapters(model, LoraConfig(r=4, lora_dropout=dropout))).train()
    place(model, torch.device("cpu"), quantize)
    before = compiled_graphs()
    assert probe(model, Device.of("cpu"), COMPILED, np.arange(2, 99)).paths == COMPILED
    assert (built := compiled_graphs()) > before

    trees = trees_of(records(2, seed=3, turns=2), checkpoint(size))
    loss, expected, _ = engine_step(model, trees)
    for settings in ({}, {"budget": 128, "recomputed": 2}):
        found_loss, found, _ = engine_step(model, trees, paths=COMPILED, **settings)
        assert found_loss == pytest.approx(loss, rel=1e-4)
        assert relative_error(found, expected) < 1e-3
    assert compiled_graphs() == built
