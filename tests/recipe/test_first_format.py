"""A run of 0.2.0 goes on as it began, though a new run would split, weigh and render its data otherwise."""

import shutil
from pathlib import Path

import pytest

from gemma4_ft import Gemma4Error, plan_recipe, train_recipe
from gemma4_ft.evaluate.cases import load_cases
from gemma4_ft.model.served import open_model
from gemma4_ft.recipe.run import Run
from tests.support.conversations import read_jsonl, write_jsonl
from tests.support.models import relative_error
from tests.support.runs import learned


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored" / "0.2.0", tmp_path / "project"))


def test_it_continues_on_its_own_split_and_options_to_its_own_adapter_and_losses():
    run = Run("run")
    adapter, losses, (held_out,) = learned(run.folder), run.held_out_losses(), run.record["eval_data"]
    shutil.rmtree(run.adapter)
    train_recipe("recipe.yaml")
    assert relative_error(learned(run.folder), adapter) < 1e-3
    assert run.held_out_losses() == pytest.approx(losses, rel=1e-4)
    assert (run.record["eval_data"][0]["records"], run.recipe.format.call_text) == (held_out["records"], "keep")

    train_recipe("recipe.yaml", overwrite=True)
    assert run.record["eval_data"][0]["records"] != held_out["records"]
    assert (run.record["format_version"], run.recipe.format.call_text) == (2, "both")


def test_eval_and_a_run_that_starts_from_it_leave_out_the_steps_that_it_trained():
    rows, held_out = read_jsonl(Path("log.jsonl")), Run("run").record["eval_data"][0]["records"]
    trained = {each.get("content") for n, row in enumerate(rows[:9]) if n not in held_out for each in row["messages"]}
    cases = load_cases(open_model("run"), "log.jsonl")
    assert cases.trained_on and cases.steps and not trained & {case.expected.text for case in cases.steps}
    overview = plan_recipe("recipe.yaml", ["lora.start_from=run", "output=next", "eval_data=0.7"])
    assert "were trained on are left out" in "".join(overview.lines())


def test_eval_refuses_its_data_once_the_rows_have_moved():
    write_jsonl(Path("log.jsonl"), read_jsonl(Path("log.jsonl"))[::-1])
    with pytest.raises(Gemma4Error, match="changed since training"):
        load_cases(open_model("run"))
