import json
import re
import shutil
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

from gemma4_ft import Gemma4Error, MemoryOptions, parse_completion, plan_recipe, train_recipe
from gemma4_ft.check.shapes import Shape
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.engine.memory import GIB
from gemma4_ft.files import bundled
from gemma4_ft.recipe.presets import bundled_names, load_recipe
from gemma4_ft.recipe.run import Run
from gemma4_ft.train.callbacks import Progress
from tests.support.models import SIZES, relative_error
from tests.support.runs import learned, write_recipe

MEDIA = re.compile("image|speech|transcribe")


@pytest.mark.parametrize("name", [name for name in bundled_names() if name != "demo"])
def test_every_bundled_recipe_runs(cli, checkpoint, tmp_path, name):
    model = checkpoint("E2B") if MEDIA.search(name) else "tiny"
    result = cli("train", name, f"model={model}", f"output={tmp_path}", "batch_size=2", "trainer.max_steps=1")
    assert result.exit_code == 0, result.output
    assert all(tensor.any() for tensor in learned(tmp_path).values())
    assert "has findings" not in result.stderr


def test_the_demo_halves_the_held_out_loss_and_makes_a_call_that_stops(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, run = cli("train", "demo"), Run("runs/demo")
    first, *_, last = history = run.history()
    assert (first["step"], last["step"]) == (0, history[-2]["step"])
    assert last["eval_loss"] < first["eval_loss"] / 2
    answer = result.stdout.partition("Tuned model:\n")[2].partition("\n")[0]
    assert answer.endswith("<|tool_response>")
    assert [call.name for call in parse_completion(answer).calls] in (["tide"], ["wind"], ["ferry"])
    assert re.search(r"loss \S+ +[\d,]+ tokens/s +\d+% saved by sharing +\S+ left", result.stderr)
    assert (run.folder / "report.html").read_text().count("<polyline") == 4
    assert load_recipe(run.folder / "recipe.yaml") == run.recipe


@pytest.mark.parametrize("size", SIZES)
def test_each_size_trains_in_four_bits_and_says_how_much_is_quantised(cli, checkpoint, tmp_path, size):
    experts = size == "26B-A4B"
    recipe = write_recipe(tmp_path, 4, {"max_steps": 4, "learning_rate": 0.02}, lora={"r": 4, "experts": experts})
    result = cli("train", recipe, f"model={checkpoint(size)}", "quantize=4bit")
    assert re.search(r"bfloat16, \d\d% of the weights in 4 bits", result.stderr)
    assert ("experts adapted" in result.stderr) == experts
    history = Run(tmp_path / "run").history()
    assert history[-1]["loss"] < history[0]["loss"]


def test_a_run_starts_from_an_earlier_adapter(tmp_path):
    recipe = write_recipe(tmp_path)
    first = train_recipe(recipe)
    overrides = [
        f"lora.start_from={first.folder}",
        "lora.r=8",
        f"output={tmp_path / 'next'}",
        "trainer.learning_rate=1e-5",
    ]
    assert 0 < relative_error(learned(train_recipe(recipe, overrides).folder), learned(first.folder)) < 0.05
    with pytest.raises(Gemma4Error, match="would replace"):
        train_recipe(recipe, overrides[:1], overwrite=True)
    assert first.finished


@pytest.mark.parametrize(
    ("override", "says"),
    [
        ("batchsize=4", "Did you mean 'batch_size'"),
        ("format.thinkin=on", "Did you mean 'thinking'"),
        ("format.thinking=yes", "format.thinking cannot be 'yes'"),
        ("data=[{path: a, wieght: 2}]", "Did you mean 'weight'"),
        ("lora.use_dorra=true", "Did you mean 'use_dora'"),
        ("lora.target_modules=[q_proj, qkv_proj]", "'qkv_proj' matches nothing"),
        ("lora.target_modules=[lm_head]", "matches nothing"),
        ("lora.experts=true", "only 26B-A4B has experts"),
        ("lora.init_lora_weights=pissa", "changes the base weights"),
        ("lora.modules_to_save=[lm_head]", "stay frozen"),
        ("trainer.learning_rte=1e-4", "Did you mean 'learning_rate'"),
        ("trainer.learning_rate=fast", "trainer.learning_rate cannot be 'fast'"),
        ("trainer.lr_scheduler_type=cosin", "cosine"),
        ("trainer.packing=true", "replaces packing"),
        ("trainer.gradient_accumulation_steps=4", "set batch_size"),
        ("trainer.use_liger_kernel=true", "fused head"),
        ("trainer.label_smoothing_factor=0.1", "plain cross-entropy"),
        ("trainer.neftune_noise_alpha=5", "noise"),
        ("trainer.report_to=tensorbord", "tensorboard"),
        ("trainer.push_to_hub=true", "gemma4-ft export"),
        ("precision=fp16", "precision cannot be 'fp16'"),
        ("memory.limit=lots", "like 24GB"),
        ("data=missing.jsonl", "missing.jsonl"),
        ("batch_size", "key=value"),
        ("--model=tiny", "Write model=VALUE"),
        ("--last-turn-only", "Write format.last_turn_only=VALUE"),
        ("--dry-rum", "--dry-run"),
    ],
)
def test_a_mistake_in_a_recipe_gets_one_line_and_a_way_out(cli, tmp_path, override, says):
    result = cli("train", "demo", f"output={tmp_path / 'run'}", override)
    assert (result.exit_code, says in result.stderr.splitlines()[-1]) == (2, True), result.stderr
    assert not (tmp_path / "run").exists()


def test_a_model_of_another_family_is_named_as_such(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3"}')
    result = cli("train", "chat", f"model={tmp_path}", f"output={tmp_path / 'run'}")
    assert (result.exit_code, "not Gemma 4" in result.stderr) == (1, True)


def test_yaml_is_read_as_people_write_it(tmp_path):
    (tmp_path / "train.jsonl").touch()
    text = "extends: 31b\ndata: train.jsonl\noutput: out\nformat: {thinking: off}\ntrainer: {learning_rate: 5e-5}\n"
    (tmp_path / "mine.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    recipe = load_recipe(tmp_path / "mine.yaml", ["format.system=Note: be brief"])
    assert (recipe.format.thinking, recipe.format.system) == ("off", "Note: be brief")
    assert recipe.trainer == {"learning_rate": 5e-5, "max_grad_norm": 0.3}
    assert recipe.data[0].path == str(tmp_path / "train.jsonl")


def test_a_key_that_stands_twice_is_refused_and_an_empty_section_changes_nothing(tmp_path):
    text = "extends: chat-31b\ntrainer:\n  # max_steps: 3\nlora: &shape {r: 4}\nmemory:\n"
    (path := tmp_path / "mine.yaml").write_text(text)
    assert load_recipe(path).trainer == load_recipe("chat-31b").trainer
    path.write_text(text + "lora: {alpha: 8}\n")
    with pytest.raises(Gemma4Error, match=r"mine\.yaml:6 .* lora is set twice"):
        load_recipe(path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    recipe = load_recipe("demo", ["model=~/base", "output=~/run", "lora.start_from=~/old", "media_root=~/media"])
    paths = recipe.model, recipe.output, recipe.lora.start_from, recipe.media_root
    assert paths == tuple(str(tmp_path / name) for name in ("base", "run", "old", "media"))


def test_the_schema_accepts_the_bundled_files_and_refuses_a_misspelt_key(cli):
    schema = json.loads(cli("train", "--schema").stdout)
    for path in [*bundled("recipes").glob("*.yaml"), *bundled("configs").glob("*.yaml")]:
        jsonschema.validate(yaml.safe_load(path.read_text()), schema)
    for wrong in ({"batchsize": 4}, {"format": {"thinkin": "on"}}, {"data": [{"path": "a", "wieght": 2}]}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schema)


def test_gradients_are_clipped_and_a_spike_is_logged(capsys):
    assert plan_recipe("demo").recipe.trainer.get("max_grad_norm", 1) > load_recipe("chat-31b").trainer["max_grad_norm"]
    logs = {"loss": 1.0, "grad_norm": 312.0, "tokens_per_second": 1.0, "work_saved": 0.0}
    history = [{"grad_norm": 0.8}] * 9 + [logs]
    state, progress = (
        SimpleNamespace(is_world_process_zero=True, global_step=0, max_steps=99, log_history=history),
        Progress(),
    )
    progress.on_train_begin(None, state, None)
    state.global_step = 10
    progress.on_log(SimpleNamespace(max_grad_norm=1.0), state, None, logs)
    assert "gradient norm spiked to 312" in capsys.readouterr().err


def test_report_to_reaches_tensorboard(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train_recipe(write_recipe(tmp_path, trainer={"report_to": "tensorboard"}))
    (events,) = run.folder.rglob("events.out.*")
    logged = reader.EventAccumulator(str(events)).Reload().Scalars("train/loss")
    assert [event.value for event in logged] == pytest.approx([entry["loss"] for entry in run.history()])


@pytest.fixture(params=["own", "published"])
def full_size(request, tmp_path):
    """Maps a size to a folder with its real widths, and no weights."""

    def own(size):
        folder = shutil.copytree(tiny_folder(), tmp_path / size, ignore=shutil.ignore_patterns("*.safetensors"))
        Shape(size).config().save_pretrained(folder)
        return folder

    return own if request.param == "own" else request.getfixturevalue("hub").get


def test_a_dry_run_needs_no_weights_and_says_what_would_fit(cli, full_size, tmp_path):
    command = (
        "train",
        "chat",
        f"model={full_size('31B')}",
        f"output={tmp_path / 'run'}",
        "--dry-run",
        "--memory",
        "24GB",
    )
    too_big, fits = cli(*command), cli(*command, "quantize=4bit")
    assert (too_big.exit_code, "would fit with quantize=4bit" in too_big.stderr, fits.exit_code) == (1, True, 0)
    assert re.search(
        r"\d+ conversations; tokens: [\d,]+ answer.*\d optimizer steps.*GiB weights", fits.stdout, re.DOTALL
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("size", "longest", "gib"),
    [("E2B", 2048, 4), ("E4B", 2048, 6), ("26B-A4B", 2048, 16), ("31B", 2048, 22), ("31B", 16384, 40)],
)
def test_there_is_a_plan_within_the_documented_memory(full_size, size, longest, gib):
    overview = plan_recipe("chat", [f"model={full_size(size)}", "quantize=4bit", "memory.limit=80GB"])
    assert overview.footprint.plan(gib * GIB, longest, MemoryOptions()).total <= gib * GIB
