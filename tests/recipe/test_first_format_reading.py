"""A run of 0.2.0 trained failed episodes and the prompts of pairs, so it goes on reading its data that way."""

import shutil
from pathlib import Path

import pytest

from gemma4_ft import Gemma4Error, train_recipe
from gemma4_ft.evaluate.cases import load_cases
from gemma4_ft.model.served import open_model
from gemma4_ft.recipe.run import Run
from tests.support.conversations import read_jsonl, write_jsonl


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / "0.2.0", tmp_path / "project"))
    return read_jsonl(Path("log.jsonl"))


def test_it_continues_and_is_evaluated_with_its_failed_episodes_and_the_prompts_of_its_pairs(rows):
    """0.2.0 made the same trees of these rows as of the stored ones."""
    run = Run("run")
    losses, places = run.held_out_losses(), [case.place for case in load_cases(open_model("run")).steps]
    *prompt, answer = rows[2]["messages"]
    rows = [row | {"reward": 0} for row in rows]
    rows[2] = {"prompt": prompt, "chosen": [answer], "rejected": [answer | {"content": "stay"}]}
    write_jsonl(Path("log.jsonl"), rows)
    shutil.rmtree(run.adapter)
    train_recipe("recipe.yaml")
    assert run.held_out_losses() == pytest.approx(losses, rel=1e-4)
    assert [case.place for case in load_cases(open_model("run")).steps] == places


def test_it_is_refused_with_a_way_on_if_its_data_now_reads_otherwise(rows):
    write_jsonl(Path("log.jsonl"), [row | {"system": "Be brief."} for row in rows])
    with pytest.raises(Gemma4Error, match=r"differs in the training data.*finish with gemma4-ft 0\.2\.0"):
        train_recipe("recipe.yaml")
