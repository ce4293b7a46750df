import json

import pytest

from gemma4_ft import FormatOptions, render, validate_data
from gemma4_ft.conversation import Call, Model, Result, System, User
from tests.read.records import (
    ANSWER,
    ARGS,
    ARGUMENTS,
    ASK,
    CALL,
    CALLING,
    PLAIN,
    THINKING,
    TOOLS,
    WHY,
    WITH_RESULT,
    A,
    Q,
    answered,
)

BAR = "\uff5c"
TAGGED_CALLS = [
    '<|tool_call>call:depth{berth:<|"|>east<|"|>}<tool_call|><|tool_response>',
    "<start_function_call>call:depth{berth:<escape>east<escape>}<end_function_call><start_function_response>",
    "<start_function_call>\ncall:depth{ berth: <escape>east<escape> }\n<end_function_call>",
    f"[TOOL_CALLS] [{CALL}]</s>",
    f"[TOOL_CALLS]depth[ARGS]{ARGS}",
    f"[TOOL_CALLS]depth[CALL_ID]a1b2c3d4e[ARGS]{ARGS}",
    f'<|python_tag|>{{"name": "depth", "parameters": {ARGS}}}<|eom_id|>',
    '<|python_tag|>depth.call(berth="east")',
    f"<function=depth>{ARGS}</function>",
    '<|tool_call_start|>[depth(berth="east")]<|tool_call_end|>',
    f"<{BAR}tool▁calls▁begin{BAR}><{BAR}tool▁call▁begin{BAR}>function<{BAR}tool▁sep{BAR}>depth\n```json\n{ARGS}\n```"
    f"<{BAR}tool▁call▁end{BAR}><{BAR}tool▁calls▁end{BAR}>",
    f"<|tool_calls_section_begin|><|tool_call_begin|>functions.depth:0<|tool_call_argument_begin|>{ARGS}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    '<function_calls>\n<invoke name="depth">\n<parameter name="berth">east</parameter>\n</invoke>\n</function_calls>',
    "<tool_call>depth\n<arg_key>berth</arg_key>\n<arg_value>east</arg_value>\n</tool_call>",
    f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    f"<function_call>{CALL}</function_call>",
    f"<|tool_call|>[{CALL}]",
    f"functools[{CALL}]",
    f'<|START_ACTION|>[{{"tool_call_id": "0", "tool_name": "depth", "parameters": {ARGS}}}]<|END_ACTION|>',
    f"<|action_start|><|plugin|>\n{CALL}<|action_end|>",
    f"✿FUNCTION✿: depth\n✿ARGS✿: {ARGS}",
    f"<|channel|>commentary to=functions.depth <|constrain|>json<|message|>{ARGS}<|call|>",
]
PLAIN_CALLS = [
    CALL,
    f"[{CALL}]",
    f"```json\n{CALL}\n```",
    json.dumps({"tool": "depth", "tool_input": ARGUMENTS}),
    json.dumps({"action": "depth", "action_input": ARGUMENTS}),
    json.dumps({"tool_calls": [{"type": "function", "function": {"name": "depth", "arguments": ARGS}}]}),
    json.dumps({"function_call": {"name": "depth", "arguments": ARGS}}),
    json.dumps({"depth": ARGUMENTS}),
    "[depth(berth='east')]",
    '```tool_code\nprint(depth("east"))\n```',
    f"Action: depth\nAction Input: {ARGS}",
    "Action: depth\nAction Input: east\nObservation:",
    "Action 1: depth[east]",
    f"Tool: depth\nTool Input: {ARGS}",
    f"TOOL_CALL: {CALL}",
    f"Function call: depth({ARGS})",
    f"<action>{CALL}</action>",
    f"Action:\n```json\n{CALL}\n```",
]


@pytest.mark.parametrize("text", TAGGED_CALLS)
def test_a_call_in_any_models_tags_is_that_call(read, text):
    assert read(answered(text)).messages == CALLING
    assert read(answered(f"One moment.\n{text}" if "channel" not in text else text)).steps[0].calls == CALLING[1].calls


@pytest.mark.parametrize("text", PLAIN_CALLS)
def test_a_call_without_tags_counts_only_if_its_tool_is_declared(read, text):
    assert read(answered(text, tools=TOOLS)).messages == CALLING
    assert read(answered(text, tools=[{"name": "other"}])).steps == [Model(text)]


