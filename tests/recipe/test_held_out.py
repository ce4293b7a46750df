"""What is held out depends on the data and the seed alone, and is never trained."""

import random
from collections import Counter

import numpy as np
import pytest

from gemma4_ft import FormatOptions, Gemma4Error, convert_data, plan_recipe, train_recipe
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.sides import held_out_rows
from gemma4_ft.evaluate.cases import load_cases
from gemma4_ft.model.served import open_model
from gemma4_ft.recipe.run_data import load_data
from gemma4_ft.recipe.schema import make_recipe
from tests.support.conversations import chat_record, read_jsonl, records, requests_of, write_jsonl
from tests.support.runs import write_recipe

TINY = Checkpoint("tiny")


@pytest.fixture
def load(tmp_path):
    def load(rows, **settings):
        data = write_jsonl(tmp_path / "data.jsonl", rows) if isinstance(rows, list) else rows
        return load_data(make_recipe({"model": "tiny", "data": str(data), "output": "x", **settings}), TINY)

    return load


def held(data):
    return [number for entry in data.facts()["eval_data"] for number in entry["records"]]


def weights(parts):
    """The summed weight of each completion, read back from the tokens that the trainer gets."""
    found = Counter()
    for tree in (tree for part in parts for tree in part.trees()):
        for step, ids, marks in tree.sequences():
            if marks.any():
                text = TINY.tokenizer.decode(ids[marks > 0].tolist())
                found["".join(filter(str.isascii, text)).replace("thought", "").replace("\n", "")] += step.weight
    return found


def log(conversations, opening=()):
    texts = [[f"{kind}{number}.{turn}" for turn in range(3) for kind in "qa"] for number in range(conversations)]
    return [row for each in texts for row in requests_of(*opening, *each)]


def test_the_requests_of_a_conversation_are_on_one_side_and_each_step_counts_once(load):
    rows = log(30)
    random.Random(0).shuffle(rows)
    data = load(rows, eval_data=0.3)
    train, held_out = weights(data.train), weights(data.held_out)
    assert train + held_out == {f"a{number}.{turn}": 1 for number in range(30) for turn in range(3)}
    assert len(held(data)) == len(held_out) == 3 * len(data.held_out[0].table) > 0


@pytest.mark.parametrize(
    ("conversations", "expected"),
    [
        (["q a", "q a"], {"a": 2}),
        (["q a r b", "q a s c"], {"a": 2, "b": 1, "c": 1}),
        (["q a r b", "q a", "q a s c"], {"a": 1, "b": 1, "c": 1}),
        (["q a r b s c", "q a"], {"a": 1, "b": 1, "c": 1}),
        (["q <think>T</think>a", "q a r <think>U</think>b"], {"Ta": 1, "Ub": 1}),
        (["q a", "q <think>T</think>a r b"], {"a": 1, "Ta": 1, "b": 1}),
    ],
)
def test_only_a_strict_prefix_makes_common_steps_count_once(load, conversations, expected):
    assert weights(load([chat_record(*each.split()) for each in conversations], eval_data=None).train) == expected


@pytest.mark.parametrize(
    ("other", "count"), [({}, 1), ({"weight": 2}, 2), ({"format": {"system": "Be brief."}}, 2)], ids=str
)
def test_sources_are_one_log_only_with_the_same_weight_and_format(tmp_path, other, count):
    short, long = (write_jsonl(tmp_path / f"{texts}.jsonl", [chat_record(*texts)]) for texts in ("qa", "qarb"))
    sources = [{"path": str(short)}, {"path": str(long), **other}]
    data = load_data(make_recipe({"model": "tiny", "data": sources, "eval_data": None, "output": "x"}), TINY)
    assert weights(data.train) == {"a": count, "b": 1}


def test_a_step_that_the_prefix_switches_off_is_trained_in_the_longer_record(load):
    rows = [chat_record(*"qarb"), chat_record(*"qarbsc")]
    rows[0]["messages"][1]["weight"] = 0
    assert weights(load(rows, eval_data=None).train) == {"a": 1, "b": 1, "c": 1}


