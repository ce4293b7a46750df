import shutil
from collections import Counter

import numpy as np
import pytest
from datasets import Dataset
from tokenizers import Tokenizer

from gemma4_ft import FormatOptions, Gemma4Error, ReadOptions, Source, convert_data
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.recipe.data import load_trees
from gemma4_ft.train.batching import Batches
from tests.support.conversations import chat_record, records, write_jsonl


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


def test_converted_data_must_match_the_model_and_the_options(tmp_path, checkpoint):
    convert_data(records(3), tmp_path / "tree", "tiny", "tree", FormatOptions(thinking="off"))
    assert len(load(tmp_path / "tree")[0].table) == 3
    with pytest.raises(Gemma4Error, match="another value of thinking"):
        load(tmp_path / "tree", thinking="on")

    other_tokens = shutil.copytree(checkpoint("tiny"), tmp_path / "model")
    library = Tokenizer.from_file(str(other_tokens / "tokenizer.json"))
    library.add_tokens(["<port>"])
    library.save(str(other_tokens / "tokenizer.json"))
    other_format = checkpoint("31B")  # the same tokenizer, and the empty channel
    for model in (other_tokens, other_format):
        with pytest.raises(Gemma4Error, match="Convert it again"):
            load_trees(Source(tmp_path / "tree"), Checkpoint(model))
    assert len(load_trees(Source(tmp_path / "tree"), Checkpoint(checkpoint("E2B"))).table) == 3


def test_the_cache_tells_apart_each_way_of_reading(tmp_path):
    rows = [{"a": f"{tmp_path} {n}", "b": f"b {n}", "c": f"c {n}", "n": n} for n in range(3)]
    data, columns = write_jsonl(tmp_path / "data.jsonl", rows), {"user": "a", "assistant": "b"}
    readings = [
        ReadOptions(map=columns, ignore=("c",)),
        ReadOptions(("n>0",), columns, ignore=("c",)),
        ReadOptions(map={"user": "b", "assistant": "a"}, ignore=("c",)),
    ]
    fingerprints = {load_trees(Source(data, reading=each), Checkpoint("tiny")).fingerprint for each in readings}
    assert len(fingerprints) == 3


@pytest.mark.parametrize("name", ["tree.arrow", ".manifest.json"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_cache_entry_is_built_again(tmp_path, monkeypatch, name, damage):
    monkeypatch.setenv("GEMMA4_FT_CACHE", str(tmp_path))
    data = write_jsonl(tmp_path / "data.jsonl", records(3))
    fingerprint = load(data)[0].fingerprint
    (file,) = tmp_path.glob(f"trees/*/{name}")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()
    if damage != "gone":
        file.write_bytes(content[:100] if damage == "cut" else content)
    again, conversions = load(data)
    assert (again.fingerprint, conversions) == (fingerprint, 1)


def test_the_cache_drops_what_was_used_longest_ago_to_stay_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMA4_FT_CACHE", str(tmp_path))
    files = [write_jsonl(tmp_path / f"{n}.jsonl", [chat_record(str(n), "Yes.")]) for n in range(3)]
    load(files[0])
    size = sum(path.stat().st_size for path in (tmp_path / "trees").rglob("*") if path.is_file())
    monkeypatch.setenv("GEMMA4_FT_CACHE_LIMIT", f"{2.5 * size / 1e9}GB")
    assert [load(files[n])[1] for n in (1, 0, 2, 0, 2, 1)] == [1, 0, 1, 0, 0, 1]


def test_a_source_never_copies_its_dataset():
    class Uncopyable(Dataset):
        def __deepcopy__(self, memo):
            raise AssertionError("copied")

    table = Dataset.from_list([{"prompt": "Copied?", "completion": "No."}])
    table.__class__ = Uncopyable
    source = Source(table).with_defaults(FormatOptions(), ReadOptions())
    assert source.data is table
    assert len(load_trees(source, Checkpoint("tiny")).table) == 1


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
