import json

import pytest

from gemma4_ft.conversation import Call, Conversation, Model, Result, System, User

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
TOOL = {"name": "weigh", "description": "Read the scale.", "parameters": SCHEMA}
ARGUMENTS = {"item": "7"}
CALL = json.dumps({"name": "weigh", "arguments": ARGUMENTS})
USER, ANSWER = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be kind."}
PLAIN = [System("Be kind."), User("Hi"), Model("Hello")]
WITH_TOOL = Conversation(
    [*PLAIN[:2], Model(calls=[Call("weigh", ARGUMENTS)], results=[Result("weigh", "4 g")]), Model("Hello")], [TOOL]
)


def sharegpt(*turns, **more):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **more}


PLAIN_RECORDS = {
    "bare list": [SYSTEM, USER, ANSWER],
    "capitals": {"Messages": [{"Role": m["role"].upper(), "Content": m["content"]} for m in (SYSTEM, USER, ANSWER)]},
    "messages in a string": {"messages": json.dumps([SYSTEM, USER, ANSWER])},
    "a list for each field": {
        "conversations": {"from": ["system", "human", "gpt"], "value": ["Be kind.", "Hi", "Hello"]}
    },
    "sharegpt": sharegpt(("human", "Hi"), ("gpt", "Hello"), system="Be kind."),
    "swift pairs": {"system": "Be kind.", "conversation": [{"human": "Hi", "assistant": "Hello"}]},
    "xtuner pairs": {"conversation": [{"system": "Be kind.", "input": "Hi", "output": "Hello"}]},
    "alpaca": {"system": "Be kind.", "instruction": "Hi", "input": "", "output": "Hello", "text": "### Hi Hello"},
    "orca": {"System Prompt": "Be kind.", "Question": "Hi", "Response": "Hello", "turns": 1, "function": "greet"},
    "trl prompt and completion": {"prompt": [SYSTEM, USER], "completion": [ANSWER]},
    "trl implicit prompt": {"prompt": "Hi", "chosen": [SYSTEM, USER, ANSWER], "rejected": [SYSTEM, USER]},
    "openai preference": {"input": {"messages": [SYSTEM, USER]}, "preferred_output": [ANSWER]},
    "kto": {"prompt": [SYSTEM, USER], "completion": [ANSWER], "label": True},
    "chat log": {"request": {"messages": [SYSTEM, USER]}, "response": {"choices": [{"message": ANSWER}]}},
    "batch log": {"body": {"messages": [SYSTEM, USER]}, "response": {"body": {"choices": [{"message": ANSWER}]}}},
    "merged log": {"messages": [SYSTEM, USER], "choices": [{"message": ANSWER}]},
    "responses log": {"instructions": "Be kind.", "input": "Hi", "output": [{"type": "message", **ANSWER}]},
    "anthropic log": {
        "request": {"system": [{"type": "text", "text": "Be kind."}], "messages": [USER]},
        "response": ANSWER,
    },
    "gemini log": {
        "request": {"system_instruction": {"parts": {"text": "Be kind."}}, "contents": [{"parts": [{"text": "Hi"}]}]},
        "response": {"candidates": [{"content": {"parts": [{"text": "Hello"}]}}]},
    },
    "gemma 4": {"text": "<bos><|turn>system\nBe kind.<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\nHello<turn|>\n"},
    "gemma 4 prompt": {
        "prompt": "<|turn>system\nBe kind.<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\n",
        "completion": "Hello",
    },
    "chatml": {"text": "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in (SYSTEM, USER, ANSWER))},
    "hh": {
        "system": "Be kind.",
        "chosen": "\n\nHuman: Hi\n\nAssistant: Hello",
        "rejected": "\n\nHuman: Hi\n\nAssistant: No",
    },
}

QWEN_PROMPT = (
    "Be kind.\n\n# Tools\n\nYou may call one or more functions.\n"
    f"See <tools></tools>:\n<tools>\n{json.dumps(TOOL)}\n"
    '</tools>\n\nPut each call in <tool_call></tool_call> tags:\n<tool_call>\n{"name": <name>}\n</tool_call>'
)
TOOL_RECORDS = {
    "responses": {
        "instructions": "Be kind.",
        "tools": [{"type": "function", **TOOL, "strict": True}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "c", "name": "weigh", "arguments": json.dumps(ARGUMENTS)},
            {"type": "function_call_output", "call_id": "c", "output": "4 g"},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]},
        ],
    },
    "anthropic": {
        "system": "Be kind.",
        "tools": [{"name": "weigh", "description": "Read the scale.", "input_schema": SCHEMA}],
        "messages": [
            USER,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "weigh", "input": ARGUMENTS}]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "4 g"}]}],
            },
            ANSWER,
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": "Be kind."}]},
        "tools": [{"function_declarations": [{**TOOL, "parameters": {**SCHEMA, "type": "OBJECT"}}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Hi"}]},
            {"role": "model", "parts": [{"function_call": {"name": "weigh", "args": ARGUMENTS}}]},
            {"role": "function", "parts": [{"functionResponse": {"name": "weigh", "response": "4 g"}}]},
            {"role": "model", "parts": [{"text": "Hello"}]},
        ],
    },
    "sharegpt": sharegpt(
        ("human", "Hi"),
        ("function_call", CALL),
        ("observation", "4 g"),
        ("gpt", "Hello"),
        system="Be kind.",
        tools=json.dumps([TOOL]),
    ),
    "qwen": sharegpt(
        ("system", QWEN_PROMPT),
        ("human", "Hi"),
        ("gpt", f"<tool_call>\n{CALL}\n</tool_call>"),
        ("human", "<tool_response>\n4 g\n</tool_response>"),
        ("gpt", "Hello"),
    ),
    "qwen with nested tags": sharegpt(
        ("system", QWEN_PROMPT),
        ("human", "Hi"),
        ("gpt", "<tool_call>\n<function=weigh>\n<parameter=item>\n7\n</parameter>\n</function>\n</tool_call>"),
        ("tool", "4 g"),
        ("gpt", "Hello"),
    ),
    "glaive": {
        "system": "SYSTEM: Be kind, with access to the following functions. Use them if required -\n"
        + json.dumps(TOOL),
        "chat": 'USER: Hi\n\nASSISTANT: <functioncall> {"name": "weigh", "arguments": \'{"item": "7"}\'} <|endoftext|>'
        "\n\nFUNCTION RESPONSE: 4 g\n\nASSISTANT: Hello <|endoftext|>",
    },
    "glaive as sharegpt": sharegpt(
        ("system", f"Be kind. You have these functions:\n{json.dumps(TOOL)}"),
        ("human", "Hi"),
        ("gpt", f"<functioncall> {CALL}"),
        ("function_response", "4 g"),
        ("gpt", "Hello"),
    ),
}


