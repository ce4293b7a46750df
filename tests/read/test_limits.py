import json
from datetime import date
from decimal import Decimal

import numpy as np
import pytest

from gemma4_ft import InvalidData, render
from gemma4_ft.read import Record, read_records
from gemma4_ft.read.decode import MAX_RECORD_BYTES
from gemma4_ft.read.values import MAX_DEPTH

HALF = "\udb85"


def calling(arguments, **columns):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {"messages": [{"role": "user", "content": "Go."}, call], **columns}


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    "data",
    [
        {"question": f"Hi{HALF}", "answer": "Hello"},
        {"text": f"<|turn>user\nHi{HALF}<|turn>model\nHello<turn|>\n"},
        calling({HALF: 1}),
        {"question": "Hi", "answer": "[TOOL_CALLS]" + json.dumps([{"name": "f", "arguments": {"a": HALF}}])},
        calling(json.dumps({"a": HALF})),
        calling(repr({"a": HALF})),
        calling({}, tools=json.dumps([{"name": "f", "description": HALF}])),
        {"messages": json.dumps([{"role": "user", "content": HALF}, {"role": "assistant", "content": "Hello"}])},
        {"question": "Hi", "answer": "Hello", "history": json.dumps([[HALF, "Hello"]])},
    ],
)
def test_a_lone_surrogate_is_refused_however_it_arrives(codes, data):
    assert codes(data) == codes(Record("x", 1, json.dumps(data).encode())) == ["lone-surrogate"]
    with pytest.raises(InvalidData, match="half of a character"):
        render(data, "tiny")


def test_python_values_become_plain_json(read):
    arguments = {"day": date(2026, 5, 20), "price": Decimal("1.25"), 7: (np.int64(1), np.float32(0.5), np.str_("x"))}
    read_back = read(calling(arguments, reward=float("nan"))).steps[0].calls[0].arguments
    assert repr(read_back) == "{'day': '2026-05-20', 'price': 1.25, '7': [1, 0.5, 'x']}"


@pytest.mark.parametrize("arguments", [{"a": float("nan")}, {"a": b"x"}, {"a": {1}}, '{"a": 1e999}', '{"a": NaN}'])
def test_values_that_json_lacks_are_refused(codes, arguments):
    assert codes(calling(arguments)) == ["not-json-value"]


def test_nan_in_a_column_that_nothing_reads_is_harmless(codes):
    assert codes(Record("x", 1, b'{"q": "Hi", "a": "Hello", "loss": NaN}')) == []


def test_nesting_is_limited(codes):
    assert codes(calling(nested(MAX_DEPTH))) == []
    assert codes(calling(nested(MAX_DEPTH + 1))) == codes(calling(nested(100_000))) == ["too-deep"]
    assert codes(Record("x", 1, nested(100_000).encode())) == ["too-deep"]
    cycle = {}
    cycle["messages"] = [cycle]
    assert codes(cycle) == ["too-deep"]


def test_an_oversized_line_is_refused_and_the_next_is_read(tmp_path, codes):
    row = b'{"q": "Hi", "a": "%s"}\n'
    (tmp_path / "a.jsonl").write_bytes(row % (b"x" * (MAX_RECORD_BYTES + 2**21)) + row % b"Hello")
    assert [(record.line, codes(record)) for record in read_records(tmp_path / "a.jsonl")] == [
        (1, ["too-large"]),
        (2, []),
    ]
