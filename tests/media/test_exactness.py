"""Ids, loss and gradients equal those of the checkpoint's processor and unmodified transformers."""

import json
from collections import Counter
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file

from gemma4_ft import read_conversations
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.engine.plan.passes import Layout, plan_batch
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.engine.swaps import swap_forwards
from gemma4_ft.engine.tower_forwards import tower_forwards
from gemma4_ft.format.clean import clean_record
from gemma4_ft.model.adapters import add_adapters, save_adapter
from gemma4_ft.model.loading import load_model
from gemma4_ft.model.placement import place
from gemma4_ft.model.processor import Processor, batched
from gemma4_ft.model.quantization import is_quantized
from gemma4_ft.model.structure import MODULES, tower_modules
from tests.support.engines import FlexByItsBlockLists, engine_step
from tests.support.media import (
    audio,
    chat,
    image,
    media_reference,
    media_trees,
    picture,
    processor_of,
    served_steps,
    sound,
)
from tests.support.models import (
    WINDOW,
    copy_unpacked,
    load_plain,
    randomize_adapters,
    relative_error,
    shrink,
)

SIZES = ("E2B", "12B", "31B")
BUDGET = 70
BOUNDS = {"input_min": -1.5, "input_max": 1.2, "output_min": -0.2, "output_max": 0.25}  # so that clipping matters


@pytest.fixture(scope="module")
def corpus(shared):
    return shared / "corpus" / "multimodal"


def clean_rows(corpus, name):
    return [clean_record(conversation) for conversation in read_conversations(corpus / name)]