def test_all_answers_to_one_question_are_on_one_side(load):
    rows = [chat_record(f"question {number // 12}", f"answer {number}") for number in range(96)]
    assert set(Counter(number // 12 for number in held(load(rows, eval_data=0.4))).values()) == {12}


def test_the_side_depends_on_neither_format_nor_order_nor_later_rows_but_on_the_seed(load, tmp_path):
    rows = records(80, seed=3, turns=2)
    first = held(load(rows, eval_data=0.25))
    options = {"system": "Be brief.", "thinking": "off", "empty_thought": "always", "call_text": "drop"}
    assert held(load(rows, eval_data=0.25, format=options)) == first
    assert sorted(79 - number for number in held(load(rows[::-1], eval_data=0.25))) == first
    assert held(load(rows + records(20, seed=4), eval_data=0.25))[: len(first)] == first
    assert held(load(rows, eval_data=0.25, trainer={"data_seed": 0})) != first
    for kind in ("tokens", "tree"):
        convert_data(rows, tmp_path / kind, "tiny", kind, FormatOptions(system="Other."))
        assert held(load(tmp_path / kind, eval_data=0.25)) == first


def test_the_opening_reaches_past_a_greeting_which_is_then_not_scored(load):
    data = load(log(40, opening=("Hi", "Hello")), eval_data=0.25)
    train, held_out = weights(data.train), weights(data.held_out)
    assert "Hello" in train and not train.keys() & held_out.keys()
    per_conversation = Counter(answer.partition(".")[0] for answer in held_out)
    assert 4 <= len(per_conversation) <= 16 and set(per_conversation.values()) == {3}


@pytest.mark.parametrize("others", [0, 40])
def test_data_that_mostly_has_one_prompt_is_split_by_its_answers(load, others):
    rows = [chat_record("Write a poem.", f"poem {number // 2}") for number in range(120)]
    poems = [n // 2 for n in held(load(rows + log(others), eval_data=0.25)) if n < 120]
    assert 6 <= len(set(poems)) <= 24 and len(poems) == 2 * len(set(poems))


def test_held_out_data_without_keys_is_compared_by_its_tokens(load, tmp_path):
    convert_data([chat_record(*"qa"), chat_record(*"rb")], tmp_path / "tokens", "tiny")
    (tmp_path / "tokens" / ".keys").unlink()
    raw = write_jsonl(tmp_path / "raw.jsonl", [chat_record(*"qa"), chat_record(*"sc")])
    assert weights(load(raw, eval_data=str(tmp_path / "tokens")).held_out) == {"b": 1}
    assert weights(load(tmp_path / "tokens", eval_data=str(raw)).held_out) == {"c": 1}


def test_one_long_log_is_no_greeting(load):
    rows = requests_of(*map(str, range(60))) + [chat_record(f"q{number}", "a") for number in range(10)]
    for seed in range(4):
        assert sum(number < 30 for number in held(load(rows, eval_data=0.5, trainer={"seed": seed}))) in (0, 30)


@pytest.mark.parametrize("seed", range(5))
def test_chains_of_openings_and_groups_stay_on_one_side_and_the_share_holds(seed):
    rng = np.random.default_rng(seed)
    openings, groups = rng.integers(1, 9000, (2, 4000), dtype=np.uint64)
    side = held_out_rows(np.repeat(openings, 2), np.full(4000, 2), groups, 0.2, seed)
    assert not set(openings[side]) & set(openings[~side]) and not set(groups[side]) & set(groups[~side])
    assert side.mean() == pytest.approx(0.2, abs=0.04)


def test_eval_group_keeps_rows_together_and_neither_side_is_ever_empty(load):
    rows = [chat_record(f"q{number}", "a") | {"case": number // 4} for number in range(12)]
    assert [len(held(load(rows, eval_data=share, eval_group="case"))) for share in (1e-6, 1 - 1e-6)] == [4, 8]
    with pytest.raises(Gemma4Error, match="too uniform"):
        load(rows[:4], eval_group="case")


@pytest.mark.parametrize("kind", ["raw", "tokens", "tree"])
def test_trained_steps_are_left_out_of_a_file_of_held_out_data_and_counted(tmp_path, kind):
    train = write_jsonl(tmp_path / "seen.jsonl", [chat_record(*"qa"), chat_record(*"rbsc")])
    held_out = write_jsonl(tmp_path / "held.jsonl", [chat_record(*"qatd"), chat_record(*"rb"), chat_record(*"qe")])
    if kind != "raw":
        convert_data(held_out, held_out := tmp_path / kind, "tiny", kind)
    overview = plan_recipe(write_recipe(tmp_path, data=str(train), eval_data=str(held_out)))
    assert weights(overview.held_out) == {"d": 1, "e": 1}
    assert "2 steps that were trained on are left out" in "".join(overview.lines())


def test_what_the_run_before_trained_on_is_left_out_too(cli, tmp_path):
    rows, recipe = [chat_record(f"q{number}", f"a{number}") for number in range(24)], write_recipe(tmp_path)
    write_jsonl(tmp_path / "train.jsonl", rows[:12])
    first = train_recipe(recipe, ["trainer.max_steps=1"])
    overrides = [f"lora.start_from={first.adapter}", "eval_data=0.5", "trainer.max_steps=1"]
    result = cli("train", recipe, *overrides, f"output={tmp_path / 'unscored'}")
    assert (result.exit_code, "no held-out loss" in result.stderr, "Held-out loss" in result.stdout) == (0, True, False)

    write_jsonl(tmp_path / "train.jsonl", rows)
    second = train_recipe(recipe, [*overrides, f"output={tmp_path / 'next'}"])
    (entry,) = second.record["eval_data"]
    unseen = [f"a{number}" for number in entry["records"] if number >= 12]
    assert 0 < entry["conversations"] == len(unseen) < len(entry["records"])
    assert [case.expected.text for case in load_cases(open_model(second)).steps] == unseen


def test_eval_scores_each_step_of_a_held_out_log_once(tmp_path):
    recipe = write_recipe(tmp_path, eval_data=0.3, trainer={"max_steps": 1})
    write_jsonl(tmp_path / "train.jsonl", log(8))
    scored = [case.expected.text for case in load_cases(open_model(train_recipe(recipe))).steps]
    assert sorted(scored) == sorted(weights(plan_recipe(recipe).held_out))


def test_convert_splits_as_the_trainer_does(cli, load, tmp_path):
    rows = [row | {"id": number, "case": number // 8} for number, row in enumerate(log(24, opening=("Hi", "Hello")))]
    data = write_jsonl(tmp_path / "log.jsonl", rows)
    for flags, settings in (
        ([], {}),
        (["--group-by", "case", "--seed", 7], {"eval_group": "case", "trainer": {"seed": 7}}),
    ):
        out = ("-o", tmp_path / "out.jsonl", "--overwrite")
        assert cli("convert", data, "--to", "messages", "--split", 0.3, "--keep", "id", *out, *flags).exit_code == 0
        train, held_out = (
            [row["id"] for row in read_jsonl(tmp_path / name)] for name in ("out.jsonl", "out.eval.jsonl")
        )
        assert held_out == held(load(data, eval_data=0.3, **settings))
        assert sorted(train + held_out) == list(range(len(rows)))
