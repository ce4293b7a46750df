"""The examples in the documentation run, on a small model in place of the published one."""

import json
import re
import shlex
import shutil
from pathlib import Path
from pkgutil import resolve_name

import pytest

from gemma4_ft.files import bundled
from gemma4_ft.recipe.presets import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Downloads, servers and media have tests of their own.
ELSEWHERE = re.compile(r"llama-cpp|gguf|--server|photos|clips|Hub")


def blocks(page):
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def model(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(bundled("recipes") / "data" / "chat.jsonl", "train.jsonl")
    Path("data.csv").write_text("question,answer\nIs 91 prime?,No.\n")
    Path("fragen.csv").write_text("Frage;Antwort\nIst 91 prim?;Nein.\n")
    return str(checkpoint("tiny"))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run_in_order(cli, model, page):
    if "runs/demo" in page.read_text("utf-8"):
        assert cli("train", "demo", "trainer.max_steps=1", "eval_data=0.01").exit_code == 0
    for language, code in blocks(page):
        code = code.replace("google/gemma-4-E2B-it", model)
        if language == "python":
            exec(code, {})
        elif language == "yaml":
            Path("example.yaml").write_text(code)
            assert load_recipe("example.yaml").data
        for line in code.splitlines() if language == "sh" else ():
            words = shlex.split(line.partition(" > ")[0], comments=True)
            if words[:1] == ["gemma4-ft"] and not ELSEWHERE.search(line):
                quick = {"train": [f"model={model}", "trainer.max_steps=1"], "eval": ["--max-new-tokens=8"]}
                result = cli(*words[1:], *quick.get(words[1], []), input="")
                assert result.exit_code == 0, f"{line}\n{result.output}"


def test_the_notebook_runs_and_its_model_learns(model, capsys):
    cells, names = json.loads((ROOT / "examples" / "data_to_adapter.ipynb").read_bytes())["cells"], {}
    for cell in cells:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
    before, after = map(int, re.findall(r"right tool in (\d+) of 10", capsys.readouterr().out))
    assert before == 0 and after >= 9  # one port is nearly all held out, and the toy model misspells it


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_calls_that_the_architecture_page_names_exist():
    names = re.findall(
        r"`((?:read|pipeline|format|encode|recipe|model|engine|train)\.[\w.]+)`",
        (ROOT / "docs/architecture.md").read_text(),
    )
    assert len(names) > 8
    assert all(callable(resolve_name(f"gemma4_ft.{name}")) for name in names)


def test_the_shell_completes_options(cli):
    asked = {"_GEMMA4_FT_COMPLETE": "bash_complete", "COMP_WORDS": "gemma4-ft convert --to t", "COMP_CWORD": "3"}
    assert cli(env=asked, prog_name="gemma4-ft").stdout.split() == ["plain,tokens", "plain,tree", "plain,text"]
