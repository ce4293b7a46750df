import pytest

from gemma4_ft import Call, Model
from gemma4_ft.evaluate.scoring import judge, share
from gemma4_ft.format.control import mark
from gemma4_ft.generate.replies import read_reply

BOOK = '<|tool_call>call:book{port:<|"|>Oban<|"|>,seats:1}<tool_call|>'
TIDE, STOP = "<|tool_call>call:tide{}<tool_call|>", "<|tool_response>"
THOUGHT = "<|channel>thought\nHm.\n<channel|>"
CALLS, ANSWER = Model(calls=[Call("book", {"port": "Oban", "seats": 1})]), Model("Yes.")
NO_CALL = "right_decision right_tool right_arguments"


def faults(text, expected, thinking=False, opened=False):
    verdict = judge(read_reply(mark(text), thinking, opened), expected)
    return " ".join(name for name, good in verdict._asdict().items() if good is False)


@pytest.mark.parametrize(
    ("text", "expected", "failed"),
    [
        (BOOK + STOP, CALLS, ""),
        ("One moment." + BOOK.replace(":1", ":1.0") + STOP, CALLS, ""),
        (TIDE + BOOK + STOP, Model(calls=[*CALLS.calls, Call("tide")]), ""),
        ("Yes.<turn|>", ANSWER, ""),
        (BOOK, CALLS, "stops"),
        ("Yes. Yes. Yes.", ANSWER, "stops right_decision same_answer"),
        (BOOK.replace("}", "") + STOP, CALLS, f"calls_parse {NO_CALL}"),
        (BOOK.replace('Oban<|"|>', "Oban") + STOP, CALLS, f"calls_parse {NO_CALL}"),
        ("<|tool_call>call:book{a:" + "[" * 5000, CALLS, f"stops calls_parse {NO_CALL}"),
        ("Yes.<turn|>", CALLS, NO_CALL),
        (BOOK + STOP, ANSWER, "right_decision same_answer"),
        (TIDE + STOP, CALLS, "right_tool right_arguments"),
        (BOOK + BOOK + STOP, CALLS, "right_tool right_arguments"),
        (BOOK + STOP, Model(calls=[*CALLS.calls, Call("tide")]), "right_tool right_arguments"),
        (BOOK.replace("Oban", "Wick") + STOP, CALLS, "right_arguments"),
        (BOOK.replace(",seats:1", "") + STOP, CALLS, "right_arguments"),
        (BOOK.replace(":1", ":1,x:2") + STOP, CALLS, "right_arguments"),
        (BOOK.replace(":1", ":true") + STOP, CALLS, "right_arguments"),
        (BOOK.replace(":1", ':<|"|>1<|"|>') + STOP, CALLS, "right_arguments"),
        (THOUGHT + BOOK + STOP, CALLS, "no_stray_channel"),
        ("<|channel>thought\n<channel|>Yes.<turn|>", ANSWER, "no_stray_channel"),
        ("No.<turn|>", ANSWER, "same_answer"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_each_wrong_answer_fails_the_measures_that_it_should(text, expected, failed):
    assert faults(text, expected) == failed


def test_with_thinking_on_only_a_second_channel_is_stray():
    assert faults(THOUGHT + BOOK + STOP, CALLS, thinking=True) == ""
    assert faults("Hm.\n<channel|>" + BOOK + STOP, CALLS, thinking=True, opened=True) == ""
    assert faults(THOUGHT + THOUGHT + BOOK + STOP, CALLS, thinking=True) == "no_stray_channel"
    assert faults(THOUGHT + BOOK + STOP, CALLS, thinking=True, opened=True) == "no_stray_channel"


def test_a_call_inside_an_unclosed_thought_is_no_call():
    assert faults("Hm." + BOOK + STOP, CALLS, thinking=True, opened=True) == f"calls_parse {NO_CALL}"


def test_a_thought_that_never_ends_still_has_a_length():
    assert read_reply("Hm. Hm.", thinking=True, thought_opened=True).thought == "Hm. Hm."


def test_text_that_spells_a_call_is_no_call():
    assert read_reply(BOOK, thinking=False, thought_opened=False).calls == []


def test_the_interval_is_wilsons_and_widens_when_steps_fail_together():
    outcomes = [True] * 80 + [False] * 20
    assert share(enumerate(outcomes))["interval"] == pytest.approx([0.7112, 0.8666], abs=1e-4)
    clustered = share((number // 10, outcome) for number, outcome in enumerate(outcomes))
    assert clustered["interval"] == pytest.approx([0.4902, 0.9433], abs=1e-4)  # that of 8 in 10
    assert share([(0, None)]) == {"count": 0, "of": 0, "share": None, "interval": None}
