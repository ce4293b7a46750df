import random
from dataclasses import replace

import pytest

from gemma4_ft import Call, Model, parse_completion, parse_text, read_conversations, render
from gemma4_ft.findings import RecordStopped
from gemma4_ft.format.control import SPELLINGS
from gemma4_ft.format.gemma3 import render_gemma3
from gemma4_ft.format.options import FormatOptions
from gemma4_ft.format.render import Style, render_whole, text_of
from tests.support.conversations import records


def texts(count):
    for number, conversation in enumerate(read_conversations(records(count, seed=1))):
        style = Style.of(conversation, FormatOptions(preserve_thinking=bool(number % 2)), True)
        style = replace(style, every_turn=style.empty_thought and number % 3 == 0)
        yield style, text_of(render_whole(conversation, style))


def test_parsed_text_renders_to_the_same_text():
    for style, text in texts(600):
        assert text_of(render_whole(parse_text(text), style)) == text


def test_each_completion_parses_to_its_thought_text_and_calls():
    rows = records(300, seed=2)
    for row, conversation in zip(rows, read_conversations(rows), strict=True):
        expected = [Model(step.text.strip(), step.thought, step.calls) for step in conversation.steps if step.trained]
        assert [parse_completion(step.completion, step.prompt) for step in render(row, "tiny")] == expected


def test_null_is_written_and_read_at_any_depth():
    arguments = {"a": None, "b": [None, {"c": None}]}
    call = {"function": {"name": "keep", "arguments": arguments}}
    (step,) = render(
        {"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]}, "tiny"
    )
    assert step.completion == "<|tool_call>call:keep{a:null,b:[null,{c:null}]}<tool_call|><|tool_response>"
    assert parse_completion(step.completion).calls == [Call("keep", arguments)]


def test_mutated_text_is_parsed_or_refused():
    rng, refused = random.Random(0), 0
    inserts = [*SPELLINGS.values(), "{", "}", "[", "]", ":", ",", '"', "", "[" * 500, "9" * 5000, "type:3,"]
    for _, text in texts(300):
        for _ in range(10):
            at = rng.randrange(len(text))
            try:
                parse_text(text[:at] + rng.choice(inserts) + text[at + rng.choice([0, 1, 9, 10**6]) :])
            except RecordStopped:
                refused += 1
    assert 1000 < refused < 3000


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("<|turn>user\nHi\n<|turn>model\nYes<turn|>", "unbalanced-turn"),
        ("<|turn>user\nHi<turn|>\n<|turn>model\nYes", "unbalanced-turn"),
        ("<s><|turn>user\nHi<turn|>", "wrong-bos"),
        ("<|turn>user\nHi<end_of_turn>", "gemma3-token"),
        ('<|turn>model\n<|tool_call>call:a{b:"c"}<tool_call|><|tool_response>', "json-quotes"),
        ('<|turn>model\n<|tool_call>call:a{"b":1}<tool_call|><|tool_response>', "json-quotes"),
        ("<|turn>model\n<|channel>thought\nHm<turn|>", "unclosed-channel"),
    ],
)
def test_a_fault_in_text_has_its_code(text, code):
    with pytest.raises(RecordStopped) as stopped:
        parse_text(text)
    assert stopped.value.code.name == code


def test_gemma3_text_is_what_its_template_gives_and_reads_back():
    from importlib.resources import files

    from transformers.utils.chat_template_utils import render_jinja_template

    roles = ["system", "user", "assistant", "user", "assistant"]
    messages = [{"role": role, "content": f"Text {number}"} for number, role in enumerate(roles)]
    template = (files("trl") / "chat_templates" / "gemma3.jinja").read_text()
    (expected,), _ = render_jinja_template([messages], chat_template=template, bos_token="<bos>")
    (conversation,) = read_conversations([{"messages": messages}])
    assert render_gemma3(conversation) == expected
    assert [render_gemma3(each) for each in read_conversations([{"text": expected}])] == [expected]
