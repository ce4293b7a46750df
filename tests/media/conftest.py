import pytest

from gemma4_ft import ReadOptions, validate_data
from tests.support.conversations import write_jsonl
from tests.support.media import picture, sound


@pytest.fixture
def folder(tmp_path):
    """A data folder with two pictures of one size and two sounds of one length."""
    (folder := tmp_path / "data").mkdir()
    for seed, name in enumerate("ab"):
        (folder / f"{name}.png").write_bytes(picture(seed))
        (folder / f"{name}.wav").write_bytes(sound(seed))
    return folder


@pytest.fixture
def codes(folder):
    def codes(rows, model=None, options=None, **reading):
        summary = validate_data(write_jsonl(folder / "rows.jsonl", rows), model, options, ReadOptions(**reading))
        return [finding.code for finding in summary.findings]

    return codes
