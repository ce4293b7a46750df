import json

import pyarrow.parquet as pq
import pytest

from gemma4_ft import Gemma4Error, convert_data
from tests.support.conversations import chat_record, read_jsonl

ROWS = [chat_record(f"q{number}", "a") | {"id": number} for number in range(40)]


def written(tmp_path, rows, **settings):
    convert_data(iter(rows), tmp_path / "out", to="messages", keep="id", overwrite=True, **settings)
    return [row["id"] for row in read_jsonl(tmp_path / "out")]


def test_dedupe_keeps_the_first_of_exact_repeats_in_any_dialect(tmp_path):
    others = [{"prompt": "q0", "completion": answer, "id": answer} for answer in ("a", "b", "<think>t</think>a")]
    assert written(tmp_path, ROWS[:2] + others + ROWS[:2], dedupe=True) == [0, 1, "b", "<think>t</think>a"]


def test_a_sample_keeps_the_input_order_and_does_not_depend_on_it(tmp_path):
    sample = written(tmp_path, ROWS, sample=10)
    assert sample == sorted(sample) != list(range(10)) and len(sample) == 10
    assert written(tmp_path, ROWS[::-1] * 2, sample=10, dedupe=True) == sample[::-1]
    assert written(tmp_path, ROWS, sample=10, seed=1) != sample
    assert len(written(tmp_path, ROWS, sample=99)) == 40


def test_each_side_of_a_split_into_tokens_has_its_own_counts_and_the_kept_column(tmp_path):
    summary = convert_data(ROWS * 2, tmp_path / "out", "tiny", dedupe=True, split=0.25, keep=["id"])
    sides = [pq.read_table(folder).to_pydict() for folder in (tmp_path / "out", summary.held_out_output)]
    assert sorted(sides[0]["record"] + sides[1]["record"]) == list(range(40))
    assert (summary.kept, summary.counts["steps"], summary.counts["repeats left out"]) == (40, 40, 40)
    for side, name in zip(sides, ("out", "out.eval"), strict=True):
        manifest = json.loads((tmp_path / name / ".manifest.json").read_text())
        assert manifest["records"]["kept"] == manifest["counts"]["steps"] == len(side["record"])
        assert side["id"] == list(map(str, side["record"]))


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"keep": "idd"}, "No record has the column"),
        ({"keep": "messages"}, "of its own"),
        ({"split": 5}, "such as 0.05"),
        ({"sample": 0}, "number of records"),
        ({"sample": 1, "split": 0.5}, "too small"),
    ],
)
def test_a_mistake_is_explained_and_nothing_is_written(tmp_path, settings, says):
    with pytest.raises(Gemma4Error, match=says):
        convert_data(ROWS, tmp_path / "out", to="messages", **settings)
    assert not list(tmp_path.iterdir())


def test_a_kept_column_of_prose_needs_no_ignore_and_one_that_is_read_stays_read(tmp_path):
    row = {"question": "Tide?", "answer": "Low.", "remark": "The harbour master told us so on the telephone today."}
    convert_data([row], tmp_path / "out", to="messages", keep=["remark", "question"])
    assert read_jsonl(tmp_path / "out") == [
        chat_record("Tide?", "Low.") | {key: row[key] for key in ("remark", "question")}
    ]