def test_the_tools_of_the_option_count_as_declared(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (step,) = render(answered(CALL), "google/gemma-4-E2B-it", FormatOptions(tools=str(tmp_path / "tools.json")))
    assert step.completion.startswith("<|tool_call>call:depth{")


@pytest.mark.parametrize(
    "record",
    [
        answered(
            f"Action: depth\nAction Input: {ARGS}",
            {"role": "user", "content": "Observation: 4 m"},
            {**ANSWER, "content": f"Final Answer: {A}"},
        ),
        answered(f"<tool_call>{CALL}</tool_call>\n<tool_response>4 m</tool_response>\n{A}"),
        answered(f"[TOOL_CALLS][{CALL}]", {"role": "user", "content": "[TOOL_RESULTS]4 m[/TOOL_RESULTS]"}, ANSWER),
        answered(CALL, {"role": "tool", "content": "4 m"}, ANSWER),
        answered(TAGGED_CALLS[1] + f"response:depth{{value:<escape>4 m<escape>}}<end_function_response>{A}"),
        {
            "text": f"<s>[INST] {Q}[/INST][TOOL_CALLS] [{CALL}]</s>[TOOL_RESULTS] "
            f'{{"content": "4 m"}}[/TOOL_RESULTS] {A}</s>'
        },
        {
            "text": f"<start_of_turn>user\n{Q}<end_of_turn>\n<start_of_turn>model\n{TAGGED_CALLS[1]}"
            f"response:depth{{value:<escape>4 m<escape>}}<end_function_response>{A}<end_of_turn>"
        },
        {
            "text": f"<start_of_turn>user\n{Q}<end_of_turn>\n<start_of_turn>model\n{CALL}<end_of_turn>\n"
            f"<start_of_turn>tool\n4 m<end_of_turn>\n<start_of_turn>assistant\n{A}<end_of_turn>"
        },
        {
            "text": f"<|start|>user<|message|>{Q}<|end|><|start|>assistant{TAGGED_CALLS[-1]}"
            "<|start|>functions.depth to=assistant"
            f"<|channel|>commentary<|message|>4 m<|end|><|start|>assistant<|channel|>final<|message|>{A}<|return|>"
        },
        {
            "messages": [
                ASK,
                {"role": "assistant", "channel": "commentary", "recipient": "functions.depth", "content": ARGS},
                {"role": "tool", "name": "functions.depth", "content": "4 m"},
                ANSWER,
            ]
        },
    ],
)
def test_results_in_text_answer_their_calls(read, record):
    assert read(record | {"tools": TOOLS}).messages == WITH_RESULT


def test_harmonys_typescript_becomes_declarations(read):
    developer = (
        "# Instructions\n\nBe brief.\n\n# Tools\n\n## functions\n\nnamespace functions {\n\n// Sound a berth.\n"
        "type depth = (_: {\nberth: string,\n}) => any;\n\n} // namespace functions"
    )
    text = (
        "<|start|>system<|message|>Reasoning: low\n\n# Valid channels: analysis, final.<|end|>"
        f"<|start|>developer<|message|>{developer}<|end|><|start|>user<|message|>{Q}<|end|>"
        f"<|start|>assistant<|channel|>final<|message|>{A}<|return|>"
    )
    conversation = read({"text": text})
    assert (conversation.messages, conversation.tools) == ([System("Be brief."), *PLAIN], TOOLS)


@pytest.mark.parametrize(
    "record",
    [
        answered(f"<thinking>{WHY}</thinking>{A}"),
        answered(f"<Reasoning>\n{WHY}\n</Reasoning>\n{A}<|im_end|>"),
        answered(f"[THINK]{WHY}[/THINK]{A}"),
        answered(f"◁think▷{WHY}◁/think▷{A}"),
        answered(f"<|begin_of_thought|>\n{WHY}\n<|end_of_thought|>\n<|begin_of_solution|>\n{A}\n<|end_of_solution|>"),
        answered(f"{WHY}\n</think>\n\n{A}"),
        answered(f"{WHY} </think> {A}"),
        answered(f"<|channel|>analysis<|message|>{WHY}<|end|><|start|>assistant<|channel|>final<|message|>{A}"),
        answered(f"analysis{WHY}assistantfinal{A}"),
        {"prompt": f"{Q}\n<thinking>", "completion": f"{WHY}</thinking>{A}"},
        {"prompt": f"{Q} <think>", "completion": f"{WHY}</think>{A}"},
        {"prompt": f"<{BAR}User{BAR}>{Q}<{BAR}Assistant{BAR}><think>\n", "completion": f"{WHY}\n</think>\n{A}"},
        {"prompt": [ASK, {"role": "assistant", "content": "<think>\n"}], "completion": f"{WHY}</think>{A}"},
    ],
)
def test_a_thought_in_any_tags_is_the_thought(read, record):
    assert read(record).messages == THINKING


def test_think_typed_into_the_system_prompt_turns_thinking_on():
    record = {"messages": [{"role": "system", "content": "<|think|>Be brief."}, ASK, ANSWER]}
    (step,) = render(record, "google/gemma-4-E2B-it")
    assert step.prompt.startswith("<bos><|turn>system\n<|think|>\nBe brief.<turn|>")
    assert not validate_data([record]).findings


SPLIT_TEXTS = [
    (f"<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n{Q} [/INST]", f" {A} </s>"),
    (f"<s>[SYSTEM_PROMPT]Be brief.[/SYSTEM_PROMPT][INST]{Q}[/INST]", f"{A}</s>"),
    (f"<|system|>\nBe brief.</s>\n<|user|>\n{Q}</s>\n<|assistant|>\n", f"{A}</s>\n"),
    (f"<|system|>Be brief.<|end|><|user|>{Q}<|end|>", f"<|assistant|>{A}<|end|><|endoftext|>"),
    (
        f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n",
        f"{A}<|im_end|>",
    ),
    (f"<extra_id_0>System\nBe brief.\n<extra_id_1>User\n{Q}\n<extra_id_1>Assistant\n", f"{A}\n<extra_id_1>"),
    (f"### System:\nBe brief.\n\n### User:\n{Q}\n\n### Assistant:\n", A),
    (f"Be brief.\n\n### Instruction:\n{Q}\n\n### Input:\n\n### Response:\n", f"{A}</s>"),
    (f"Be brief.\n### Instruction\n{Q}\n### Response\n", A),
    (f"Be brief.### Human: {Q}", f"### Assistant: {A}"),
    (f"Be brief. USER: {Q} ASSISTANT:", f" {A}</s>"),
    (f"System: Be brief.\nUser: {Q}\nAssistant:", f" {A}"),
    (
        f"<|start|>developer<|message|>Be brief.<|end|><|start|>user<|message|>{Q}<|end|><|start|>assistant",
        f"<|channel|>final<|message|>{A}",
    ),
]


@pytest.mark.parametrize(("prompt", "completion"), SPLIT_TEXTS)
def test_turns_in_text_read_alike_whole_or_split(read, prompt, completion):
    expected = [System("Be brief."), *PLAIN]
    assert read({"text": prompt + completion}).messages == expected
    assert read({"prompt": prompt, "completion": completion}).messages == expected
    assert read({"input": prompt, "chosen": completion, "rejected": "No."}).messages == expected


def test_alpacas_preamble_goes_and_its_input_follows_the_instruction(read):
    text = (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request."
        "\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n3\n\n### Output\nA heading of the answer."
    )
    assert read({"text": text}).messages == [User("Add.\n1 2"), Model("3\n\n### Output\nA heading of the answer.")]


@pytest.mark.parametrize(
    "text",
    [
        "Mistral writes [TOOL_CALLS] before its calls, and wraps a prompt in [INST] and [/INST].",
        f"It looks like this:\n```\n<tool_call>{CALL}</tool_call>\n<|im_start|>user\n```",
        f"Use `<function_call>{CALL}</function_call>` for that.",
        "Close the thought with </thinking> before you answer.",
        "<thinking> is a tag that some prompts ask for.",
        "That is <s>wrong</s>",
        "Thought: a fine day.\nAction: go for a walk\nObservation: it rained.",
        '{"name": "depth", "rank": 1}',
        json.dumps(TOOLS[0]),
        "<report><reasoning>Cheap.</reasoning><pick>B</pick></report>",
        "<reason>Late delivery</reason>",
        "analysis of the chart shows four metres",
        "Call depth(berth) to find out (it is quick)",
    ],
)
def test_markup_that_a_text_only_mentions_stays_prose(read, text):
    assert read(answered(text, tools=TOOLS)).steps == [Model(text)]


@pytest.mark.parametrize(
    "prompt",
    [
        "User: hi\nAssistant: hello\nRate this chat:",
        "[INST] is what?",
        "### Question: why?",
        "Question: why?\nAnswer:",
        "<b>Hi</b>",
    ],
)
def test_a_prompt_that_only_has_labels_stays_as_it_is(read, prompt):
    assert read({"prompt": prompt, "completion": A}).messages == [User(prompt), Model(A)]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('[TOOL_CALLS] [{"name": "depth", "argu', "[TOOL_CALLS]"),
        ("<tool_use>\n<name>depth</name>\n</tool_use>", "<tool_use>"),
        ("<|func_start|>depth east<|func_end|>", "<|func_start|>"),
        ("<start_function_call>call:depth{berth:east}<end_function_call>", "<start_function_call>"),
        (f"{A}<|im_end|>\n<|im_start|>user\nMore?", "<|im_start|>"),
        (f"{A}\n<think>{WHY}</think>", "<think>"),
        (f"<thought>{WHY}", "<thought>"),
        (f"[INST] and so? [/INST] {A}", "[INST]"),
    ],
)
def test_markup_that_cannot_be_read_is_an_error_that_names_it_unless_it_is_literal(text, named):
    errors = [each.message for each in validate_data([answered(text)]).findings if each.severity == "error"]
    assert any(named in message for message in errors)
    (step,) = render(answered(text), "google/gemma-4-E2B-it", FormatOptions(control_text="literal"))
    assert step.completion == f"{text}<turn|>"


@pytest.mark.parametrize(
    "text",
    [f">>>depth\n{ARGS}", "<depth>\n<berth>east</berth>\n</depth>", f"{CALL}\nDone."],
)
def test_another_way_to_call_a_declared_tool_is_an_error(codes, text):
    assert codes(answered(text, tools=TOOLS)) == ["foreign-markup"]
    assert codes(answered(text)) == []


def test_several_calls_keep_their_order_and_the_text_beside_them(read):
    text = f"Both.\n[TOOL_CALLS]depth[ARGS]{ARGS}[TOOL_CALLS]tide[ARGS]{{}}"
    results = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    step = read(answered(text, *results)).steps[0]
    assert step == Model(
        "Both.", "", [Call("depth", ARGUMENTS), Call("tide")], [Result("depth", "1"), Result("tide", "2")]
    )