def mixed_batch(root, hears):
    for seed, size in enumerate([(64, 48), (64, 48), (90, 40), (40, 64), (50, 50)]):
        (root / f"{seed}.png").write_bytes(picture(seed, size))
    for seed, seconds in enumerate([1.0, 2.3, 0.7]):
        (root / f"{seed}.wav").write_bytes(sound(seed, seconds))
    rows = [
        chat([image("2.png"), "Who are they?"], "Two sailors.", [image("2.png"), "And what do they do?"], "They wait."),
        chat([image("3.png"), image("2.png"), "What differs?"], "The tide.", "How much?", "Two metres."),
        chat("No picture here.", "None."),
        # These two pictures make the same number of tokens.
        *(chat([image(f"{n}.png"), "Who is it?"], "A player.") for n in (0, 1)),
    ]
    if hears:
        rows += [chat([audio(f"{n}.wav"), "What is that?"], f"Horn number {n}.") for n in range(3)]
        rows += [chat([image("4.png"), "And", audio("1.wav")], "A cough.", "Sure?", "Yes.")]
    return rows


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A full layer comes early. What the last layer makes of an image reaches no loss."""
    kinds = ("full_attention", "sliding_attention", "full_attention")

    @cache
    def make(size):
        folder = shrink(size, tmp_path_factory.mktemp("checkpoint") / "model", kinds=kinds)
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        for name, tensor in tensors.items():
            if (bound := BOUNDS.get(name.rpartition(".")[2])) is not None:
                tensor.fill_(bound)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    return make


@pytest.fixture(scope="module")
def case(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("media")

    @cache
    def make(size, adapted=False, quantize=False):
        folder, adapter = checkpoint(size), tmp_path_factory.mktemp("adapter")
        kinds = frozenset({"image"} if size == "31B" else MODULES)
        torch.manual_seed(0)
        model = load_model(Checkpoint(folder), torch.float32, kinds)
        model = add_adapters(model, LoraConfig(r=4, lora_alpha=8), towers=kinds if adapted else ())
        place(randomize_adapters(model), torch.device("cpu"), quantize)
        save_adapter(model, adapter)
        plain = load_plain(folder)
        if quantize:
            copy_unpacked(model, plain)
        rows = mixed_batch(root, "audio" in kinds)
        steps = list(served_steps(rows, folder, root, BUDGET))
        expected = media_reference(PeftModel.from_pretrained(plain, adapter, is_trainable=True), steps)
        trees = media_trees(rows, folder, root, image_tokens=BUDGET)
        return SimpleNamespace(model=model, trees=trees, steps=steps, expected=expected, processor=processor(folder))

    return make


@cache
def processor(folder):
    made = Processor(Checkpoint(folder))
    made.library = processor_of(folder)
    return made


def ours(case, **settings):
    return engine_step(case.model, case.trees, processor=case.processor, **settings)


def check(case, **settings):
    loss, found, plans = ours(case, **settings)
    assert loss == pytest.approx(case.expected[0], rel=1e-4)
    assert relative_error(found, case.expected[1]) < 1e-3
    return plans


@pytest.mark.parametrize("size", SIZES)
def test_the_corpus_gets_the_ids_of_the_checkpoints_own_processor(hub, checkpoint, corpus, size):
    names = ["llamafactory_image.json", "xtuner_multi_image.jsonl", "xtuner_single_image.jsonl"]
    rows = [row for name in names for row in clean_rows(corpus, name)[:3]]
    rows += json.loads(json.dumps(clean_rows(corpus, "llamafactory_v1.jsonl")[:3]).replace('"data/', '"'))
    rows += clean_rows(corpus, "llamafactory_audio.json") if size != "31B" else []
    own = Processor(Checkpoint(checkpoint(size))).library
    assert type(own).__name__ == ("Gemma4UnifiedProcessor" if size == "12B" else "Gemma4Processor")
    found = [step[1:] for tree in media_trees(rows, hub[size], corpus) for step in tree.sequences()]
    for (ids, trained), step in zip(found, served_steps(rows, hub[size], corpus, 280), strict=True):
        assert ids.tolist() == step["input_ids"][0].tolist()
        assert (trained > 0).tolist() == (step["labels"][0] != -100).tolist()


@pytest.mark.parametrize("size", SIZES)
def test_a_batch_of_text_images_and_audio_equals_separate_sequences(case, size):
    (plan,) = check(case(size))
    assert len(plan.passes) == 1
    assert min(item.length for item in plan.items.values() if item.kind == "image") > 2 * WINDOW


@pytest.mark.parametrize("size", SIZES)
def test_token_types_line_up_with_the_ids(case, size):
    made = case(size)
    found = [
        (ids, runs)
        for tree in made.trees
        for (_, ids, _), runs in zip(tree.sequences(), tree.step_media(), strict=True)
    ]
    for (ids, runs), step in zip(found, made.steps, strict=True):
        inputs = made.processor.prompt(ids, runs)
        assert torch.equal(inputs["input_ids"], step["input_ids"])
        assert torch.equal(inputs.get("mm_token_type_ids", inputs["input_ids"] * 0), step["mm_token_type_ids"])


@pytest.mark.parametrize(
    ("size", "sights"),
    [
        ("31B", {}),
        ("31B", {"sliding_attention": "window", "full_attention": "whole"}),
        ("31B", {"sliding_attention": "whole"}),
        ("12B", {"sliding_attention": "whole"}),
        ("12B", {"sliding_attention": "window", "full_attention": "whole"}),
    ],
)
def test_any_other_attention_within_images_would_be_noticed(case, size, sights):
    assert relative_error(ours(case(size), image_attention=sights)[1], case(size).expected[1]) > 1e-2


@pytest.mark.parametrize("size", ["12B", "31B"])
def test_flex_attention_is_given_the_blocks_that_images_see(case, size):
    check(case(size), budget=300, kernel=FlexByItsBlockLists())


def test_dropout_in_a_tower_has_one_mask_whatever_the_cuts(case, checkpoint):
    made, model = case("E2B"), load_model(Checkpoint(checkpoint("E2B")), torch.float32, frozenset(MODULES))
    model = randomize_adapters(add_adapters(model, LoraConfig(r=4, lora_dropout=0.3), towers=MODULES)).train()
    whole, cut = (engine_step(model, made.trees, budget, processor=made.processor)[1] for budget in (10_000, 50))
    assert relative_error(cut, whole) < 1e-3


def test_rows_that_differ_only_in_their_picture_share_nothing_after_it(case):
    made = case("E2B")
    first, second = made.trees[3:5]
    assert first.ids.tolist() == second.ids.tolist()
    layout = make_layout(made.model, 10_000)
    alone = plan_batch([first, first], layout).tree_tokens
    assert alone == len(first.ids) - 1
    assert plan_batch([first, second], layout).tree_tokens == 2 * alone - first.media[0].start


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("budget", [40, 100])
def test_tower_adapters_get_exact_gradients_across_cuts_and_carried_keys(case, size, budget):
    made = case(size, adapted=True)
    (plan,) = check(made, budget=budget, recomputed=99)
    assert any(each.scoring is None and each.media for each in plan.passes)
    towers = {name: gradient for name, gradient in made.expected[1].items() if "language_model" not in name}
    assert len(towers) >= 6
    assert all(gradient.any() for gradient in towers.values())
    cut = {plan.items[n].kind for each in plan.passes for n, _, a, b in each.media if b - a < plan.items[n].length}
    assert ("image" in cut) == (size == "E2B")


@pytest.mark.parametrize("size", SIZES)
def test_ranks_share_the_work_and_decode_only_their_own_items(case, size):
    plans = check(case(size, adapted=True), budget=120, ranks=3, lockstep=True)
    everything = {number for plan in plans for number in plan.inputs}
    assert all(len(plan.inputs) < len(everything) for plan in plans)


def test_cuts_that_repeat_their_ancestors_change_nothing(case):
    made = case("12B", adapted=True)
    check(made, budget=max(step.length for tree in made.trees for step in tree.steps), carry=False)


def test_a_frozen_tower_sees_each_distinct_item_once(case):
    made, seen = case("E2B"), Counter()
    hooks = [
        tower_modules(made.model.model, kind)[0].register_forward_pre_hook(
            lambda _, args, named, kind=kind: seen.update({kind: len(args[0] if args else named["pixel_values"])}),
            with_kwargs=True,
        )
        for kind in MODULES
    ]
    check(made, budget=50)
    for hook in hooks:
        hook.remove()
    assert seen == {"image": 5, "audio": 3}
    assert sum(len(runs) for tree in made.trees for runs in tree.step_media()) == 16


@pytest.mark.parametrize("size", SIZES)
def test_four_bits_leave_the_towers_whole_and_equal_the_unpacked_weights(case, size):
    made = case(size, quantize=True)
    check(made, budget=200)
    packed = [name for name, weight in made.model.named_parameters() if is_quantized(weight)]
    assert packed
    assert all("language_model.layers" in name for name in packed)


@pytest.mark.parametrize("size", ["E2B", "12B"])
@pytest.mark.parametrize("towers", [torch.float32, torch.bfloat16])
def test_features_of_any_precision_merge_into_a_bf16_decoder(case, checkpoint, size, towers, tmp_path):
    made = case(size)
    save_adapter(made.model, tmp_path)
    narrow = load_plain(checkpoint(size), dtype=torch.bfloat16)
    for kind in MODULES:
        for module in tower_modules(narrow, kind):
            module.to(towers)
    narrow = PeftModel.from_pretrained(narrow, tmp_path, is_trainable=True)
    loss, found, _ = ours(SimpleNamespace(**vars(made) | {"model": narrow}))
    assert loss == pytest.approx(made.expected[0], rel=0.02)
    assert all(gradient.isfinite().all() for gradient in found.values())


@pytest.mark.parametrize("size", ["E2B", "31B"])
def test_the_faster_bf16_vision_tower_is_as_close_to_fp32_as_the_plain_one(case, checkpoint, size):
    made, narrow = case(size), load_plain(checkpoint(size), dtype=torch.bfloat16)
    plan = plan_batch(made.trees, Layout({}, 10_000))
    item = next(item for item in plan.items.values() if item.kind == "image")
    inputs = batched("image", [made.processor.input_of(item)] * 2)

    def features(model):
        return torch.cat(model.model.get_image_features(**inputs, return_dict=True).pooler_output).float()

    exact, plain = features(made.model.model), features(narrow.requires_grad_(False))
    with ExitStack() as undo:
        swap_forwards(tower_forwards(narrow, plan, undo), undo)
        fast = features(narrow)
    assert 0 < (fast - plain).norm() < 2 * (plain - exact).norm()
    assert (fast - exact).norm() < 1.5 * (plain - exact).norm()
    assert torch.equal(features(narrow), plain)
