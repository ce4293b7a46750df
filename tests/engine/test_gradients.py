"""Loss and gradients equal those of one sequence per step through unmodified transformers and PEFT."""

from functools import cache

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel
from torch.nn.functional import cross_entropy

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.attention.sdpa import Sdpa
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.model.adapters import add_adapters, save_adapter
from gemma4_ft.model.device import Device
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.placement import place
from tests.support.conversations import records, trees_of
from tests.support.engines import FlexByItsBlockLists, engine_step
from tests.support.models import (
    SIZES,
    copy_unpacked,
    gradients,
    load_plain,
    randomize_adapters,
    reference,
    relative_error,
)


@pytest.fixture(scope="module")
def pair(checkpoint, tmp_path_factory):
    """Our model, the trees, and what plain PEFT on the full multimodal class computes from the saved adapter."""

    @cache
    def make(size, experts=False, quantize=False, options=(), lora=()):
        folder, adapter = checkpoint(size), tmp_path_factory.mktemp("adapter")
        torch.manual_seed(0)
        model = load_model(Checkpoint(folder), torch.float32)
        settings = {key: dict(value) if key.endswith("_pattern") else value for key, value in lora}
        model = randomize_adapters(add_adapters(model, LoraConfig(r=4, lora_alpha=8, **settings), experts))
        place(model, torch.device("cpu"), quantize)
        save_adapter(model, adapter)
        plain = load_plain(folder)
        if quantize:
            copy_unpacked(model, plain)
        rows = records(3, seed=3, turns=2)
        trees = trees_of([*rows, rows[0]], folder, **dict(options))
        return model, trees, reference(PeftModel.from_pretrained(plain, adapter, is_trainable=True), trees)

    return make


def check(pair, tolerance=1e-3, **settings):
    model, trees, (expected_loss, expected) = pair
    loss, found, plans = engine_step(model, trees, **settings)
    assert loss == pytest.approx(expected_loss, rel=tolerance / 10)
    assert relative_error(found, expected) < tolerance
    return [each for plan in plans for each in plan.passes]


@pytest.mark.parametrize("size", ["tiny", *SIZES])
def test_one_tree_equals_separate_sequences_longer_than_the_window(pair, size):
    (whole,) = check(pair(size))
    assert whole.positions.max() > 2 * pair(size)[0].config.text_config.sliding_window


@pytest.mark.parametrize("size", ["tiny", *SIZES])
def test_cuts_with_carried_keys_and_recomputed_layers_change_nothing(pair, size):
    passes = check(pair(size), budget=150, recomputed=99)
    assert sum(each.scoring is None for each in passes) > 2
    assert sum(each.handover is not None for each in passes) > 2


@pytest.mark.parametrize("budget", [40, 333])
@pytest.mark.parametrize("recomputed", [0, 3])
def test_the_micro_batches_do_not_matter(pair, budget, recomputed):
    assert len(check(pair("tiny"), budget=budget, recomputed=recomputed)) > 3


def test_cuts_that_repeat_their_ancestors_change_nothing(pair):
    longest = max(step.length for tree in pair("tiny")[1] for step in tree.steps)
    passes = check(pair("tiny"), budget=longest, carry=False)
    assert len(passes) > 2
    assert all(each.carried == 0 and len(each.ids) <= longest for each in passes)


@pytest.mark.parametrize("lockstep", [False, True])
def test_the_shares_of_three_ranks_add_up(pair, lockstep):
    check(pair("tiny"), budget=200, ranks=3, lockstep=lockstep)


def test_attention_in_the_large_groups_of_a_gpu_changes_nothing(pair):
    kernel = Sdpa(most_pairs=1 << 24)
    (whole,) = check(pair("tiny"), kernel=kernel)
    assert max(len(batch.blocks) for batch in kernel.plan(whole.visibility["full_attention"])) > 2


@pytest.mark.parametrize("options", [(("last_turn_only", True),), (("train_on", "system,user,result,answer,call"),)])
def test_sparse_and_dense_masks_give_the_right_gradients(pair, options):
    passes = check(pair("tiny", options=options), budget=64)
    if options[0][0] == "last_turn_only":
        assert any(each.scoring and each.scoring.targets.start == each.scoring.targets.stop for each in passes)


@pytest.mark.parametrize("recomputed", [0, 99])
def test_expert_adapters_get_the_gradients_that_peft_gives_them(pair, recomputed):
    check(pair("26B-A4B", experts=True), budget=300, recomputed=recomputed)
    assert any(".experts." in name for name in pair("26B-A4B", experts=True)[2][1])


@pytest.mark.parametrize("size", ["tiny", *SIZES])
def test_four_bits_equal_plain_transformers_on_the_unpacked_weights(pair, size):
    check(pair(size, experts=size == "26B-A4B", quantize=True), budget=400, recomputed=1)


@pytest.mark.parametrize(
    "lora",
    [
        (("use_dora", True),),
        (("use_rslora", True), ("rank_pattern", (("k_proj", 2), ("up_proj", 6)))),
        (("alpha_pattern", ((r"layers\.1\.mlp\.up_proj", 40),)),),
        (("target_modules", r".*(\.3\.mlp\.up|[qv])_proj"),),
    ],
)
def test_other_lora_settings_stay_exact(pair, lora):
    check(pair("tiny", lora=lora), budget=150)


def test_blocks_that_flex_attention_is_given_hold_the_tree(pair):
    kernel = FlexByItsBlockLists()
    check(pair("tiny"), budget=700, kernel=kernel)
    assert kernel.full_blocks > 0


def test_any_weights_give_each_tokens_log_probability_and_the_gradient_of_their_sum(pair):
    model, trees, _ = pair("tiny")
    sequences = [(torch.tensor(ids).long(), marks[1:] > 0) for tree in trees for _, ids, marks in tree.sequences()]
    expected = torch.cat(
        [
            -cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")[marks]
            for ids, marks in sequences
        ]
    )
    weights = np.random.default_rng(0).normal(size=len(expected))
    (expected @ torch.tensor(weights).float()).backward()
    expected_gradients = gradients(model)

    engine, plan = Engine(model, Device.of("cpu")), plan_batch(trees, make_layout(model, 300))
    assert plan.targets < len(expected)  # one conversation stands twice, with other weights
    torch.testing.assert_close(engine.log_probs(plan), expected, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(engine.backward(plan, weights), expected, rtol=1e-3, atol=1e-3)
    assert relative_error(gradients(model), expected_gradients) < 1e-3


def test_bf16_is_as_close_to_fp32_as_plain_transformers_in_bf16(pair, checkpoint, tmp_path):
    model, trees, (_, exact) = pair("tiny")
    save_adapter(model, tmp_path)
    narrow = PeftModel.from_pretrained(
        load_plain(checkpoint("tiny"), dtype=torch.bfloat16), tmp_path, is_trainable=True
    )
    plain_error = relative_error(reference(narrow, trees)[1], exact)
    assert relative_error(engine_step(narrow, trees, budget=300)[1], exact) < 1.5 * plain_error


def test_the_model_is_an_ordinary_one_after_a_step(pair):
    model, trees, (expected_loss, expected) = pair("tiny")
    engine_step(model, trees)
    loss, found = reference(model, trees)
    assert loss == pytest.approx(expected_loss)
    assert relative_error(found, expected) < 1e-5
