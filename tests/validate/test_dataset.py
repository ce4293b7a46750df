import json
import shutil
import subprocess
import sys
import tracemalloc
from itertools import combinations

import pytest

from gemma4_ft import FormatOptions, Gemma4Error, InvalidData, ReadOptions, convert_data, validate_data
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.format.options import TRAINABLE
from tests.validate.records import call, chat, episode, model, tool, user, write


def places(summary):
    return [(finding.code, finding.line) for finding in summary.findings]


def test_a_duplicate_in_another_dialect_points_to_the_first(tmp_path):
    path = write(tmp_path / "a.jsonl", [chat("A"), chat("B"), {"prompt": "B", "completion": "Yes."}, chat("B", "No.")])
    summary = validate_data(path)
    assert places(summary) == [("duplicate-record", 3)] and f"{path}:2" in summary.findings[0].message


def test_evaluation_data_that_asks_what_is_trained_is_flagged(cli, tmp_path):
    train = write(tmp_path / "train.jsonl", [chat("Hot?"), chat("Is it  cold?")])
    held_out = write(tmp_path / "eval.jsonl", [chat("Wet?"), chat("is it cold?", "No."), chat("Hot?")])
    found = json.loads(cli("validate", train, "--eval", held_out, "--json").stdout)["findings"]
    assert [(f["code"], f["file"], f["line"]) for f in found] == [("eval-overlap", str(held_out), n) for n in (2, 3)]


def test_a_reward_column_warns_once_if_it_varies_and_is_unused():
    rows = [chat(f"{number}?", reward=1 + number % 2, score=5) for number in range(6)]
    assert places(validate_data(rows)) == [("unused-score", 2)]
    assert places(validate_data(rows, reading=ReadOptions(where=("reward>=0",)))) == []


def test_lengths_are_those_of_the_converted_rows_and_an_outlier_is_named(tmp_path):
    from pyarrow.parquet import read_table

    rows = [chat(f"{number}?") for number in range(150)] + [chat("x y " * 3000)]
    summary = validate_data(rows, "tiny")
    convert_data(rows, tmp_path / "out", "tiny")
    lengths = sorted(map(len, read_table(tmp_path / "out")["input_ids"].to_pylist()))
    assert (summary.lengths.percentile(50), summary.lengths.longest) == (lengths[75], lengths[-1])
    assert places(summary) == [("length-outlier", 151)]


@pytest.mark.parametrize("roles", [*combinations(TRAINABLE, 1), *combinations(TRAINABLE, 2)])
def test_without_a_model_validate_predicts_convert(roles, tmp_path):
    rows = [
        chat(),
        episode(),
        chat(answer="a <turn|>"),
        {"messages": [user("?"), model("No.", weight=0)]},
        {"messages": [user("?"), model("No.", reasoning_content="Hm."), user("?"), model("Yes.")]},
        {"messages": [user("?"), call({})], "tools": [tool()]},
    ]
    options = FormatOptions(train_on=roles)
    converted = convert_data(rows, tmp_path / "out", "tiny", "tree", options, skip_invalid=True)
    validated = validate_data(rows, options=options)
    del converted.counts["trained tokens"]
    assert (validated.findings, validated.statuses) == (converted.findings, converted.statuses)
    assert validated.counts == converted.counts


@pytest.mark.parametrize("rows", [[], [chat(label=False)]])
def test_data_that_leaves_nothing_fails_as_convert_does(rows, cli, tmp_path):
    assert cli("validate", write(tmp_path / "a.jsonl", rows)).exit_code == 1
    assert validate_data(rows).codes["no-usable-records"] == 1
    with pytest.raises(InvalidData):
        convert_data(rows, tmp_path / "out", "tiny")


def test_the_loaded_template_is_compared_and_its_hash_is_stored(tmp_path):
    folder = shutil.copytree(Checkpoint("tiny").folder, tmp_path / "model")
    template = Checkpoint("tiny").template(FormatOptions())

    def stored_hash(name):
        convert_data([chat()], tmp_path / name, folder)
        return json.loads((tmp_path / name / ".manifest.json").read_text())["template"]

    before = stored_hash("before")
    # The change shows only on this data, so the fixed probe cannot find it.
    (folder / "chat_template.jinja").write_text("{% if messages[0].content == 'Odd?' %}!{% endif %}" + template)
    assert stored_hash("after") != before
    with pytest.raises(Gemma4Error, match="--template current"):
        validate_data([chat("Odd?")], folder)


def test_json_has_every_finding_and_the_exit_status_follows_severity(cli, tmp_path):
    path = write(tmp_path / "a.jsonl", [chat(f"{number} <bos> é") for number in range(50)])
    result = cli("validate", path, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["records"], report["errors"], report["warnings"]) == (0, 50, 0, 50)
    assert [finding["line"] for finding in report["findings"]] == list(range(1, 51))
    assert report["findings"][0].keys() >= {"file", "line", "code", "severity", "message"}
    assert cli("validate", path, "--strict").exit_code == 1
    assert json.loads(cli("validate", write(path, [chat()]), "--json", "--strict").stdout)["findings"] == []
    assert cli("validate", write(path, [chat(), chat(answer="")])).exit_code == 1


def test_workers_find_what_one_process_finds(monkeypatch):
    monkeypatch.setattr("gemma4_ft.pipeline.stream._SECONDS_ALONE", 0)
    rows = [episode({"probe": number % 2500}) for number in range(3500)]
    assert validate_data(rows, workers=2) == validate_data(rows, workers=1)


def test_memory_does_not_grow_with_faulty_records():
    def peak(count):
        tracemalloc.start()
        summary = validate_data((chat(f"{number // 2} <bos>") for number in range(count)), examples=3, workers=1)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert summary.warnings == count * 3 // 2
        return size

    assert peak(24_000) < 1.2 * peak(8_000)


def test_validate_without_a_model_loads_no_heavy_library(tmp_path):
    path = write(tmp_path / "a.jsonl", [episode()])
    command = [sys.executable, "-X", "importtime", "-m", "gemma4_ft", "validate", path]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "msgspec" in loaded
    assert not loaded & {"torch", "numpy", "pyarrow", "jsonschema", "jinja2", "rich", "tokenizers"}
