import shutil

import pytest
from datasets import Dataset, DatasetDict

from gemma4_ft import InvalidData, convert_data, validate_data
from tests.support.conversations import write_jsonl


def folder_of(root, names):
    for name in names.split():
        (root / "set" / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(root / "set" / name, [{"prompt": name, "completion": "Yes."}])
    return root / "set"


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl test.jsonl",
        "chats.jsonl chats.Val.jsonl",
        "data/train_sft-00000-of-00001.jsonl data/test_sft-00000-of-00001.jsonl",
        "a/part.jsonl dev/part.jsonl",
        "data.jsonl holdout.jsonl",
        "data.jsonl testSet.jsonl",
        "data.jsonl test_data.jsonl",
        "data.jsonl valdata2.jsonl",
        "chats.jsonl held-out-chats.jsonl",
        "chats.jsonl dev_chats.jsonl",
        "training_data/a.jsonl training_data/test.jsonl",
    ],
)
def test_a_folder_or_archive_with_a_held_out_split_is_not_trained_on(tmp_path, names):
    folder = folder_of(tmp_path, names)
    for source in (folder, *(shutil.make_archive(tmp_path / "archive", kind, folder) for kind in ("zip", "gztar"))):
        assert [finding.code for finding in validate_data(source).findings] == ["mixed-splits"]
        with pytest.raises(InvalidData, match=names.split()[1]):
            convert_data(source, tmp_path / "out", to="messages", skip_invalid=True)
    assert convert_data(f"{folder}/**", tmp_path / "out", to="messages").kept == 2


@pytest.mark.parametrize(
    "names", ["dev_ops.jsonl latest.jsonl", "test.jsonl validation.jsonl", "train-1.jsonl unit_test_train.jsonl"]
)
def test_a_folder_of_one_side_is_read_whole(tmp_path, names):
    assert convert_data(folder_of(tmp_path, names), tmp_path / "out", to="messages").kept == 2


def test_the_splits_that_datasets_saves_are_told_apart(cli, tmp_path):
    splits = {name: Dataset.from_list([{"prompt": name, "completion": "Yes."}]) for name in ("train", "test")}
    DatasetDict(splits).save_to_disk(tmp_path / "set")
    assert "mixed-splits" in cli("train", "demo", f"data={tmp_path / 'set'}", "--dry-run").stderr
    for pattern, records in (("train*", 1), ("**", 2)):
        summary = validate_data(f"{tmp_path}/set/{pattern}")
        assert (summary.kept, summary.errors) == (records, 0)


def test_rotated_files_are_read_and_other_suffixes_are_named(cli, tmp_path):
    folder = folder_of(tmp_path, "jan.jsonl feb.jsonl.1 mar.txt apr.jsonl.bak README.md photo.png")
    for source in (folder, f"{folder}/*", shutil.make_archive(tmp_path / "archive", "tar", folder)):
        summary = validate_data(source)
        (finding,) = summary.findings
        assert (summary.kept, finding.code) == (2, "skipped-file")
        assert [name in finding.message for name in ("mar.txt", "apr.jsonl.bak", "README", "png")] == [1, 1, 0, 0]
    assert "mar.txt" in cli("convert", folder, "--to", "messages", "-o", tmp_path / "out").stdout
