import pytest

from gemma4_ft.conversation import Model, User
from gemma4_ft.errors import UsageError
from gemma4_ft.read import FILTERED, ReadOptions, unused_scores

ROW = {"question": "Hi", "answer": "Hello"}


@pytest.mark.parametrize(
    ("condition", "kept", "left"),
    [
        ("reward>=1", {"reward": 1.0}, {"reward": 0.99}),
        ("reward > 9", {"Reward": "10"}, {"Reward": ""}),
        ("info.ok=true", {"info": {"ok": True}}, {"info": None}),
        ("split=='train'", {"split": "train"}, {"split": "test"}),
        ("scores.1!=0", {"scores": [0, 2]}, {"scores": [2, 0]}),
    ],
)
def test_where_selects_rows(codes, condition, kept, left):
    assert codes(ROW | kept, where=(condition,)) == []
    assert codes(ROW | left, where=(condition,)) == [FILTERED.name]


def test_where_on_a_misspelled_column_says_so(outcome):
    (finding,) = outcome(ROW | {"reward": 1}, where=("rewrad>=1",))[1].findings
    assert finding.code == "where-not-applicable"
    assert "Did you mean 'reward'?" in finding.message


@pytest.mark.parametrize("options", [{"where": ("reward",)}, {"where": ("reward=>1",)}, {"map": {"promt": "x"}}])
def test_wrong_options_are_refused_before_any_record(options):
    with pytest.raises(UsageError):
        ReadOptions(**options)


@pytest.mark.parametrize(("label", "expected"), [(False, ["labelled-bad"]), ("FALSE", ["labelled-bad"]), ("0", [])])
def test_only_a_false_label_drops_a_row(codes, label, expected):
    assert codes(ROW | {"label": label}) == expected


def test_scores_are_unused_until_a_condition_names_them():
    row = ROW | {"reward": "0.5", "judge_score": 3, "task_id": 7, "label": "2"}
    assert unused_scores(row, ReadOptions()) == {"reward": 0.5, "judge_score": 3}
    assert unused_scores(row, ReadOptions(where=("Reward>0",))) == {"judge_score": 3}


def test_a_mapping_outranks_the_usual_names(read):
    row = {"prompt": "unused", "input": "unused", "answer": "Hi", "deep": {"text": "Hello"}, "why": "Hm."}
    conversation = read(row, map={"user": "answer", "assistant": "deep.text", "thought": "why"})
    assert conversation.messages == [User("Hi"), Model("Hello", "Hm.")]


def test_a_mapped_column_that_is_missing_is_an_error(codes):
    assert codes(ROW, map={"prompt": "Frage"}) == ["missing-column"]


def test_one_condition_needs_no_tuple(codes):
    assert [codes({"q": "Hi", "a": "Hello", "reward": n}, where="reward>=1") for n in (0, 1)] == [["filtered"], []]


@pytest.mark.parametrize(
    ("column", "failed", "fine"),
    [
        ("reward", "0.0", 0.01),
        ("Reward", -1, -0.5),
        ("resolved", False, True),
        ("is_correct", "FALSE", "TRUE"),
        ("success", 0, 1),
        ("feedback", "thumbs-down", "thumbs-up"),
        ("feedback", {"rating": -1}, {"rating": 1}),
        ("rating", "\U0001f44e", 0),
        ("thumbsDown", True, False),
        ("metadata", {"resolved": False}, {"resolved": True}),
    ],
)
def test_a_record_that_says_it_failed_is_dropped_unless_an_option_names_the_column(codes, column, failed, fine):
    assert codes(ROW | {column: failed}) == ["failed-episode"]
    assert codes(ROW | {column: fine}) == []
    assert codes(ROW | {column: failed}, ignore=(column,)) == []
    assert codes(ROW | {column: failed}, where=(f"{column}!=other",)) == []


def test_an_answer_with_a_thumbs_down_is_only_context(read):
    exchanges = [
        [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "rating": n}] for n in (-1, 1)
    ]
    assert [step.trained for step in read([*exchanges[0], *exchanges[1]]).steps] == [False, True]
