"""What a release stored opens in every later one. `stored/N` was written by the first release of format version N.

Never write those files again. A new version gets a new folder, from the commands in `stored/1/made-by.sh`.
"""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from datasets import load_dataset

from gemma4_ft import Gemma4Error, plan_recipe, train_recipe
from gemma4_ft.encode import store
from gemma4_ft.recipe import run
from tests.support.models import relative_error
from tests.support.runs import learned

STORED = Path(__file__).parent / "stored"


@pytest.fixture(autouse=True, params=range(1, max(store.FORMAT_VERSION, run.FORMAT_VERSION) + 1))
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / str(request.param), tmp_path / "project"))


@pytest.mark.parametrize("data", ["data.jsonl", "tokens", "tree"])
def test_stored_data_and_its_recipe_train_the_stored_adapter(data):
    """On the rows of the stored run, since a new run may hold out others."""
    held_out = run.Run("run").record["eval_data"][0]["records"]
    (trees,) = plan_recipe("run/recipe.yaml", [f"data={data}", "eval_data=null"]).train
    rows = [row for row, record in enumerate(trees.column("record")) if record not in held_out]
    with patch("gemma4_ft.recipe.run_data.load_trees", return_value=trees.select(rows)):
        again = train_recipe("run/recipe.yaml", ["eval_data=null", "output=again"])
    assert relative_error(learned(again.folder), learned(Path("run"))) < 1e-3


@pytest.mark.parametrize("release", [2], indirect=True)
@pytest.mark.parametrize("data", ["data.jsonl", "tokens", "tree"])
def test_the_hashes_that_decide_the_split_never_change(release, data):
    overview, stored = plan_recipe("run/recipe.yaml", [f"data={data}"]), run.Run("run")
    assert overview.held_out[0].column("record").tolist() == stored.record["eval_data"][0]["records"]
    assert stored.trained_steps.has(overview.train[0].step_keys()).all()


def test_stored_tokens_open_in_datasets_and_pass_the_audit(cli):
    assert set(load_dataset("tokens", split="train")["record"]) == set(range(8))
    assert cli("validate", "tokens", "--strict").exit_code == 0


def test_a_stored_checkpoint_continues_to_the_stored_adapter(cli):
    finished = learned(Path("run"))
    shutil.rmtree("run/adapter")
    assert "Continuing from run/checkpoint-1" in cli("train", "run/recipe.yaml").stderr
    assert relative_error(learned(Path("run")), finished) < 1e-3


def test_a_stored_run_is_evaluated_to_its_logged_loss_and_exported(cli):
    kinds = json.loads(cli("eval", "run", "--json", "--max-new-tokens", 2).stdout)["models"]["tuned"]["loss"].values()
    loss = sum(kind["loss"] * kind["tokens"] for kind in kinds) / sum(kind["tokens"] for kind in kinds)
    assert loss == pytest.approx(run.Run("run").held_out_losses()[-1], rel=1e-4)
    assert cli("export", "run", "-o", "merged").exit_code == 0


@pytest.mark.parametrize("file", ["run/run.json", "tree/.manifest.json"])
def test_a_later_format_and_a_damaged_file_are_named_as_such(file):
    later = json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99})
    for content, message in ((later, "newer gemma4-ft"), (later[:40], "not valid JSON")):
        Path(file).write_text(content)
        with pytest.raises(Gemma4Error, match=message):
            train_recipe("run/recipe.yaml", ["data=tree"])
