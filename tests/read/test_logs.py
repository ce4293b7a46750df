import json

import pytest

from gemma4_ft.conversation import Call, Model, Result
from tests.read.records import ANSWER, ARGS, ARGUMENTS, ASK, CALLING, PLAIN, THINKING, WHY, WITH_RESULT, A, Q


def logged(response, **more):
    return {
        "request": {"model": "m", "messages": [ASK], "stop": ["Some words to stop at."]},
        "response": response,
        **more,
    }


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def langchain(name, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", "messages", name], "kwargs": fields}


def node(parent, role, text):
    content = {"content_type": "text", "parts": [text]}
    message = {"author": {"role": role}, "content": content, "status": "finished_successfully", "recipient": "all"}
    return {"parent": parent, "children": [], "message": message}


def text(said):
    return {"type": "text", "text": said}


CHUNKS = [
    chunk(role="assistant", content="Four "),
    chunk(content="metres."),
    chunk("stop"),
    {"choices": [], "usage": {}},
]
OPENAI_CALL = {"id": "c", "type": "function", "function": {"name": "depth", "arguments": ARGS}}
LOGS = {
    "chunks": (logged(CHUNKS), PLAIN),
    "server-sent events": (logged("".join(f"data: {json.dumps(c)}\n\n" for c in CHUNKS) + "data: [DONE]\n"), PLAIN),
    "chunks of a call": (
        logged(
            [
                chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "depth", "arguments": ARGS[:5]}}]),
                chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": ARGS[5:]}}]),
            ]
        ),
        CALLING,
    ),
    "anthropic events": (
        logged(
            [
                {"type": "message_start", "message": {"role": "assistant", "content": []}},
                {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": WHY}},
                {"type": "content_block_delta", "index": 1, "delta": {"type": "text_delta", "text": A}},
                {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
                {"type": "message_stop"},
            ]
        ),
        THINKING,
    ),
    "gemini chunks": (
        logged(
            [
                {"candidates": [{"content": {"parts": [{"text": "Four "}]}}]},
                {"candidates": [{"content": {"parts": [{"text": "metres."}]}, "finishReason": "STOP"}]},
            ]
        ),
        PLAIN,
    ),
    "bedrock chunks": (
        logged(
            [
                {"messageStart": {"role": "assistant"}},
                {"contentBlockDelta": {"delta": {"text": A}}},
                {"messageStop": {"stopReason": "end_turn"}},
            ]
        ),
        PLAIN,
    ),
    "ollama": (
        logged({"model": "m", "message": {**ANSWER, "thinking": WHY}, "done": True, "done_reason": "stop"}),
        THINKING,
    ),
    "legacy completion": ({"request": {"prompt": Q, "user": "u1"}, "response": {"choices": [{"text": A}]}}, PLAIN),
    "responses with a user id": ({"request": {"input": Q, "user": "u1"}, "response": {"output_text": A}}, PLAIN),
    "prefill": (
        {
            "request": {"messages": [ASK, {**ANSWER, "content": "Four met"}]},
            "response": {**ANSWER, "content": [text("res.")]},
        },
        PLAIN,
    ),
    "marked prefill": ([ASK, {**ANSWER, "content": "Four met", "prefix": True}, {**ANSWER, "content": "res."}], PLAIN),
    "reply stated twice": ({"messages": [ASK, ANSWER], "response": {"choices": [{"message": ANSWER}]}}, PLAIN),
    "state after a run": ({"inputs": {"messages": [ASK]}, "outputs": {"messages": [ASK, ANSWER]}}, PLAIN),
    "example of a dataset": ({"inputs": {"question": Q}, "outputs": {"answer": A}}, PLAIN),
    "bedrock invocation": (
        {
            "input": {
                "inputBodyJson": {
                    "messages": [{"role": "user", "content": [{"text": Q}, {"cachePoint": {"type": "default"}}]}]
                }
            },
            "output": {
                "outputBodyJson": {
                    "stopReason": "end_turn",
                    "output": {
                        "message": {
                            "role": "assistant",
                            "content": [
                                {"reasoningContent": {"reasoningText": {"text": WHY, "signature": "x"}}},
                                {"text": A},
                            ],
                        }
                    },
                }
            },
        },
        THINKING,
    ),
    "langchain classes": (
        [
            langchain("HumanMessage", content=Q),
            langchain("AIMessage", content="", additional_kwargs={"tool_calls": [OPENAI_CALL]}, invalid_tool_calls=[]),
            langchain("ToolMessage", content="4 m", tool_call_id="c", artifact="Only for the app to see."),
            langchain("AIMessage", content=A, response_metadata={"finish_reason": "stop"}),
        ],
        WITH_RESULT,
    ),
    "langchain dicts": (
        [
            {"type": "human", "data": {"content": Q, "type": "human"}},
            {"type": "ai", "data": {"content": A, "additional_kwargs": {"reasoning_content": WHY, "refusal": None}}},
        ],
        THINKING,
    ),
    "langchain tuples": ({"messages": [["human", Q], ["ai", A]]}, PLAIN),
    "langsmith run": (
        {
            "inputs": {"messages": [[langchain("HumanMessage", content=Q)]]},
            "outputs": {"generations": [[{"text": A, "message": langchain("AIMessage", content=A)}]]},
        },
        PLAIN,
    ),
    "vercel ui": (
        [
            {"role": "user", "content": Q, "parts": [text(Q)]},
            {
                "role": "assistant",
                "parts": [
                    {"type": "step-start"},
                    {
                        "type": "tool-depth",
                        "toolCallId": "c",
                        "state": "output-available",
                        "input": ARGUMENTS,
                        "output": "4 m",
                    },
                    {"type": "step-start"},
                    {**text(A), "state": "done"},
                ],
            },
        ],
        WITH_RESULT,
    ),
    "vercel 4": (
        [
            ASK,
            {
                **ANSWER,
                "toolInvocations": [
                    {"state": "result", "toolCallId": "c", "toolName": "depth", "args": ARGUMENTS, "result": "4 m"}
                ],
            },
        ],
        WITH_RESULT,
    ),
    "vercel model messages": (
        [
            ASK,
            {
                "role": "assistant",
                "content": [{"type": "tool-call", "toolCallId": "c", "toolName": "depth", "input": ARGUMENTS}],
            },
            {
                "role": "tool",
                "content": [
                    {
                        "type": "tool-result",
                        "toolCallId": "c",
                        "toolName": "depth",
                        "output": {"type": "text", "value": "4 m"},
                    }
                ],
            },
            ANSWER,
        ],
        WITH_RESULT,
    ),
    "chatgpt export": (
        {
            "title": "A talk about the dock",
            "current_node": "d",
            "mapping": {
                "r": {"parent": None, "children": [], "message": None},
                "a": node("r", "system", ""),
                "b": node("a", "user", Q),
                "d": node("b", "assistant", A),
                "c": node("b", "assistant", "A regenerated answer."),
            },
        },
        PLAIN,
    ),
    "claude export": (
        {
            "name": "Dock",
            "chat_messages": [
                {"sender": "human", "text": Q, "attachments": [], "files": []},
                {
                    "sender": "assistant",
                    "text": f"{WHY} {A}",
                    "content": [
                        {"type": "thinking", "thinking": WHY, "summaries": [{"summary": "Read the chart."}]},
                        text(A),
                    ],
                },
            ],
        },
        THINKING,
    ),
    "open webui export": ({"chat": {"messages": [ASK, {**ANSWER, "done": True, "modelName": "m"}]}}, PLAIN),
    "claude code": (
        [
            {"type": "summary", "summary": "Asked about the dock."},
            {"type": "user", "cwd": "/a b/c d/e f/g h", "message": ASK},
            {"type": "user", "isSidechain": True, "message": {"role": "user", "content": "A task for a sub-agent."}},
            {"type": "assistant", "isApiErrorMessage": True, "message": {**ANSWER, "content": "API Error: 529"}},
            {"type": "assistant", "message": {**ANSWER, "id": "m", "type": "message", "stop_reason": None}},
        ],
        PLAIN,
    ),
    "codex": (
        [
            {"type": "session_meta", "payload": {"id": "s"}},
            {"type": "response_item", "payload": {"type": "message", **ASK}},
            {"type": "event_msg", "payload": {"type": "user_message", "message": Q}},
            {
                "type": "response_item",
                "payload": {"type": "function_call", "name": "depth", "arguments": ARGS, "call_id": "c"},
            },
            {"type": "response_item", "payload": {"type": "function_call_output", "call_id": "c", "output": "4 m"}},
            {"type": "response_item", "payload": {"type": "message", **ANSWER}},
        ],
        WITH_RESULT,
    ),
    "camel case events": (
        [
            {"type": "message", "message": ASK},
            {
                "type": "message",
                "message": {
                    "role": "assistant",
                    "stopReason": "toolUse",
                    "content": [{"type": "toolCall", "id": "c", "name": "depth", "arguments": ARGUMENTS}],
                },
            },
            {
                "type": "message",
                "message": {
                    "role": "toolResult",
                    "toolCallId": "c",
                    "toolName": "depth",
                    "content": [text("4 m")],
                    "isError": False,
                },
            },
            {"type": "message", "message": ANSWER},
        ],
        WITH_RESULT,
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_logs_and_exports_give_their_conversation(read, name):
    record, expected = LOGS[name]
    assert read(record).messages == expected


@pytest.mark.parametrize("name", ["claude code", "codex", "camel case events", "langchain dicts"])
def test_a_log_with_one_event_a_line_is_one_conversation(read_all, tmp_path, name):
    events, expected = LOGS[name]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, events)))
    assert [each.messages for each in read_all(tmp_path / "log.jsonl")] == [expected]


