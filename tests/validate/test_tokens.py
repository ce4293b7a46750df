import json

import pytest

from gemma4_ft import FormatOptions, convert_data, validate_data
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.format.control import mark
from tests.validate.records import chat, episode, model, user, write

ASK = "<bos><|turn>user\nHot?<turn|>\n<|turn>model\n"
THINK = "<bos><|turn>system\n<|think|>\n<turn|>\n" + ASK.removeprefix("<bos>")
CALL, RESULT = "<|tool_call>call:kiln{}<tool_call|>", "response:kiln{value:240}<tool_response|>"
EMPTY = "<|channel>thought\n<channel|>"
AGAIN = "\n<|turn>user\nNow?<turn|>\n<|turn>model\n"


@pytest.fixture(scope="module")
def row():
    """Tokenise text in which the trained parts stand between stars."""
    tokenizer = Checkpoint("tiny").tokenizer

    def build(text):
        parts = [tokenizer.ids(mark(part)) for part in text.split("*")]
        labels = [number if at % 2 else -100 for at, part in enumerate(parts) for number in part]
        return {"input_ids": [number for part in parts for number in part], "labels": labels}

    return build


def audit(record, **options):
    return [finding.code for finding in validate_data([record], "tiny", FormatOptions(**options)).findings]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{ASK}*Yes.<turn|>*\n", []),
        (f"<pad>{ASK}*Yes.<turn|>\n*<pad><pad>", []),
        (f"{ASK}*Yes.<turn|>*\n" * 2, []),
        (f"{ASK}*{CALL}{CALL}<|tool_response>*{RESULT}<|tool_response>{RESULT}*Yes.<turn|>*", []),
        (f"{THINK}{EMPTY}*Yes.<turn|>*", []),
        (f"{ASK}*{CALL}<|tool_response>{RESULT}Yes.<turn|>*", ["trained-tool-result"]),
        (f"{ASK}*{CALL}<|tool_response>*{RESULT}*<|tool_response>*{RESULT}*Yes.<turn|>*", ["trained-tool-result"]),
        (f"{ASK}*Yes.*<turn|>\n", ["untrained-stop"]),
        (f"{ASK}*Yes, it is*", ["untrained-stop"]),
        (f"{ASK}*Yes.<eos>*", ["untrained-stop"]),
        (f"{ASK}*{CALL}*<|tool_response>{RESULT}*Yes.<turn|>*", ["untrained-stop"]),
        (f"{ASK}*{CALL}<turn|>*", ["untrained-stop"]),
        (f"{THINK}*{EMPTY}Yes.<turn|>*", ["trained-empty-channel"]),
        (f"{THINK}*Yes.<turn|>*", ["missing-empty-channel"]),
        (f"{ASK}{EMPTY}*Yes.<turn|>*", ["unserved-channel"]),
        (f"{THINK}*<|channel>thought\nHm.\n<channel|>Yes.<turn|>*{AGAIN}{EMPTY}*No.<turn|>*", ["unserved-channel"]),
        (f"{ASK.removeprefix('<bos>')}*Yes.<turn|>*", ["tokens-without-bos"]),
        (f"<bos>{ASK}*Yes.<turn|>*", ["tokens-with-extra-bos"]),
        (f"{ASK}Yes.<turn|>", ["tokens-without-labels"]),
        (f"*{ASK}Yes.<turn|>*", ["trained-prompt"]),
        ("<bos>*Plain text.*", ["malformed-tokens"]),
    ],
)
def test_each_fault_of_a_tokenised_row_is_found(row, text, expected):
    assert audit(row(text)) == expected


def test_the_empty_channel_is_demanded_where_the_server_sends_it(row):
    assert audit(row(f"{ASK}*Yes.<turn|>*"), empty_thought="always") == ["missing-empty-channel"]
    assert audit(row(f"{ASK}{EMPTY}*Yes.<turn|>*"), empty_thought="always") == []


def test_labels_of_another_shape_are_named(row):
    good = row(f"{ASK}*Yes.<turn|>*")
    assert audit(good | {"labels": [*good["labels"][1:], -100]}) == ["shifted-labels"]
    for labels in (good["labels"][1:], "text", [None] * len(good["labels"])):
        assert audit(good | {"labels": labels}) == ["malformed-tokens"]


def test_a_mask_serves_as_labels(row):
    bad = row(f"{ASK}*Yes.*<turn|>")
    mask = [int(label != -100) for label in bad["labels"]]
    assert audit({"input_ids": bad["input_ids"], "assistant_masks": mask}) == ["untrained-stop"]


def test_an_audit_asks_for_a_model(row, cli, tmp_path):
    result = cli("validate", write(tmp_path / "a.jsonl", [row(f"{ASK}*Yes.<turn|>*")]))
    assert result.exit_code == 2 and "--model" in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"thinking": "on"},
        {"empty_thought": "always"},
        {"empty_thought": "every-turn"},
        {"preserve_thinking": True},
        {"train_on": "thought"},
        {"train_on": "user"},
        {"train_on": "result,answer"},
        {"train_on": "system,user,result,thought,answer,call"},
        {"train_on": "user,answer", "empty_thought": "always"},
    ],
)
def test_our_own_tokens_are_clean(options, tmp_path):
    thinking = episode(result="1")
    thinking["messages"][1]["reasoning_content"] = "Ask."
    thinking["messages"] += [user("Now?"), model("No.", reasoning_content="Hm.")]
    interrupted = episode(result="2")
    interrupted["messages"][3:] = chat()["messages"]
    rows = [chat(), episode(), episode(result="3", text="Wait."), thinking, interrupted]
    convert_data(rows, tmp_path / "out", "tiny", options=FormatOptions(**options))
    summary = validate_data(tmp_path / "out")
    assert summary.kept and set(summary.codes) <= {"duplicate-record"}, summary.findings


@pytest.mark.parametrize("size", ["E2B", "31B"])
def test_our_tokens_of_real_data_are_clean(size, hub, shared, tmp_path):
    rows = [
        json.loads(line)
        for path in (shared / "workloads").glob("*.jsonl")
        for line in path.read_bytes().splitlines()[:10]
    ]
    convert_data(rows, tmp_path / "out", hub[size], workers=1)
    summary = validate_data(tmp_path / "out", hub[size], workers=1)
    assert summary.kept >= len(rows) and set(summary.codes) <= {"duplicate-record"}, summary.findings
