import json

import pytest

from gemma4_ft import validate_data
from gemma4_ft.conversation import Call, Model, Result, System, User

ASK = {"role": "user", "content": "Weigh and measure it."}
DONE = {"role": "assistant", "content": "Done."}


def calling(*calls, **more):
    listed = [{"id": key, "function": {"name": name, "arguments": {}}} for key, name in calls]
    return {"role": "assistant", "tool_calls": listed, **more}


def result(content, **link):
    return {"role": "tool", "content": content, **link}


def with_arguments(arguments):
    return [ASK, {"role": "assistant", "tool_calls": [{"function": {"name": "weigh", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    ("ids", "results"),
    [
        (("a", "b"), [result("1", tool_call_id="a"), result("2", tool_call_id="b")]),
        (("a", "a"), [result("1", tool_call_id="a"), result("2", tool_call_id="a")]),
        ((None, None), [result("1"), result("2")]),
        ((None, None), [result("1", name="weigh"), result("2", name="measure")]),
        (("a", "b"), [result('["1", "2"]')]),
        (("a", "b"), [result('[{"name": "weigh", "content": "1"}, {"name": "measure", "content": "2"}]')]),
        (("a", "b"), [result([{"type": "text", "text": "1"}, {"type": "text", "text": "2"}])]),
    ],
)
def test_results_find_their_calls(read, ids, results):
    step = read([ASK, calling(*zip(ids, ("weigh", "measure"), strict=True)), *results, DONE]).steps[0]
    assert step.results == [Result("weigh", "1"), Result("measure", "2")]


def test_results_keep_the_order_of_the_data(read):
    results = [result(" 2\n", tool_call_id="b"), result("1", tool_call_id="a")]
    step = read([ASK, calling(("a", "weigh"), ("b", "measure")), *results, DONE]).steps[0]
    assert step.results == [Result("measure", " 2\n"), Result("weigh", "1")]


def test_a_list_that_answers_one_call_stays_whole(read):
    assert read([ASK, calling(("a", "weigh")), result("[1]"), DONE]).steps[0].results == [Result("weigh", "[1]")]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([ASK, result("1"), DONE], ["result-without-call"]),
        ([ASK, calling(("a", "weigh")), result("1"), result("2"), DONE], ["result-without-call"]),
        (
            [ASK, calling(("a", "weigh")), result("1", tool_call_id="z"), DONE],
            ["result-without-call", "call-without-result"],
        ),
        ([ASK, calling(("a", "weigh"), ("b", "measure")), result("1"), DONE], ["call-without-result"]),
        ([ASK, calling(("a", "weigh"))], []),
        ([ASK, calling(("a", "weigh")), result("1")], []),
        ([ASK], ["no-answer"]),
        ([], ["no-answer"]),
        ([ASK, {"role": "assistant", "content": "<think>Hm.</think>"}], ["empty-answer"]),
        ([ASK, {"role": "assistant", "content": "<think>Hm."}], ["unclosed-thought"]),
        ([{"role": "user", "content": " "}, DONE], ["empty-question"]),
        ([ASK, {**DONE, "weight": 0}, DONE], ["mixed-weights"]),
        ([ASK, {**DONE, "weight": 0.5}], ["weight-ignored"]),
    ],
)
def test_faults_of_order_have_their_codes(codes, messages, expected):
    assert codes({"messages": messages}) == expected


def test_every_fault_of_a_record_is_found_in_one_pass(codes):
    messages = [{"role": "narrator", "content": "x"}, *with_arguments("{"), ASK, {"role": "assistant", "content": ""}]
    assert codes(messages) == ["unknown-role", "bad-arguments", "call-without-result", "empty-answer"]


def test_an_unanswered_ending_is_removed_with_a_warning(read):
    assert read([ASK, DONE, ASK], "unanswered-message").messages == [User(ASK["content"]), Model("Done.")]


def test_system_messages_stay_where_and_as_they_are(read):
    messages = [{"role": "system", "content": ""}, ASK, {"role": "developer", "content": "Late."}, DONE]
    assert read(messages).messages == [System(""), User(ASK["content"]), System("Late."), Model("Done.")]


@pytest.mark.parametrize(
    "flag", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": "false"}, {"masked": True}]
)
def test_synonyms_of_weight_switch_a_message_off(read, flag):
    assert [step.trained for step in read([ASK, {**DONE, **flag}, ASK, DONE]).steps] == [False, True]


def test_googles_shape_is_a_call_and_then_an_answer(read):
    message = calling((None, "weigh"), content="4 g.", reasoning="Scale.", thought_summary="Weighed.")
    message["tool_responses"] = [{"name": "weigh", "response": {"g": 4}}]
    called = {"thought": "Scale.", "calls": [Call("weigh")], "results": [Result("weigh", {"g": 4})]}
    assert read([ASK, message]).steps == [Model(**called), Model("4 g.", summary="Weighed.")]
    del message["thought_summary"]
    assert read([ASK, message, DONE]).steps == [Model("4 g.", **called), Model("Done.")]


@pytest.mark.parametrize("content", ["<think>\n Why.\n</think>\n\nSo.", "<|channel>thought\nWhy.\n<channel|>So."])
def test_an_inline_thought_becomes_the_thought(read, content):
    assert read([ASK, {"role": "assistant", "content": content}]).steps == [Model("So.", "Why.")]


def test_a_result_without_a_call_is_an_error_with_its_line(tmp_path):
    rows = [{"messages": [ASK, DONE]}, {"messages": [ASK, DONE, result("1"), DONE]}]
    (path := tmp_path / "data.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    assert [(finding.line, finding.code) for finding in validate_data(path).findings] == [(3, "result-without-call")]


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda value: json.dumps(json.dumps(value))])
def test_arguments_in_a_string_equal_arguments_in_an_object(read, spell):
    arguments = {"unit": "g", "tare": None, "serial": 2**70 + 1, "scale": 1.0, "tiny": 1e-7, "on": True}
    read_back = read(with_arguments(spell(arguments))).steps[0].calls[0].arguments
    assert repr(read_back) == repr(arguments)


@pytest.mark.parametrize("arguments", ['{"unit": "g', "[1]", "grams", 7])
def test_arguments_that_are_no_object_give_a_located_error(outcome, arguments):
    (finding,) = outcome(with_arguments(arguments))[1].findings
    assert (finding.code, finding.severity) == ("bad-arguments", "error")
    assert finding.message.startswith("Message 2 calls weigh")


def test_results_answer_calls_that_share_an_id_in_order_though_another_call_waits_before_them(read):
    calls = calling(("a", "sound"), ("b", "weigh"), ("b", "measure"))
    results = [result("1", tool_call_id="b"), result("2", tool_call_id="b"), result("3", tool_call_id="a")]
    step = read([ASK, calls, *results, DONE]).steps[0]
    assert step.results == [Result("weigh", "1"), Result("measure", "2"), Result("sound", "3")]
