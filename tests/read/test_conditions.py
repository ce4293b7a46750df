"""`--where` and `--ignore`, as they are typed."""

import pytest

from tests.support.conversations import read_jsonl, write_jsonl


@pytest.mark.parametrize(
    ("sign", "kept"), [("<", "1"), ("<=", "12"), ("=", "2"), ("==", "2"), ("!=", "13"), (">=", "23"), (">", "3")]
)
def test_each_operator_of_where_keeps_its_side_of_the_boundary(codes, sign, kept):
    rows = {n: {"question": "Hi", "answer": "Hello", "turns": int(n)} for n in "123"}
    assert "".join(n for n, row in rows.items() if codes(row, where=(f"turns{sign}2",)) == []) == kept


@pytest.mark.parametrize("flags", [["--ignore", "remark, gloss"], ["--ignore", "remark", "--ignore", "gloss"]])
def test_ignore_takes_several_keys_repeated_or_with_commas(cli, tmp_path, flags):
    prose = "The harbour master told us so on the telephone today."
    data = write_jsonl(tmp_path / "a.jsonl", [{"question": "Tide?", "answer": "Low.", "remark": prose, "gloss": prose}])
    command = ("convert", data, "--to", "messages", "-o", tmp_path / "out")
    assert cli(*command, "--ignore", "remark").exit_code == 1
    assert cli(*command, *flags).exit_code == 0
    assert [message["content"] for message in read_jsonl(tmp_path / "out")[0]["messages"]] == ["Tide?", "Low."]