def test_vercels_calls_of_one_step_stay_one_step(read):
    calls = [{"type": "tool-depth", "toolCallId": key, "input": {}, "output": key} for key in "ab"]
    step = read([ASK, {"role": "assistant", "parts": calls}]).steps[0]
    assert step == Model(calls=[Call("depth")] * 2, results=[Result("depth", "a"), Result("depth", "b")])


ERROR = {"error": {"message": "Overloaded", "type": "overloaded_error"}}


@pytest.mark.parametrize(
    ("record", "code"),
    [
        (logged({"type": "error", **ERROR}), "failed-request"),
        (logged({"status_code": 429, "body": {"detail": "Slow down"}}), "failed-request"),
        (logged(None, error="Connection reset"), "failed-request"),
        (logged("Too many requests", status=429), "failed-request"),
        (logged({"promptFeedback": {"blockReason": "SAFETY"}}), "failed-request"),
        (logged([CHUNKS[0], ERROR]), "failed-request"),
        (logged({"message": "The service is unavailable."}), "bad-message"),
        ({"prompt": Q, "response": ERROR}, "failed-request"),
        ({"prompt": Q, "response": json.dumps(ERROR)}, "failed-request"),
        ({"prompt": Q, "response": "Error code: 429 - {'error': 'Slow down'}"}, "failed-request"),
        ({"messages": [ASK], "response": {"error": "timeout"}}, "failed-request"),
        ([ASK, {**ANSWER, "error": {"code": 500}}], "failed-request"),
        (logged(CHUNKS[:2]), "cut-answer"),
        (logged([CHUNKS[0], chunk("length")]), "cut-answer"),
        (logged({**ANSWER, "stop_reason": "refusal"}), "cut-answer"),
        (logged({"output": {"message": ANSWER}, "stopReason": "guardrail_intervened"}), "cut-answer"),
        (logged({"candidates": [{"content": {"parts": [{"text": A}]}, "finishReason": "A_NEW_REASON"}]}), "cut-answer"),
        (logged({"candidates": [{"content": {"parts": [{"text": A}]}, "finish_reason": 2}]}), "cut-answer"),
        (logged({"status": "cancelled", "output": [ANSWER]}), "cut-answer"),
        ({"messages": [ASK, ANSWER], "stop_reason": "max_tokens"}, "cut-answer"),
        ({"prompt": Q, "response": A, "truncated": True}, "cut-answer"),
        ({"prompt": Q, "response": A, "metadata": {"finish_reason": "length"}}, "cut-answer"),
        ([ASK, {"type": "ai", "content": A, "response_metadata": {"stop_reason": "max_tokens"}}], "cut-answer"),
        ([ASK, {**ANSWER, "prefix": True}], "cut-answer"),
        ({"request": {"input": Q, "conversation": {"id": "c9"}}, "response": {"output_text": A}}, "missing-history"),
    ],
)
def test_an_error_a_blocked_prompt_or_a_cut_answer_is_never_trained(codes, record, code):
    assert codes(record) == [code]


@pytest.mark.parametrize(
    "answer",
    [
        {"status": "incomplete", "error": None},
        {"name": "Ada", "role": "pilot"},
        {"from": "Oban", "to": "Mull"},
        {"choices": ["a", "b"]},
        {"content": "x", "usage": "daily"},
    ],
)
def test_an_answer_in_json_is_no_api_response(read, answer):
    assert read({"prompt": Q, "response": answer}).steps == [Model(json.dumps(answer))]
