"""With LoRA dropout, the gradient is that of one forward pass, however the tree is cut."""

import pytest
import torch
from peft import LoraConfig

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.dropout import Dropout, token_keys
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.placement import place
from tests.support.conversations import records, trees_of
from tests.support.engines import engine_step
from tests.support.models import randomize_adapters, relative_error


def with_dropout(**settings):
    torch.manual_seed(0)
    model = add_adapters(load_model(Checkpoint("tiny"), torch.float32), LoraConfig(r=4, lora_dropout=0.3, **settings))
    place(model, torch.device("cpu"))
    return randomize_adapters(model).train(), trees_of(records(2, seed=3, turns=1), "tiny")


@pytest.mark.parametrize("dora", [False, True])
def test_cuts_recomputation_and_ranks_keep_each_tokens_mask(dora):
    model, trees = with_dropout(use_dora=dora)
    loss, whole, _ = engine_step(model, trees)
    cut_loss, cut, plans = engine_step(model, trees, budget=100, recomputed=3, ranks=2)
    assert any(each.handover for plan in plans for each in plan.passes)
    assert cut_loss == pytest.approx(loss, rel=1e-5)
    assert relative_error(cut, whole) < 1e-3


def test_dropout_acts_in_training_alone_and_anew_for_each_seed():
    model, trees = with_dropout()
    first, second = (engine_step(model, trees, seed=seed)[1] for seed in (0, 1))
    without, again = (engine_step(model.eval(), trees, seed=seed)[1] for seed in (0, 1))
    assert relative_error(first, second) > 0.1 and relative_error(first, without) > 0.1
    assert relative_error(without, again) == 0


def test_masks_keep_the_mean_and_are_uncorrelated():
    keys, ones = torch.from_numpy(token_keys(2000, seed=0)).int(), torch.ones(2000, 300)
    here, there = (Dropout.of(0.25, site, 300, ones.device)(ones, keys) for site in ("0.qkv.0", "0.qkv.1"))
    assert float((here == 0).float().mean()) == pytest.approx(0.25, abs=0.005)
    assert float(here.mean()) == pytest.approx(1, abs=0.01)
    between_features = torch.cat([here, there], 1).T.corrcoef().fill_diagonal_(0)
    assert between_features.abs().max() < 0.13  # the largest of 180,000 chance correlations is about 0.1
    assert here[:300].corrcoef().fill_diagonal_(0).abs().mean() < 0.055
