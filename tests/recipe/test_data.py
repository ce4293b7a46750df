from collections import Counter

import numpy as np
import pytest
from datasets import Dataset

from gemma4_ft import FormatOptions, Gemma4Error, Source, convert_data
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.recipe.data import load_trees
from gemma4_ft.recipe.split import split
from gemma4_ft.train.batching import Batches
from tests.support.conversations import records, write_jsonl


def load(data, group_by=None, **options):
    conversions = []
    source = Source(data, options=FormatOptions(**options))
    trees = load_trees(source, Checkpoint("tiny"), group_by=group_by, report=conversions.append)
    return trees, len(conversions)


def test_data_is_converted_once_and_never_served_stale(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "tide", "arguments": {}}}]}
    rows = [{"messages": [{"role": "user", "content": str(tmp_path)}, call]}]
    data, tools = write_jsonl(tmp_path / "data.jsonl", rows), write_jsonl(tmp_path / "tools.jsonl", [{"name": "tide"}])
    seen = [load(data), load(data), load(data, system="Be brief."), load(data, tools=str(tools))]
    write_jsonl(tools, [{"name": "tide", "description": "The tide."}])
    seen.append(load(data, tools=str(tools)))
    data.write_bytes(data.read_bytes().replace(b"tide", b"wind"))
    seen.append(load(data))
    assert [conversions for _, conversions in seen] == [1, 0, 1, 1, 1, 1]
    assert len({trees.fingerprint for trees, _ in seen}) == 5


def test_datasets_are_cached_by_content_and_streams_are_not_cached():
    rows = [{"prompt": "Cached?", "completion": "Yes."}, {"prompt": "Cached?", "completion": "No."}]
    table = Dataset.from_list(rows)
    assert [load(data)[1] for data in (table, Dataset.from_list(rows), table.select([1]))] == [1, 0, 1]
    assert load(rows[:1])[0].fingerprint != load(rows[1:])[0].fingerprint


def test_converted_data_must_match_the_model_and_the_options(tmp_path, hub):
    convert_data(records(3), tmp_path / "tree", "tiny", "tree", FormatOptions(thinking="off"))
    assert len(load(tmp_path / "tree")[0].table) == 3
    with pytest.raises(Gemma4Error, match="another value of thinking"):
        load(tmp_path / "tree", thinking="on")
    with pytest.raises(Gemma4Error, match="Convert it again"):
        load_trees(Source(tmp_path / "tree"), Checkpoint(hub["E2B"]))


@pytest.mark.parametrize("seed", range(5))
def test_a_split_keeps_duplicates_and_groups_on_one_side_across_sources(seed):
    first = [{"prompt": f"Question {n}", "completion": "Yes.", "case": n // 3} for n in range(90)]
    second = [{**row, "case": f"other {n}"} for n, row in enumerate(first[::2])]
    parts = [load(rows, "case")[0] for rows in (first, second)]
    sides = split(parts, 0.2, seed)
    for column in ("tree_hash", "tree_group"):
        train, held = ({value for part in side for value in part.column(column)} for side in sides)
        assert not train & held
    assert [sum(len(part.table) for part in side) for side in sides] == pytest.approx([108, 27], abs=4)


def test_an_epoch_shows_each_conversation_as_often_as_its_weight():
    weights, epochs = np.repeat([1, 2.5, 0.25], 8), []
    for epoch in range(2):
        batches = Batches(weights, 4, seed=0, epoch=lambda epoch=epoch: epoch)
        epochs.append(list(batches))
        assert epochs[-1] == list(batches)
        seen = Counter(row for batch in batches for row in batch)
        counts = [sorted(seen[row] for row in range(start, start + 8)) for start in (0, 8, 16)]
        assert counts == [[1] * 8, [2] * 4 + [3] * 4, [0] * 6 + [1] * 2]
    assert epochs[0] != epochs[1]


def test_files_in_the_home_folder_are_known_for_what_they_are(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    data, seen = write_jsonl(tmp_path / "data.jsonl", [{"prompt": "Tide?", "completion": "Low."}]), set()
    for name in ("tide", "wind"):
        write_jsonl(tmp_path / "tools.jsonl", [{"name": name}])
        seen.add(load(data, tools="~/tools.jsonl")[0].fingerprint)
    assert len(seen) == 2
    convert_data(data, tmp_path / "tokens", "tiny")
    assert len(load("~/tokens")[0].table) == 1
