import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def record(name, properties, arguments):
    call = {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
    tool = {"name": name, "parameters": {"type": "object", "properties": properties}}
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


WEIGH = {"count": {"type": "integer"}, "unit": {"type": "string"}, "tare": {"type": "number", "nullable": True}}
RECORDS = [
    record("weigh", WEIGH, {"count": 2, "tare": None}),
    record("weigh", WEIGH, {"count": 1, "unit": "g", "tare": 0.5}),
    record("pour", {"count": {"type": "number", "description": "Cups."}, "into": {"type": "object"}}, {"count": 1.5}),
]


@pytest.mark.parametrize("container", ["parquet", "dataset", "exported"])
def test_a_row_of_a_table_reads_as_it_does_alone(tmp_path, read_all, container):
    import datasets

    table = pa.Table.from_pylist(RECORDS)
    assert table.to_pylist() != RECORDS
    pq.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    source = {"parquet": tmp_path / "a.parquet", "dataset": datasets.Dataset(table), "exported": tmp_path / "a.jsonl"}
    together = read_all(source[container])
    assert together == read_all(RECORDS)
    assert repr(together[0].steps[0].calls[0].arguments) == "{'count': 2, 'tare': None}"


def test_nulls_are_kept_where_no_table_has_been(read):
    arguments = {"unit": None, "undeclared": None}
    assert read(record("weigh", WEIGH, arguments)).steps[0].calls[0].arguments == arguments


def test_json_columns_of_datasets_are_opened(tmp_path, read_all):
    import datasets

    dataset = datasets.Dataset.from_list(RECORDS, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert read_all(dataset) == read_all(tmp_path / "a.parquet") == read_all(RECORDS)
