import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from gemma4_ft import Call, Conversation, Model, Result, System, User, train_recipe
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.export.commands import modelfile
from gemma4_ft.export.exporting import export_run
from gemma4_ft.findings import Notes
from gemma4_ft.format.adjust import adjust
from gemma4_ft.format.clean import clean_record
from gemma4_ft.format.render import Style, render_prompt, text_of
from gemma4_ft.model.served import Served, open_model

HISTORY = [
    User("Wind?"),
    Model("", "Ask.", [Call("wind", {"port": "Oban"})], [Result("wind", "9")]),
    Model("Nine.", "Tell."),
    User("And now?"),
]


@pytest.mark.parametrize("size", ["E2B", "12B"])
def test_the_small_files_keep_their_bytes(size, checkpoint, random_run, tmp_path):
    base = checkpoint(size)
    out = export_run(random_run(base)[0], tmp_path / "out").folder
    small = {path.name for path in base.iterdir()} - {"model.safetensors"}
    assert {"config.json", "generation_config.json", "processor_config.json", "chat_template.jinja"} < small
    assert all((out / name).read_bytes() == (base / name).read_bytes() for name in small)


@pytest.mark.parametrize(
    "options",
    [
        {"thinking": "on"},
        {"thinking": "on", "preserve_thinking": True},
        {"thinking": "off", "empty_thought": "always"},
        {"thinking": "off", "system": 'Say "é" \\n {{ 7 * 7 }} -%}\n😀 TEXT'},
    ],
)
def test_the_exported_template_gives_training_prompts_with_no_flag(options, checkpoint, random_run, tmp_path):
    run, _ = random_run(checkpoint("tiny"), recipe={"format": options})
    tokenizer, (options,) = AutoTokenizer.from_pretrained(export_run(run, tmp_path / "out").folder), run.formats
    for opening in ([], [System(" Be kind. ")]):
        sent = adjust(Conversation(opening + HISTORY), replace(options, system=None), [], Notes())
        trained = adjust(Conversation(opening + HISTORY), options, [], Notes())
        expected = text_of(render_prompt(trained, Style.of(trained, options, False)))
        for conversation in (sent, trained):
            messages = clean_record(conversation)["messages"]
            assert tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False) == expected


@pytest.mark.parametrize(("trained", "flag", "thinks"), [("on", "--no-thinking", False), ("off", "--thinking", True)])
def test_a_flag_overrules_the_runs_thinking_in_the_template(
    cli, checkpoint, random_run, tmp_path, trained, flag, thinks
):
    run, _ = random_run(checkpoint("tiny"), recipe={"format": {"thinking": trained}})
    assert cli("export", run.folder, "-o", tmp_path / "out", flag).exit_code == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert ("<|think|>" in tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)) == thinks


def test_an_older_template_is_replaced_by_the_one_that_training_used(checkpoint, random_run, tmp_path):
    base = shutil.copytree(checkpoint("tiny"), tmp_path / "base")
    (base / "chat_template.jinja").write_text("{{ messages }}")
    out = export_run(random_run(base, recipe={"format": {"template": "current"}})[0], tmp_path / "out").folder
    assert (out / "chat_template.jinja").read_text() == (checkpoint("tiny") / "chat_template.jinja").read_text()


def test_the_card_has_the_recipe_and_commands_but_no_text_token_or_path(checkpoint, random_run, tmp_path):
    recipe = {
        "data": [{"path": "/home/SECRET/data.jsonl", "where": ["customer=SECRET"]}],
        "eval_group": "SECRET",
        "lora": {"r": 4, "start_from": "/home/SECRET/run"},
        "format": {"system": "SECRET policy", "tools": "/home/SECRET/tools.json", "call_text": "drop"},
        "trainer": {"learning_rate": 0.003, "hub_token": "hf_SECRET", "run_name": "SECRET", "optim": "sgd"},
    }
    run, _ = random_run(checkpoint("tiny"), recipe=recipe)
    card = (export_run(run, tmp_path / "My Model; rm").folder / "README.md").read_text()
    assert "SECRET" not in card and str(tmp_path.parent) not in card
    for part in ("learning_rate: 0.003", "optim: sgd", "call_text: drop", "f00d", "with empty content"):
        assert part in card
    for part in ("--reasoning off", "ollama create my-model-rm ", "content-format string", "--max-lora-rank 8"):
        assert part in card


def test_adapters_on_experts_are_served_merged_only(checkpoint, random_run, tmp_path):
    export = export_run(random_run(checkpoint("26B-A4B"), experts=True)[0], tmp_path / "out")
    assert any("experts" in warning and "merged" in warning for warning in export.warnings)
    assert "--enable-lora" not in (export.folder / "README.md").read_text()


