"""What is trained, written out: trained text stands in «…»."""

import json
import shutil
from itertools import groupby

import pytest

from gemma4_ft import FormatOptions, InvalidData, convert_data, render
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.format.control import SPELLINGS, mark, spell
from tests.support.conversations import trees_of

Q, EMPTY = '<|"|>', "<|channel>thought\n<channel|>"
CALL = f"<|tool_call>call:tide{{port:{Q}Oban{Q}}}<tool_call|>"
RESULT = f"response:tide{{value:{Q}14:05{Q}}}<tool_response|>"
ASK = "<bos><|turn>user\nTide?<turn|>\n<|turn>model\n"


def user(text="Tide?", **extra):
    return {"role": "user", "content": text, **extra}


def model(text="At 14:05.", thought=None, calls=0, **extra):
    call = {"function": {"name": "tide", "arguments": {"port": "Oban"}}}
    return {"role": "assistant", "content": text, "reasoning_content": thought, "tool_calls": [call] * calls, **extra}


def result(text="14:05"):
    return {"role": "tool", "content": text}


def rows(*messages, checkpoint="tiny", **options):
    (tree,), tokenizer = (
        trees_of([{"messages": list(messages)}], checkpoint, **options),
        Checkpoint(checkpoint).tokenizer,
    )
    return [
        "".join(
            ("«{}»" if trained else "{}").format(spell(tokenizer.decode(int(token) for token, _ in run)))
            for trained, run in groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != -100)
        )
        for ids, labels, _ in tree.rows()
    ]


def test_every_answer_is_trained_with_its_stop_token():
    assert rows(user(), model("A"), user("And?"), model("B")) == [
        f"{ASK}«A<turn|>»\n<|turn>user\nAnd?<turn|>\n<|turn>model\n«B<turn|>»"
    ]


def test_a_call_and_its_headerless_answer_are_trained_and_the_result_is_not():
    assert rows(user(), model("", calls=1), result(), model()) == [
        f"{ASK}«{CALL}<|tool_response>»{RESULT}«At 14:05.<turn|>»"
    ]


def test_only_the_first_opener_after_calls_is_trained():
    assert rows(user(), model("", calls=2), result(), result(), model()) == [
        f"{ASK}«{CALL}{CALL}<|tool_response>»{RESULT}<|tool_response>{RESULT}«At 14:05.<turn|>»"
    ]


def test_there_is_one_bos_whatever_the_tokenizer_would_add(tmp_path):
    from tokenizers import Tokenizer, processors

    shutil.copytree(Checkpoint("tiny").folder, tmp_path / "base")
    library = Tokenizer.from_file(str(tmp_path / "base" / "tokenizer.json"))
    library.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    library.save(str(tmp_path / "base" / "tokenizer.json"))
    (tmp_path / "base" / "tokenizer_config.json").write_text(json.dumps({"add_bos_token": True}))
    long_word = "x" * 80
    assert rows(user(), model(long_word), checkpoint=tmp_path / "base") == [f"{ASK}«{long_word}<turn|>»"]
    assert rows(user(), model(long_word)) == [f"{ASK}«{long_word}<turn|>»"]


def test_the_empty_channel_opens_only_the_turn_being_generated():
    assert rows(user(), model(f"{EMPTY}A"), user("And?"), model("B"), empty_thought="always") == [
        f"{ASK}{EMPTY}«A<turn|>»",
        f"{ASK}A<turn|>\n<|turn>user\nAnd?<turn|>\n<|turn>model\n{EMPTY}«B<turn|>»",
    ]


def test_thoughts_are_trained_once_with_one_opener_and_one_closer():
    start = "<bos><|turn>system\n<|think|>\n<turn|>\n<|turn>user\nTide?<turn|>\n<|turn>model\n"
    messages = user(), model("", "Look.", calls=1), result(), model("A", "Seen."), user("And?"), model("B")
    assert rows(*messages) == [
        f"{start}«<|channel>thought\nLook.\n<channel|>{CALL}<|tool_response>»{RESULT}"
        "<|channel>thought\n«Seen.\n<channel|>A<turn|>»",
        f"{start}{CALL}<|tool_response>{RESULT}A<turn|>\n<|turn>user\nAnd?<turn|>\n<|turn>model\n{EMPTY}«B<turn|>»",
    ]


def test_thoughts_that_are_lost_are_counted(tmp_path):
    data = [{"messages": [user(), model("A", "One."), user(), model("B", "Two.")]}]
    assert convert_data(data, tmp_path / "a", "tiny", "text").counts["thoughts of earlier turns lost"] == 1
    assert convert_data(data, tmp_path / "b", "tiny", options=FormatOptions("off")).counts["thoughts removed"] == 2


