"""Media as people have it, through convert and inspect."""

import json
import re
import shutil
import subprocess
import sys
from base64 import b64decode, b64encode
from io import BytesIO

import datasets
import pyarrow as pa
import pytest
import soundfile
from PIL import Image

from gemma4_ft import FormatOptions, ReadOptions, convert_data, render
from gemma4_ft.encode import store
from gemma4_ft.files import bundled
from tests.support.conversations import read_jsonl, write_jsonl
from tests.support.media import audio, chat, image, media_trees, picture, sound


def stored_trees(data, target, model, **settings):
    convert_data(data, target, model, "tree", overwrite=True, **settings)
    table = datasets.Dataset.from_file(str(target / store.TREE_FILE)).with_format("arrow")
    return [store.tree_of(table[row]) for row in range(len(table))]


def seen(tree):
    steps = zip(tree.sequences(), tree.step_media(), strict=True)
    return [(ids.tolist(), [(start, item.identity) for start, item in runs]) for (_, ids, _), runs in steps]


def test_every_way_to_give_media_gives_the_same_tree(checkpoint, folder, tmp_path):
    png, wav = b64encode(picture()).decode(), b64encode(sound()).decode()
    answer = {"role": "model", "parts": [{"text": "Yes."}]}
    inline = [
        {"inlineData": {"mimeType": kind, "data": data}} for kind, data in (("image/png", png), ("audio/wav", wav))
    ]
    rows = [
        chat([image("a.png"), "Same?", audio("a.wav")], "Yes."),
        {**chat("<image>Same?<audio>", "Yes."), "images": ["a.png"], "audios": ["a.wav"]},
        {**chat("<|image|>Same?<|audio|>", "Yes."), "image": "a.png", "audio": "a.wav"},
        {"question": "Same?", "answer": "Yes.", "image": f"data:image/png;base64,{png}", "audio": "a.wav"},
        {"contents": [{"role": "user", "parts": [inline[0], {"text": "Same?"}, inline[1]]}, answer]},
    ]
    table = {"question": ["Same?"], "answer": ["Yes."], "image": [{"bytes": picture(), "path": "elsewhere.png"}]}
    table["audio"] = [{"bytes": None, "path": str(folder / "a.wav")}]
    features = {"question": datasets.Value("string"), "answer": datasets.Value("string")}
    features = datasets.Features(features | {"image": datasets.Image(), "audio": datasets.Audio()})
    dataset = datasets.Dataset(
        pa.table(table).cast(features.arrow_schema), info=datasets.DatasetInfo(features=features)
    )
    dataset.to_parquet(folder / "rows.parquet")
    sources = [write_jsonl(folder / "rows.jsonl", rows), dataset, folder / "rows.parquet"]
    first, *others = stored_trees(sources, tmp_path / "out", checkpoint("E2B"), reading=ReadOptions(media_root=folder))
    assert [item.kind for _, item in first.media] == ["image", "audio"]
    assert [seen(tree) for tree in others] == [seen(first)] * 6


