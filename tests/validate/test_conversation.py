import json

import pytest

from gemma4_ft import FormatOptions, render, validate_data
from gemma4_ft.errors import UsageError
from gemma4_ft.format.control import SPELLINGS, TURN_END
from gemma4_ft.pipeline.inspection import Inspector
from tests.validate.records import call, chat, codes, episode, findings, model, tool, user

SYSTEM = {"role": "system", "content": "Be brief."}


def test_clean_records_give_no_finding():
    assert codes(chat("Is 1 < 2 in <b>HTML</b>?")) == codes(episode()) == []


@pytest.mark.parametrize("spelling", SPELLINGS.values())
def test_every_control_token_is_noticed(spelling):
    assert codes(chat(f"What is {spelling}?")) == ["control-text-in-input"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [{"role": "system", "content": "a <turn|>"}, *chat()["messages"]]},
        episode(result='a <|"|> b'),
        episode(declared=tool({"probe": {"type": "string", "description": "a <tool|>"}})),
    ],
)
def test_spelling_in_input_is_a_warning(record):
    assert [(each.code, each.severity) for each in findings(record)] == [("control-text-in-input", "warning")]


def test_spelling_in_a_key_of_a_result_and_in_the_system_option_is_noticed():
    assert codes(episode(result='{"<bos>": 1}'), results="objects") == ["control-text-in-input"]
    assert codes(chat(), system="Write <turn|>.") == ["control-text-in-input"]


def test_a_system_option_that_is_not_unicode_is_refused():
    with pytest.raises(UsageError, match="--system"):
        codes(chat(), system="caf\udce9")


@pytest.mark.parametrize(
    "record",
    [
        chat(answer="With <turn|>."),
        {"messages": [user("?"), model("Yes.", reasoning_content="a <turn|> b")]},
        episode({"probe": 'a <|"|> b'}),
        episode({"probe": {"<bos>": 1}}, tool({"probe": {}})),
        episode(name="a<eos>"),
    ],
)
def test_spelling_by_the_model_is_an_error_unless_literal(record):
    assert [each.code for each in findings(record) if each.severity == "error"] == ["control-text-in-output"]
    assert "control-text-in-output" not in codes(record, control_text="literal")


def test_spelled_tokens_are_counted_and_never_become_control_ids():
    record, options = chat("a <turn|> b", "c <turn|> d"), FormatOptions(control_text="literal")
    inspector = Inspector([record], "tiny", options)
    [step] = inspector.record().steps
    assert list(memoryview(b"".join(step.ids)).cast("i")).count(inspector.job.tokenizer.control_ids[TURN_END]) == 2
    assert validate_data([record], options=options).counts["control-token spellings kept as text"] == 2


def test_text_beside_a_call_is_flagged_and_turns_balance():
    record = episode(text="One moment.")
    assert codes(record) == ["text-beside-call"]
    assert codes(record, call_text="drop") == []
    prompt = render(record, "tiny")[-1].prompt
    assert prompt.count("<|turn>") == prompt.count("<turn|>")


def test_an_undeclared_tool_names_the_option_that_declares_it(tmp_path):
    record = {"messages": episode()["messages"]}
    [finding] = findings(record)
    assert finding.code == "undeclared-tool" and "--tools" in finding.remedy
    (tmp_path / "tools.json").write_text(json.dumps([tool()]))
    assert codes(record, tools=str(tmp_path / "tools.json")) == []


def test_a_structured_result_is_flagged_until_a_form_is_chosen():
    step = call({"probe": "top"}, text="Yes.", tool_responses=[{"name": "kiln", "response": {"celsius": 240}}])
    record = {"messages": [user("Hot?"), step], "tools": [tool()]}
    assert codes(record) == ["structured-result"]
    assert codes(record, results="strings") == codes(record, results="objects") == []


@pytest.mark.parametrize(
    ("messages", "code"),
    [
        ([user("?"), model("No.</think>", reasoning_content="Hm.")], "stray-think-tag"),
        ([user("?"), model("Write <think> first.")], "stray-think-tag"),
        ([user("?"), model("Gemma 3 ends with <end_of_turn>")], "foreign-token"),
        ([user("<|im_start|>user ?"), model("No.")], "foreign-token"),
        ([user("?"), model("No."), SYSTEM, user("?"), model("No.")], "late-system-message"),
        ([SYSTEM, model("Hello.")], "no-user-message"),
        ([user("?"), user("Well?"), model("No.")], "consecutive-user-messages"),
        ([user("?"), model("No.", reasoning_content="Hm.", weight=0), user("?"), model("No.")], "thought-dropped"),
        ([user("?"), model("No.", thought_summary="I thought.")], "summary-unused"),
    ],
)
def test_odd_conversations_get_their_warning(messages, code):
    assert [(each.code, each.severity) for each in findings({"messages": messages})] == [(code, "warning")]


def test_an_untrained_greeting_is_no_fault():
    assert codes({"messages": [model("Hello.", weight=0), *chat()["messages"]]}) == []


@pytest.mark.parametrize("preserve", [False, True])
def test_a_thought_is_reported_as_dropped_exactly_when_no_step_holds_it(preserve):
    record = episode()
    record["messages"][1]["reasoning_content"] = "Ask the probe."
    record["messages"] += chat()["messages"]
    options = {"last_turn_only": True, "preserve_thinking": preserve}
    held = any("Ask the probe." in "".join(step) for step in render(record, "tiny", FormatOptions(**options)))
    assert held == preserve
    assert codes(record, **options) == ([] if held else ["thought-dropped"])


def test_the_shared_cases_give_their_outcomes(shared):
    for case in map(json.loads, (shared / "cases" / "cases.jsonl").read_text("utf-8").splitlines()):
        summary = validate_data([case["record"]])
        outcome = "dropped" if summary.statuses["dropped"] else "error" if summary.errors else "warning"
        if "outcome" in case:
            assert summary.codes and outcome == case["outcome"], case["name"]
        else:
            assert set(summary.codes) <= {"structured-result", "repaired-schema"}, case["name"]