def test_the_adapter_lists_its_targets_by_their_published_names(checkpoint, random_run):
    run, _ = random_run(checkpoint("31B"))
    targets = json.loads((run.adapter / "adapter_config.json").read_text())["target_modules"]
    published = load_file(checkpoint("31B") / "model.safetensors")
    assert isinstance(targets, list) and all(f"{target}.weight" in published for target in targets)


@pytest.mark.parametrize(
    ("size", "options", "renderer", "parser"),
    [
        ("E4B", {}, "gemma4-small", "gemma4-no-thinking"),
        ("12B", {"thinking": "on"}, "gemma4-large", "gemma4"),
        ("31B", {"empty_thought": "never"}, "gemma4-small", "gemma4-no-thinking"),
    ],
)
def test_the_modelfile_names_renderer_and_parser(size, options, renderer, parser, checkpoint, random_run):
    run, _ = random_run(checkpoint(size), recipe={"format": options})
    assert f"RENDERER {renderer}\nPARSER {parser}\n" in modelfile(open_model(run))


def test_a_system_text_cannot_add_lines_to_the_modelfile(checkpoint, random_run):
    run, _ = random_run(checkpoint("tiny"), recipe={"format": {"system": 'a"""\nFROM other'}})
    assert "other" not in modelfile(open_model(run))


def test_a_missing_program_is_named_before_any_work(cli, learnt, tmp_path, monkeypatch):
    monkeypatch.delenv("GEMMA4_FT_LLAMA_CPP", raising=False)
    result = cli("export", learnt.folder, "-o", tmp_path / "new" / "out", "--to", "gguf")
    assert result.exit_code == 1 and "convert_hf_to_gguf.py" in result.stderr and "--install-llama-cpp" in result.stderr
    (tmp_path / "convert_hf_to_gguf.py").write_text("raise SystemExit('no such tensor')")
    monkeypatch.setenv("GEMMA4_FT_LLAMA_CPP", str(tmp_path))
    monkeypatch.setenv("PATH", "")
    result = cli("export", learnt.folder, "-o", tmp_path / "new" / "out", "--to", "gguf", "--type", "Q4_K_M")
    assert result.exit_code == 1 and "llama-quantize" in result.stderr
    assert not (tmp_path / "new").exists()

    result = cli("export", learnt.folder, "-o", tmp_path / "new" / "out", "--to", "gguf")
    assert result.exit_code == 1 and "no such tensor" in result.stderr
    assert not any((tmp_path / "new").iterdir())


def test_only_an_export_is_ever_replaced_and_only_when_asked(cli, learnt, tmp_path):
    out = tmp_path / "out"
    assert "vllm serve" in cli("export", learnt.folder, "-o", out).stdout
    assert "--overwrite" in cli("export", learnt.folder, "-o", out).stderr
    assert cli("export", learnt.folder, "-o", out, "--overwrite").exit_code == 0
    assert "base model" in cli("export", learnt.folder, "-o", out, "--overwrite", "--model", out).stderr
    assert "not an export" in cli("export", learnt.folder, "-o", learnt.folder, "--overwrite").stderr


@pytest.mark.parametrize("command", [["eval"], ["chat"], ["export", "-o", "out"]])
def test_a_folder_that_is_no_finished_run_is_explained(command, cli, learnt, tmp_path):
    assert "is not a run" in cli(*command, tmp_path).stderr
    shutil.copy(learnt.folder / "run.json", tmp_path)
    assert "no adapter yet" in cli(*command, tmp_path).stderr


def test_a_run_thinks_if_its_data_does_though_no_thought_is_trained(tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text(json.dumps({"prompt": "Is 91 prime?", "completion": "<think>7 times 13.</think>No."}))
    overrides = [f"data={data}", f"output={tmp_path / 'run'}", "model=tiny", "eval_data=null", "format.train_on=answer"]
    assert open_model(train_recipe("chat", overrides)).thinking


@pytest.mark.parametrize("first_release", [False, True])
def test_overwriting_an_export_keeps_what_the_user_added_or_edited(learnt, tmp_path, first_release):
    out = export_run(learnt, tmp_path / "out").folder
    if first_release:
        (out / ".gemma4-ft-export").write_text("")
    (out / "results").mkdir()
    theirs = {"model-q4.gguf": "weights", "results/scores.txt": "scores", "README.md": "my card"}
    for name, content in theirs.items():
        (out / name).write_text(content)
    before = {path.name for path in out.iterdir()}
    export_run(learnt, out, overwrite=True)
    assert {path.name for path in out.iterdir()} == before | {"README.2.md"}
    assert [(out / name.replace(".md", ".2.md")).read_text() for name in theirs] == list(theirs.values())


def test_a_model_without_a_run_or_an_adapter_is_exported_too(checkpoint, tmp_path):
    out = export_run(Served(Checkpoint(checkpoint("tiny"))), tmp_path / "out").folder
    assert (out / "model.safetensors").read_bytes() == (checkpoint("tiny") / "model.safetensors").read_bytes()
    assert "adapter" not in (out / "README.md").read_text()