def with_tool_picture():
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {}}}
    row = chat([image("a.png"), "And now?"], "Changed.", ["Hear this.", audio("a.wav")], "A tone.")
    row["messages"][1:1] = [
        {"role": "assistant", "reasoning_content": "Look again.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "Here."}, image("b.png")]},
    ]
    return row | {"tools": [{"name": "look", "description": "Take a picture."}]}


def test_a_picture_in_a_tool_result_keeps_its_place_and_is_never_trained(checkpoint, folder):
    roles = "system,user,result,thought,answer,call"
    (tree,) = media_trees([with_tool_picture()], checkpoint("E2B"), folder, train_on=roles)
    config = json.loads((checkpoint("E2B") / "config.json").read_text())
    names = [[item.source[-5:] for _, item in runs] for runs in tree.step_media()]
    assert names == [["a.png"], ["a.png", "b.png"], ["a.png", "b.png", "a.wav"]]
    for (_, ids, trained), runs in zip(tree.sequences(), tree.step_media(), strict=True):
        for start, item in runs:
            assert (ids[start : start + item.length] == config[f"{item.kind}_token_id"]).all()
            assert not trained[start - 1 : start + item.length + 1].any()


def test_tokens_keep_their_media_even_after_rows_without_any(checkpoint, cli, folder, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_BATCH_BYTES", 1)
    data = write_jsonl(folder / "rows.jsonl", [chat("Hi.", "Hello."), with_tool_picture(), chat("Bye.", "Bye.")])
    result = cli("convert", data, "-m", checkpoint("E2B"), "-o", tmp_path / "tokens")
    assert "columns images and audios" in result.output
    table = datasets.load_dataset(str(tmp_path / "tokens"), split="train")
    assert [(len(row["images"]), len(row["audios"])) for row in table] == [(0, 0), (2, 0), (2, 1), (0, 0)]
    direct = stored_trees(data, tmp_path / "tree", checkpoint("E2B"))
    restored = [tree for _, tree, *_ in store.trees_of_tokens(tmp_path / "tokens")]
    assert [seen(tree)[-1] for tree in restored] == [seen(tree)[-1] for tree in direct]
    assert cli("validate", tmp_path / "tokens").exit_code == 0


def test_clean_records_keep_paths_as_they_were_written(checkpoint, folder, tmp_path):
    data = write_jsonl(folder / "rows.jsonl", [row := chat([image("a.png"), "What?"], "That.")])
    convert_data(data, tmp_path / "out.jsonl", checkpoint("E2B"), "messages", FormatOptions(max_length=999))
    assert read_jsonl(tmp_path / "out.jsonl") == [row]


def test_the_speech_prompts_are_the_trained_ones_to_the_letter(shared):
    block = re.findall(r"```\n(  Transcribe .*?)\n  ```", (shared / "DESIGN.md").read_text("utf-8"), re.DOTALL)
    plain, translating = (re.sub("(?m)^  ", "", text) for text in block)
    row = {"id": 7, "audio": "a.wav", "sentence": "Guten\nTag.", "translation": "Good day."}
    for options, prompt, answer in [
        ({}, plain.format(LANGUAGE="German"), "Guten Tag."),
        (
            {"translate": "English"},
            translating.format(SOURCE_LANGUAGE="German", TARGET_LANGUAGE="English"),
            "Guten Tag.\nEnglish: Good day.",
        ),
    ]:
        (step,) = render(row, "google/gemma-4-E2B-it", FormatOptions(transcribe="German", **options))
        assert step == (f"<bos><|turn>user\n{prompt}<|audio|><turn|>\n<|turn>model\n", f"{answer}<turn|>")


def test_speech_tables_take_other_column_names_and_report_empty_cells(codes):
    rows = [{"Datei": "a.wav", "de": "Ja.", "en": "Yes."}, {"Datei": "b.wav", "de": "Nein.", "en": " "}]
    options = FormatOptions(transcribe="German", translate="English")
    assert codes(rows, options=options, map={"audio": "Datei", "text": "de", "response": "en"}) == ["not-a-speech-row"]


@pytest.fixture
def page(cli, folder, tmp_path):
    data = write_jsonl(folder / "rows.jsonl", [chat([image("a.png"), "What?", audio("a.wav")], "That.")])
    assert "[image a.png: 266 tokens]" in cli("inspect", data).output
    assert cli("inspect", data, "--html", tmp_path / "page.html").exit_code == 0
    return tmp_path / "page.html"


def test_the_page_embeds_the_picture_and_the_sound(page):
    shown, played = (BytesIO(b64decode(data)) for data in re.findall(r'src="data:.*?,(.*?)"', page.read_text("utf-8")))
    assert Image.open(shown).size == (64, 48)
    assert soundfile.info(played).duration == pytest.approx(1, abs=0.1)


def test_a_browser_shows_the_picture_and_can_play_the_sound(page):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium, args=flags).new_page()
        tab.goto(page.as_uri())
        assert tab.locator("img").evaluate("image => image.naturalWidth") == 64
        assert (
            tab.locator("audio").evaluate("async sound => (sound.muted = true, await sound.play(), sound.duration)")
            > 0.9
        )


def test_media_commands_need_no_torch_and_text_needs_no_media_extra(checkpoint, tmp_path):
    script = """
import sys
from gemma4_ft.cli import main
model, data, out = sys.argv[1:]
def run(name, *flags):
    for command in (["validate"], ["inspect", "--html", f"{out}/a.html"], ["convert", "-o", f"{out}/{name}"]):
        try:
            main([*command, f"{data}/{name}", "-m", model, *flags])
        except SystemExit as stop:
            assert not stop.code
run("chat.jsonl")
assert not {"PIL", "soundfile", "soxr"} & sys.modules.keys()
run("buoys.jsonl")
run("speech.csv", "--transcribe", "English")
assert not {"torch", "torchvision"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, checkpoint("E2B"), bundled("recipes") / "data", tmp_path], check=True)