def test_input_is_trained_once_in_the_first_kept_step_that_holds_it():
    system = {"role": "system", "content": "Rules."}
    messages = system, user(), model("", calls=1, weight=0), result(), model("A"), user("And?"), model("B")
    assert rows(*messages, train_on="system,user,result", empty_thought="always") == [
        "<bos><|turn>system\n«Rules.<turn|>»\n<|turn>user\n«Tide?<turn|>»\n<|turn>model\n"
        f"{CALL}<|tool_response>«{RESULT}»A<turn|>\n<|turn>user\n«And?<turn|>»\n<|turn>model\n{EMPTY}B<turn|>"
    ]


def test_input_that_is_rendered_again_is_not_trained_again():
    messages = user(), model("", "Look.", calls=1), result(), model("A"), user("And?", weight=0), model("B")
    first, second = rows(*messages, train_on="user,result,answer")
    assert (first.count("«"), f"«{RESULT}»" in first) == (3, True)
    assert second.count("«") == 1


def test_text_beside_a_call_is_answer_and_the_stop_token_goes_with_the_call():
    assert rows(user(), model("Wait.", calls=1), train_on="call") == [f"{ASK}Wait.«{CALL}<|tool_response>»"]
    assert rows(user(), model("Wait.", calls=1), call_text="drop") == [f"{ASK}«{CALL}<|tool_response>»"]


def test_last_turn_only_trains_the_steps_after_the_last_user_message():
    (row,) = rows(user(), model("A"), user(), model("", calls=1), result(), model("B"), last_turn_only=True)
    assert [part.partition("»")[0] for part in row.split("«")[1:]] == [f"{CALL}<|tool_response>", "B<turn|>"]


def test_the_system_option_stands_before_the_system_prompt():
    own = {"role": "system", "content": "Rules."}
    assert "system\nBe brief.\n\nRules.<turn|>" in rows(own, user(), model(), system="Be brief.")[0]
    assert "system\nBe brief.<turn|>" in rows(user(), model(), system="Be brief.")[0]


def test_results_convert_between_json_strings_and_objects():
    as_text = user(), model("", calls=1), result('{"é": 1}'), model()
    native = user(), model("", calls=1, tool_responses=[{"name": "tide", "response": {"é": 1}}]), model()
    assert rows(*as_text) != rows(*native)
    assert rows(*as_text, results="objects") == rows(*native)
    assert rows(*native, results="strings") == rows(*as_text)


@pytest.mark.parametrize("name", ["tiny", "E2B"])
def test_control_spelling_in_data_never_becomes_a_control_id(request, name):
    checkpoint = Checkpoint(name if name == "tiny" else request.getfixturevalue("hub")[name])
    spelled, controls = "".join(SPELLINGS.values()), set(checkpoint.tokenizer.control_ids.values())

    def control_ids(text):
        tool = {
            "name": "tide",
            "description": text,
            "parameters": {"type": "object", "properties": {text: {"type": "string"}}},
        }
        messages = [
            {"role": "system", "content": text},
            user(text),
            model("", calls=1),
            result(text),
            model(f"So {text}"),
        ]
        (tree,) = trees_of([{"messages": messages, "tools": [tool]}], checkpoint, control_text="literal")
        return [token for token in tree.ids.tolist() if token in controls]

    assert control_ids(spelled) == control_ids("plain")


def test_the_marks_that_stand_for_control_tokens_cannot_come_from_data():
    with pytest.raises(InvalidData):
        render({"messages": [user("".join(SPELLINGS)), model()]}, "tiny")


def test_nothing_is_cut_and_a_dataset_with_nothing_left_fails(tmp_path):
    data = [{"messages": [user(), model("A"), user("x" * 500), model("B")]}]
    with pytest.raises(InvalidData, match=r"1 of its steps exceed 100 tokens; the longest needs 5\d\d"):
        convert_data(data, tmp_path / "out", "tiny", options=FormatOptions(max_length=100))
    summary = convert_data(data, tmp_path / "out", "tiny", options=FormatOptions(max_length=100, overlong="drop"))
    assert (summary.counts["steps"], summary.counts["over-long steps dropped"]) == (1, 1)
    with pytest.raises(InvalidData, match="None of the 1 records"):
        convert_data(data, tmp_path / "none", "tiny", options=FormatOptions(max_length=5, overlong="drop"))


def test_a_tree_is_linear_in_its_conversation():
    def size(turns):
        messages = [user(), model("", "Look.", calls=1), result(), model("A", "Seen.")] * turns
        return len(trees_of([{"messages": messages}], "tiny")[0].ids)

    assert size(200) < 10.5 * size(20)


def test_a_step_of_exactly_max_length_is_kept():
    messages = user(), model("A"), user("And?"), model("B")
    length = len(
        Checkpoint("tiny").tokenizer.ids(mark(f"{ASK}A<turn|>\n<|turn>user\nAnd?<turn|>\n<|turn>model\nB<turn|>"))
    )
    assert rows(*messages, max_length=length, overlong="drop") == rows(*messages)
    assert rows(*messages, max_length=length - 1, overlong="drop") == [f"{ASK}«A<turn|>»"]
