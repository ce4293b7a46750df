import json
import subprocess
import sys

import loky
import pytest

from gemma4_ft import FormatOptions, convert_data
from gemma4_ft.pipeline import stream
from gemma4_ft.pipeline.kinds import KINDS
from tests.support.conversations import chat_record, read_jsonl, records, write_jsonl

GOOD = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]}
BAD = {"messages": [*GOOD["messages"], {"role": "tool", "content": "14:05"}, GOOD["messages"][1]]}


@pytest.fixture
def mixed(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", [GOOD, BAD, GOOD])


@pytest.mark.parametrize("kind", KINDS)
def test_an_error_names_file_line_and_remedy_and_nothing_is_written(cli, mixed, tmp_path, kind):
    result = cli("convert", mixed, "--model", "tiny", "--to", kind, "-o", tmp_path / "out")
    assert result.exit_code == 1
    assert f"{mixed}:2  error  result-without-call" in result.stderr
    assert "--skip-invalid" in result.stderr
    assert list(tmp_path.iterdir()) == [mixed]


def test_skipped_records_are_kept_with_their_reasons_and_the_rest_keep_their_numbers(cli, mixed, tmp_path):
    assert cli("convert", mixed, "-m", "tiny", "--to", "steps", "-o", tmp_path / "out", "--skip-invalid").exit_code == 0
    assert [step["record"] for step in read_jsonl(tmp_path / "out")] == [0, 2]
    (rejected,) = read_jsonl(tmp_path / "out.rejected.jsonl")
    assert (rejected["line"], json.loads(rejected["record"])) == (2, BAD)
    assert "result-without-call" in [reason["code"] for reason in rejected["reasons"]]


@pytest.mark.parametrize("kind", ["tokens", "steps"])
def test_earlier_output_is_replaced_only_on_request_and_survives_a_failure(cli, mixed, tmp_path, kind):
    def content():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    command = ("convert", mixed, "-m", "tiny", "--to", kind, "-o", tmp_path / "out")
    cli(*command, "--skip-invalid")
    before = content()
    assert (cli(*command, "--skip-invalid").exit_code, cli(*command, "--overwrite").exit_code) == (2, 1)
    assert content() == before
    assert cli(*command, "--skip-invalid", "--overwrite", "--system", "Be brief.").exit_code == 0
    assert content() != before


def test_neither_the_input_nor_a_folder_of_other_files_is_ever_replaced(cli, mixed, tmp_path):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    for kind, output in (("messages", mixed), ("tokens", tmp_path), ("tokens", tmp_path / "notes")):
        result = cli("convert", mixed, "-m", "tiny", "--to", kind, "-o", output, "--overwrite", "--skip-invalid")
        assert result.exit_code == 2
    assert (len(read_jsonl(mixed)), (tmp_path / "notes" / "mine.txt").read_text()) == (3, "mine")


@pytest.mark.parametrize("kind", ["steps", "text", "gemma3"])
def test_plain_text_refuses_data_that_spells_a_control_token(cli, tmp_path, kind):
    data = write_jsonl(tmp_path / "data.jsonl", [{"prompt": "What is <bos>?", "completion": "A token."}])
    result = cli("convert", data, "-m", "tiny", "--to", kind, "-o", tmp_path / "out")
    assert (result.exit_code, "unrepresentable" in result.stderr) == (1, True)


def test_workers_give_the_same_bytes_and_findings(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_CHUNK_RECORDS", 7)
    monkeypatch.setattr(stream, "_SECONDS_ALONE", -1)
    submit = loky.ProcessPoolExecutor.submit

    def submit_and_wait(pool, *task):  # or this process would finish alone while the workers start
        (future := submit(pool, *task)).result()
        return future

    monkeypatch.setattr(loky.ProcessPoolExecutor, "submit", submit_and_wait)
    data = write_jsonl(tmp_path / "data.jsonl", [*records(60), BAD, *records(20, seed=1)])
    summaries = [convert_data(data, tmp_path / str(n), "tiny", "tree", skip_invalid=True, workers=n) for n in (1, 2)]
    assert summaries[0].findings == summaries[1].findings
    assert (tmp_path / "1" / "tree.arrow").read_bytes() == (tmp_path / "2" / "tree.arrow").read_bytes()


def test_data_commands_never_import_torch(tmp_path):
    data = str(write_jsonl(tmp_path / "data.jsonl", [GOOD]))
    commands = [[name, data, "-m", "tiny"] for name in ("validate", "inspect")]
    commands += [["convert", data, "-m", "tiny", "--to", kind, "-o", str(tmp_path / kind)] for kind in KINDS]
    script = f"""
import sys
from gemma4_ft.cli import main
for command in {[*commands, ["--help"]]!r}:
    try:
        main(command)
    except SystemExit as stop:
        assert not stop.code, command
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("model", "status", "remedy"),
    [
        ("no-such-folder", 2, "Give a folder"),
        ("google/gemma-4-unheard-of", 1, "Check the network"),
        ("OLD", 1, "not Gemma 4"),
    ],
)
def test_a_wrong_model_gets_one_sentence(cli, mixed, tmp_path, model, status, remedy):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    result = cli("convert", mixed, "-m", tmp_path if model == "OLD" else model, "-o", tmp_path / "out")
    assert (result.exit_code, remedy in result.stderr, result.stderr.count("\n")) == (status, True, 1)


@pytest.mark.parametrize("edit", [lambda text: text.replace("14:05", "15:00"), lambda text: text + "mine\n"])
def test_a_file_of_rejects_is_replaced_or_removed_only_while_it_is_as_we_wrote_it(mixed, tmp_path, edit):
    def convert(data):
        return convert_data(data, tmp_path / "out", to="messages", skip_invalid=True, overwrite=True).rejected_file

    rejects = convert(mixed)
    assert convert([BAD, GOOD, BAD]) == rejects and len(read_jsonl(rejects)) == 2
    assert convert([GOOD]) is None and not rejects.exists()
    rejects.write_text(edited := edit(convert(mixed).read_text()))
    assert convert([GOOD]) is None
    assert len(read_jsonl(convert(mixed))) == 1
    assert rejects.read_text() == edited


def test_overwriting_a_folder_keeps_the_files_that_the_user_put_there(tmp_path):
    convert_data([GOOD], tmp_path / "out", "tiny")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    convert_data([GOOD], tmp_path / "out", "tiny", "tree", overwrite=True)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"notes.txt", "tree.arrow", ".manifest.json"}


@pytest.mark.parametrize("kind", ["messages", "text", "gemma3", "steps"])
def test_a_step_that_is_dropped_for_its_length_is_not_written(tmp_path, kind):
    record, options = chat_record("Hi", "Hello.", "More?", "LONG " * 99), FormatOptions(max_length=50, overlong="drop")
    summary = convert_data([record], tmp_path / "out", "tiny", kind, options)
    written = (tmp_path / "out").read_text()
    assert (summary.counts["over-long steps dropped"], "Hello." in written, "LONG" in written) == (1, True, False)


def test_an_overlong_step_before_a_kept_one_is_written_switched_off(tmp_path):
    record = chat_record("Hi", f"<think>{'LONG ' * 99}</think>Hello.", "More?", "No.")
    convert_data([record], tmp_path / "out", "tiny", "messages", FormatOptions(max_length=70, overlong="drop"))
    assert [message.get("weight") for message in read_jsonl(tmp_path / "out")[0]["messages"]] == [None, 0, None, None]
