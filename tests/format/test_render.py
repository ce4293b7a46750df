"""Our steps against Google's template, and against the outside yardstick, which is built on it alone."""

import json
import shutil
from functools import cache
from itertools import product

import pytest
from datasets import load_dataset
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from gemma4_ft import FormatOptions, convert_data, render
from tests.support.conversations import read_jsonl, records, write_jsonl

WORKLOADS = ("instruct", "chat", "tools", "shared_tools", "agent", "reasoning")
FAMILIES = {"E2B": "small", "31B": "large"}
EMPTY = "<|channel>thought\n<channel|>"


@pytest.fixture(scope="module")
def agree(hub, serving_view, tmp_path_factory):
    """Assert that `steps` is the yardstick's output, and that `tokens` holds them as the library encodes them."""
    from gemma4_ft.encode.checkpoint import Checkpoint

    library = Tokenizer.from_file(str(hub["E2B"] / "tokenizer.json"))
    checkpoint = cache(lambda size: Checkpoint(hub[size]))

    @cache
    def piece(text):
        return library.encode(text, add_special_tokens=False).ids

    def ids(text):
        """The library never merges across a special token, so long prompts can be encoded by turn, and cached."""
        first, *rest = text.split("<|turn>")
        return [number for part in [first, *(f"<|turn>{part}" for part in rest)] for number in piece(part)]

    def check(data, size, **options):
        folder = tmp_path_factory.mktemp("render")
        expected = [
            {"record": number, "prompt": prompt, "completion": completion}
            for number, record in enumerate(read_jsonl(data))
            for prompt, completion in serving_view(record, FAMILIES[size], **options)
        ]
        for kind in ("steps", "tokens"):
            convert_data(data, folder / kind, checkpoint(size), kind, FormatOptions(**options))
        assert (folder / "steps").read_bytes() == write_jsonl(folder / "expected", expected).read_bytes()

        rows = []
        for step in expected:
            prompt, completion = ids(step["prompt"]), ids(step["completion"])
            latest = rows[-1] if rows and rows[-1]["record"] == step["record"] else None
            joins = latest and prompt[: len(latest["input_ids"])] == latest["input_ids"]
            labels = rows.pop()["labels"] if joins else []
            labels += [-100] * (len(prompt) - len(labels)) + completion
            rows.append({"record": step["record"], "input_ids": prompt + completion, "labels": labels})
        assert load_dataset(str(folder / "tokens"), split="train").to_list() == rows

    return check


@pytest.mark.parametrize(("workload", "size"), list(product(WORKLOADS, FAMILIES)))
def test_the_workloads_are_trained_as_served(agree, shared, workload, size):
    agree(shared / "workloads" / f"{workload}.jsonl", size)


@pytest.mark.parametrize(
    ("size", "thinking", "empty_thought", "preserve"),
    list(product(FAMILIES, ["auto", "on", "off"], ["auto", "always", "never", "every-turn"], [False, True])),
)
def test_random_conversations_are_trained_as_served(agree, tmp_path, size, thinking, empty_thought, preserve):
    rows = records(25, seed=json.dumps([size, thinking, empty_thought, preserve]))
    options = {"thinking": thinking, "empty_thought": empty_thought, "preserve_thinking": preserve}
    agree(write_jsonl(tmp_path / "data.jsonl", rows), size, **options)


def test_clean_messages_mean_to_the_yardstick_what_the_input_means(serving_view, tmp_path):
    rows = records(200)
    convert_data(rows, tmp_path / "clean.jsonl", to="messages")
    for before, after in zip(rows, read_jsonl(tmp_path / "clean.jsonl"), strict=True):
        assert list(serving_view(after, "large")) == list(serving_view(before, "large"))


@pytest.fixture(params=["own", "published"])
def folder_of(request):
    """Maps a size to its small files. Ours hold the copy of Google's template that trl ships."""
    return request.getfixturevalue("checkpoint") if request.param == "own" else request.getfixturevalue("hub").get


def plain_records(count):
    """Without what the template does not know: weights, summaries, and white space around a thought."""
    rows = records(count)
    for message in (message for row in rows for message in row["messages"]):
        for key in ("weight", "thought_summary"):
            message.pop(key, None)
        if "reasoning_content" in message:
            message["reasoning_content"] = message["reasoning_content"].strip()
    return rows


def thinks(row):
    return any("reasoning_content" in message for message in row["messages"])


@pytest.mark.parametrize(("size", "preserve"), list(product(FAMILIES, [False, True])))
def test_every_prompt_is_what_the_template_gives_for_the_messages_before_it(checkpoint, size, preserve):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint(size))
    for row in plain_records(40):
        messages, settings = row["messages"], {"enable_thinking": thinks(row), "preserve_thinking": preserve}
        places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        steps = render(row, checkpoint(size), FormatOptions(preserve_thinking=preserve))
        for place, step in zip(places, steps, strict=True):
            expected = tokenizer.apply_chat_template(
                messages[:place], row.get("tools"), tokenize=False, add_generation_prompt=True, **settings
            )
            if thinks(row) and "reasoning_content" not in messages[place]:  # its empty channel is context
                expected = expected.removesuffix("<|channel>thought\n") + EMPTY
            assert step.prompt == expected


def test_whole_text_is_what_the_template_gives(folder_of, tmp_path):
    rows = plain_records(100)
    convert_data(rows, tmp_path / "text.jsonl", "google/gemma-4-E2B-it", "text")
    tokenizer = AutoTokenizer.from_pretrained(folder_of("E2B"))
    for row, written in zip(rows, read_jsonl(tmp_path / "text.jsonl"), strict=True):
        settings = {"tokenize": False, "enable_thinking": thinks(row)}
        assert written["text"] == tokenizer.apply_chat_template(row["messages"], row.get("tools"), **settings)


@pytest.mark.parametrize(
    ("size", "has"), [("E2B", False), ("E4B", False), ("12B", True), ("26B-A4B", True), ("31B", True)]
)
def test_only_the_larger_sizes_get_the_empty_channel_by_name_by_template_and_by_config(folder_of, tmp_path, size, has):
    shutil.copy(folder_of(size) / "config.json", tmp_path)  # a base model has no template
    for model in (f"google/gemma-4-{size}-it", folder_of(size), tmp_path):
        (step,) = render({"prompt": "Hi", "completion": "Hello."}, model)
        assert step.prompt.endswith("<|turn>model\n" + EMPTY * has)


def test_render_reads_a_file_of_tools_as_it_is_now(tmp_path):
    record, options = {"prompt": "Tide?", "completion": "Low."}, FormatOptions(tools=str(tmp_path / "tools.json"))
    for name in ("tide", "wind"):
        (tmp_path / "tools.json").write_text(f'[{{"name": "{name}"}}]')
        assert f"declaration:{name}" in render(record, "google/gemma-4-E2B-it", options)[0].prompt