@pytest.mark.parametrize("name", PLAIN_RECORDS)
def test_dialects_of_one_chat_read_alike(read, name):
    assert read(PLAIN_RECORDS[name]) == Conversation(PLAIN)


@pytest.mark.parametrize("name", TOOL_RECORDS)
def test_dialects_of_one_tool_conversation_read_alike(read, name):
    assert read(TOOL_RECORDS[name]) == WITH_TOOL


def test_alpaca_history_comes_first_and_input_follows_the_instruction(read):
    record = {"instruction": "Add.", "input": "1 2", "output": 3, "history": [["Hi", "Hello"]]}
    assert read(record).messages == [User("Hi"), Model("Hello"), User("Add.\n1 2"), Model("3")]


def test_xlam_answers_are_calls(read):
    tools = [{"name": "weigh", "parameters": {"item": {"type": "str"}}}]
    conversation = read({"query": "Hi", "answers": f"[{CALL}, {CALL}]", "tools": json.dumps(tools)}, "repaired-schema")
    assert conversation.steps == [Model(calls=[Call("weigh", ARGUMENTS)] * 2)]


@pytest.mark.parametrize(
    "messages",
    [
        [
            {
                "role": "assistant",
                "content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hello"}],
            }
        ],
        [{"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "Hello"}]}],
        [{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, ANSWER],
        [{**ANSWER, "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}],
        [{"role": "assistant", "content": "<think>Hm.</think>Hello", "reasoning_content": "Hm."}],
    ],
)
def test_every_vendors_thought_is_the_thought(read, messages):
    assert read([USER, *messages]).steps == [Model("Hello", "Hm.")]


@pytest.mark.parametrize(
    "text", ["Write <tool_call>JSON</tool_call>", "Say <functioncall> first.", "<tools>[x]</tools>"]
)
def test_text_that_only_talks_about_markup_stays_text(read, text):
    messages = [{"role": role, "content": text} for role in ("system", "user", "assistant")]
    assert read(messages) == Conversation([System(text), User(text), Model(text)])


@pytest.mark.parametrize(
    ("record", "code"),
    [
        ([USER, {"type": "web_search_call", "id": "w"}, ANSWER], "unsupported-content"),
        ([{"role": "user", "content": ["Hi", {"type": "file", "file": {}}]}, ANSWER], "unsupported-content"),
        ([USER, {"type": "reasoning", "summary": [], "encrypted_content": "x"}, ANSWER], "hidden-thought"),
        ({"messages": [USER, ANSWER], "tools": [{"googleSearch": {}}]}, "hosted-tool"),
        ({"input": [USER, ANSWER], "previous_response_id": "r"}, "missing-history"),
        ({"messages": [USER], "response": {"choices": [{"message": ANSWER, "finish_reason": "length"}]}}, "cut-answer"),
        ({"messages": [USER], "response": {"choices": [{"message": ANSWER}] * 2}}, "other-choices"),
        ({"question": "Which?", "choices": ["a", "b"], "answer": "a"}, "unread-column"),
        ({"question": None, "answer": "a"}, "no-question"),
        ({"question": "Which?", "answer": None}, "empty-answer"),
        ({"text": "Plain prose."}, "not-a-conversation"),
        (TOOL, "not-a-conversation"),
    ],
)
def test_what_cannot_be_represented_is_reported(codes, record, code):
    assert codes(record) == [code]


def test_the_mapping_suggested_for_an_unknown_record_reads_it(outcome, read):
    record = {"row_id": "a-very-long-identifier", "Frage": "Hallo?", "lang": "de", "Antwort": "Guten Tag."}
    (finding,) = outcome(record)[1].findings
    assert "'row_id', 'Frage', 'lang', 'Antwort'" in finding.message
    assert "--map prompt=Frage --map response=Antwort" in finding.message
    assert read(record, map={"prompt": "Frage", "response": "Antwort"}).messages == [
        User("Hallo?"),
        Model("Guten Tag."),
    ]
