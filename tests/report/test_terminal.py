import re

import pytest

from gemma4_ft import convert_data, render
from tests.validate.records import chat, episode, model, user, write

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\r\u202e[bold]x[/bold]"


def sections(output):
    """For each step, the masked text and the trained text, as the margin tells them apart."""
    for step in re.split(r"\nStep \d+ of .*", output)[1:]:
        yield tuple("".join(re.findall(f"{bar} (.*)", step)).replace("↵", "\n") for bar in "│┃")


def test_many_bad_rows_give_one_screen(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", [chat(f"{n} <bos>", "<eos>" if n % 2 else "Yes.") for n in range(3000)])
    lines = cli("validate", path).stdout.splitlines()
    assert len(lines) < 20
    assert lines[0] == f"{path}:2  error  control-text-in-output"
    assert lines[3].startswith("  And 1,499 more, at line 4, 6")
    assert "3,000 records: 1,500 usable, 1,500 rejected. 1,500 errors, 3,000 warnings." in lines


def test_what_was_done_on_purpose_is_counted(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": [user("?"), model("No.", reasoning_content="Hm.")]}])
    assert "thoughts removed: 1" in cli("validate", path, "--thinking", "off").stdout


def test_without_colour_inspect_shows_exactly_the_prompts_and_completions(cli, tmp_path):
    record = episode(text="One\n\nmoment.")
    record["messages"][1]["reasoning_content"] = "Ask the probe."
    output = cli("inspect", write(tmp_path / "a.jsonl", [record]), "--full", "--model", "tiny").stdout
    assert "\x1b" not in output
    assert list(sections(output)) == render(record, "tiny")


def test_a_long_conversation_is_shown_in_linear_space(cli, tmp_path):
    messages = [message for n in range(200) for message in chat(f"Question {n}?")["messages"]]
    output = cli("inspect", write(tmp_path / "a.jsonl", [{"messages": messages}])).stdout
    assert output.count("Question 0?") == 1 and "Step 200 of 200" in output and "assumes E2B or E4B" in output


def test_spelled_tokens_look_different_from_real_ones(cli, tmp_path):
    assert "[text: <turn|>]?<turn|>" in cli("inspect", write(tmp_path / "a.jsonl", [chat("<turn|>?")])).stdout


def test_a_terminal_gets_colour(cli, tmp_path):
    output = cli("inspect", write(tmp_path / "a.jsonl", [chat()]), env={"FORCE_COLOR": "1", "TERM": "xterm"}).stdout
    assert re.search(r"\x1b\[32m[^\x1b]*Yes\.", output) and re.search(r"\x1b\[2m[^\x1b]*Is the kiln", output)


@pytest.mark.parametrize("command", ["validate", "inspect"])
def test_data_cannot_send_escapes_to_the_terminal(command, cli, tmp_path):
    path = write(tmp_path / "a\x1b[2J.jsonl", [episode({HOSTILE: HOSTILE}, result=HOSTILE, name=HOSTILE)])
    output = cli(command, path, color=True).stdout
    assert "[bold]x" in output
    assert not re.search("[\x1b\x07\x9b\r\u202e]", re.sub(r"\x1b\[\d+m", "", output))


def test_a_record_is_chosen_by_row_by_line_or_by_where(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", [chat("First?", reward=0), chat("Second?", reward=1)])
    for flags in (["--row", 1], ["--line", 2], ["--where", "reward>=1"]):
        assert "Second?" in cli("inspect", path, *flags).stdout
    result = cli("inspect", path, "--row", 2)
    assert result.exit_code == 2 and "0 to 1" in result.stderr


def test_a_rejected_record_is_shown_with_its_faults(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", [chat(answer="a <turn|>"), chat(answer=""), {"messages": 3}])
    results = [cli("inspect", path, "--row", row) for row in range(3)]
    assert [result.exit_code for result in results] == [1, 1, 1]
    assert "a [text: <turn|>]" in results[0].stdout and "control-text-in-output" in results[0].stdout
    assert results[1].stdout.count("empty-answer") == 1


def test_tokenised_rows_are_shown_with_their_labels(cli, tmp_path):
    convert_data([chat()], tmp_path / "out", "tiny")
    assert "trained ┃ Yes.<turn|>" in cli("inspect", tmp_path / "out").stdout
