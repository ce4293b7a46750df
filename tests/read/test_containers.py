import bz2
import gzip
import io
import json
import lzma
import pickle
import tracemalloc
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from gemma4_ft.conversation import Conversation, Model, User
from gemma4_ft.errors import Gemma4Error, UsageError
from gemma4_ft.read import read_records, source_files, source_size
from gemma4_ft.read.containers import json_text

ROWS = [{"question": 'Zoë, "a"; [b}\\', "answer": "007\n1.50"}, {"question": "Two", "answer": "2"}]
EXPECTED = [Conversation([User(row["question"]), Model(row["answer"])]) for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'question,answer\n"Zoë, ""a""; [b}\\","007\n1.50"\nTwo,2\n'


def separated(by):
    return CSV.replace("n,a", f"n{by}a").replace('","', f'"{by}"').replace("o,2", f"o{by}2")


TEXTS = {
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").rstrip(),
    "old-mac.jsonl": JSONL.replace("\n", "\r"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2),
    "row-a-line.json": "[\n" + JSONL.replace("\n", ",\n") + "]",
    "one-after-another.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "no-suffix": JSONL,
    "plain.csv": CSV,
    "table.txt": CSV,
    "excel.CSV": "\ufeffsep=;\r\n" + separated(";").replace("\n", "\r\n") + ";\r\n",
    "titled.csv": "Export of May, final\n,\n\n" + CSV.replace("question", "Question "),
    "spaced.csv": separated(", "),
    "plain.tsv": separated("\t"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them_read_alike(tmp_path, read_all, name):
    (tmp_path / name).write_bytes(TEXTS[name].encode())
    assert read_all(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("name", ["plain.jsonl", "pretty.json", "array.jsonl"])
@pytest.mark.parametrize("size", [70, 71, 72, 73, 74, 75, 76, 77])
def test_records_may_straddle_the_chunks_that_are_read(tmp_path, read_all, monkeypatch, name, size):
    monkeypatch.setattr(json_text, "_CHUNK", size)
    (tmp_path / name).write_text(TEXTS[name] * 20, "utf-8")
    assert read_all(tmp_path / name) == EXPECTED * 20


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_are_unpacked_and_cut_ones_refused(tmp_path, read_all, suffix, pack):
    for name, text in (("a.jsonl", JSONL), ("a.csv", CSV)):
        (path := tmp_path / f"{name}.{suffix}").write_bytes(packed := pack(text.encode()))
        assert read_all(path) == EXPECTED
        path.write_bytes(packed[:-9])
        with pytest.raises(Gemma4Error, match="cannot be read"):
            list(read_records(path))


def test_folders_globs_archives_and_lists_are_read_in_order(tmp_path, read_all):
    (tmp_path / "b").mkdir()
    (tmp_path / "a.jsonl").write_text(json.dumps(ROWS[0]))
    pq.write_table(pa.Table.from_pylist(ROWS[1:]), tmp_path / "b" / "part.parquet")
    (tmp_path / "README.md").write_text("Notes")
    (tmp_path / ".hidden.json").write_text("{")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("inner/a.csv", CSV)
    for sources in (tmp_path, f"{tmp_path}/**/*", [tmp_path / "a.jsonl", ROWS[1:]], tmp_path / "all.zip", iter(ROWS)):
        assert read_all(sources) == EXPECTED
    assert source_files(tmp_path) == (files := [tmp_path / "a.jsonl", tmp_path / "b" / "part.parquet"])
    assert source_size(tmp_path) == sum(file.stat().st_size for file in files)
    assert source_files([tmp_path, ROWS]) is source_size("-") is None


@pytest.mark.parametrize("text", [JSONL, CSV])
def test_standard_input_is_read(read_all, monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert read_all("-") == EXPECTED


def test_datasets_are_read_live_and_saved(tmp_path, read_all):
    import datasets

    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk(tmp_path)
    assert read_all(dataset) == read_all(tmp_path) == read_all(dataset.to_iterable_dataset()) == EXPECTED
    assert read_all(dataset.select([1, 0])) == EXPECTED[::-1]
    with pytest.raises(UsageError, match="me/set:train"):
        read_all("me/set")
    with pytest.raises(UsageError, match="train, test"):
        read_all(datasets.DatasetDict(train=dataset, test=dataset))


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.jsonl",
            b'{"q": "x\n\n{"q":"\xe9","a":"y"}\n{"q":"x","a":"y"}',
            {1: ["invalid-json"], 3: ["not-utf8"], 4: []},
        ),
        ("a.json", b'[\n{"q": x},\n7,\n{"q":"x",\n"a":"y"}]', {2: ["invalid-json"], 3: ["not-a-conversation"], 4: []}),
        ("a.json", b'[\n{"q":"x","a":"y"},\n{"q": "x', {2: [], 3: ["invalid-json"]}),
        ("a.csv", b'q,a\nx,y,z\n"x"y,z\n"x\nx",y\nx,y\n', {2: ["ragged-row"], 3: ["ragged-row"], 4: [], 6: []}),
    ],
)
def test_a_bad_row_has_its_line_and_stops_no_other(tmp_path, codes, name, content, expected):
    (tmp_path / name).write_bytes(content)
    records = pickle.loads(pickle.dumps(list(read_records(tmp_path / name))))
    assert {record.line: codes(record) for record in records} == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", JSONL.encode("utf-16"), "UTF-8"),
        ("a.csv", CSV.encode("cp1252"), "UTF-8"),
        ("a.jsonl", b"\n", "no records"),
        ("a.json", json.dumps(ROWS).encode()[:-1], "cut short"),
        ("a.parquet", b"PAR1 and no more", "Parquet"),
        ("a.xlsx", b"PK", "spreadsheet"),
    ],
)
def test_a_fault_of_the_whole_file_names_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Gemma4Error, match=cause):
        list(read_records(tmp_path / name))


def test_a_missing_path_is_refused_before_any_record_with_the_nearest_name(tmp_path):
    (tmp_path / "train.jsonl").write_text(JSONL, "utf-8")
    with pytest.raises(UsageError, match=r"Did you mean .*train\.jsonl"):
        next(read_records([tmp_path / "train.jsonl", tmp_path / "trian.jsonl"]))


@pytest.mark.parametrize("shape", ["{0}\n", "{0},"])
def test_memory_does_not_grow_with_the_file(tmp_path, shape):
    row = shape.format(json.dumps({"q": "x" * 10_000, "a": "y"}))
    (path := tmp_path / "big.json").write_text(row * 4000 if "\n" in shape else f"[{row * 4000}]")
    tracemalloc.start()
    count = sum(1 for _ in read_records(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 4000
    assert peak < path.stat().st_size / 4
