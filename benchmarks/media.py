"""Training on images and on speech, beside TRL and plain transformers.

GEMMA4_FT_TEST_DATA=DIR python -m benchmarks.media

The model is E2B at its published widths with random weights. Its decoder, vocabulary and towers are cut in the same
proportion, the towers rounded up. No picture or sound occurs twice, so there is none to share. The baselines get one
sequence for each conversation, already decoded and processed, and recompute nothing. Our time includes the decoding.
"""

import argparse
import json
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import soundfile
import torch
from PIL import Image
from transformers import AutoConfig, AutoProcessor

from benchmarks.common import published, scratch, table, test_data, workload
from gemma4_ft import FormatOptions, ReadOptions, read_conversations
from gemma4_ft.check.checks import machine
from gemma4_ft.check.meters import clock, quiet
from gemma4_ft.check.shapes import Shape, random_model
from gemma4_ft.check.timing import Timing, restored, time_ours, time_trl, with_adapters
from gemma4_ft.encode.tree import MASKED, Tree, build_tree
from gemma4_ft.findings import Notes
from gemma4_ft.format.clean import clean_record
from gemma4_ft.model.device import Device
from gemma4_ft.pipeline.job import Job

DEVICE = Device.best()
Batch = dict[str, torch.Tensor]


def image_rows(count: int) -> list[Any]:
    """Public conversations about one picture, of one turn or several. Each gets its own crop of the picture."""
    corpus = test_data() / "corpus" / "multimodal"
    rows = [clean_record(each) for each in read_conversations(corpus / "xtuner_single_image.jsonl")]
    random.Random(0).shuffle(rows)
    rows = [json.loads(json.dumps(rows[number % len(rows)])) for number in range(count)]
    for number, row in enumerate(rows):
        part = next(part for part in row["messages"][0]["content"] if part["type"] == "image")
        picture, part["image"] = Image.open(corpus / part["image"]), str(scratch() / f"{number}.jpg")
        picture.crop((number, number, *picture.size)).save(part["image"])
    return rows


def speech_rows(count: int) -> list[Any]:
    """Clips of 3 to 15 seconds, cut from a looped recording, with 2.5 words of text for each second."""
    samples, rate = soundfile.read(test_data() / "corpus" / "multimodal" / "mllm_demo_data" / "3.flac")
    words = " ".join(row["messages"][-1]["content"] for row in workload("instruct")[:200]).split()
    draw, rows = random.Random(0), []
    for number in range(count):
        seconds, start, path = draw.uniform(3, 15), draw.randrange(len(words) - 40), scratch() / f"{number}.flac"
        soundfile.write(path, np.resize(np.roll(samples, 997 * number), int(seconds * rate)), rate)
        rows.append({"audio": str(path), "text": " ".join(words[start : start + round(2.5 * seconds)])})
    return rows


def cut_model(shape: Shape) -> Any:
    whole, config = AutoConfig.from_pretrained(published("E2B")), shape.config()
    share = config.text_config.num_hidden_layers / whole.text_config.num_hidden_layers
    for name in ("vision_config", "audio_config"):
        setattr(config, name, tower := getattr(whole, name))
        tower.num_hidden_layers = math.ceil(tower.num_hidden_layers * share)
    for name in ("image_token_id", "audio_token_id", "video_token_id"):
        setattr(config, name, getattr(whole, name) % shape.vocabulary)
    return random_model(config, torch.bfloat16, DEVICE.where)


def collate(processor: Any, pairs: Sequence[tuple[Any, Tree]], vocabulary: int) -> Batch:
    """The processor's own batch. The labels are those of our trees, so both sides train the same tokens."""
    texts = [processor.apply_chat_template(row["messages"], tokenize=False).removesuffix("\n") for row, _ in pairs]
    items = [[item for _, item in tree.media] for _, tree in pairs]
    if items[0][0].kind == "image":
        media = {"images": [[Image.open(item.source) for item in row] for row in items]}
    else:
        media = {"audio": [soundfile.read(item.source, dtype="float32")[0] for row in items for item in row]}
    batch = dict(processor(text=texts, **media, padding=True, padding_side="right", return_tensors="pt"))
    batch["input_ids"] %= vocabulary
    batch["labels"] = torch.full_like(batch["input_ids"], MASKED)
    for row, (_, tree) in enumerate(pairs):
        ((ids, labels, _),) = tree.rows()
        assert batch["input_ids"][row, : len(ids)].tolist() == ids.tolist()
        batch["labels"][row, : len(ids)] = torch.tensor(labels)
    return {name: tensor.to(DEVICE.where) for name, tensor in batch.items()}


def time_plain(model: Any, steps: Sequence[list[Batch]]) -> Timing:
    """A bare loop, which runs the head only where some row of the batch has a label."""
    marks, losses = [], []
    with restored(model):
        optimizer = torch.optim.AdamW([w for w in model.train().parameters() if w.requires_grad], 1e-5, fused=True)
        for batches in steps:
            total = sum(int((batch["labels"] != MASKED).sum()) for batch in batches)
            losses.append(0.0)
            for batch in map(dict, batches):
                labels = batch.pop("labels")[:, 1:]
                scored = (labels != MASKED).any(0).nonzero()[:, 0]
                with torch.autocast(DEVICE.where.type, torch.bfloat16):
                    logits = model(**batch, logits_to_keep=scored, use_cache=False).logits.float()
                loss = torch.nn.functional.cross_entropy(
                    logits.flatten(0, 1), labels[:, scored].flatten(), reduction="sum"
                )
                (loss / total).backward()
                losses[-1] += loss.item() / total
            optimizer.step()
            optimizer.zero_grad()
            marks.append(clock(DEVICE))
    return Timing(fmean(np.diff(marks)), 0, 0, losses, 0)


def measure(model: Any, shape: Shape, name: str, size: int, steps: int, batch_sizes: list[int]) -> Iterator[list[str]]:
    processor = AutoProcessor.from_pretrained(published("E2B"))
    options = FormatOptions(transcribe="English" if name == "speech" else None)
    job, pairs = Job(published("E2B"), options, ReadOptions(media_root=scratch())), []
    for row in (speech_rows if name == "speech" else image_rows)(size * steps):
        job.render(prepared := job.check(row, Notes()), Notes())
        tree = build_tree(prepared.steps)
        pairs.append((clean_record(prepared.conversation), replace(tree, ids=tree.ids % shape.vocabulary)))

    grouped = [sorted(pairs[at : at + size], key=lambda pair: len(pair[1].ids)) for at in range(0, len(pairs), size)]
    ours, _ = time_ours(model, processor, [[tree for _, tree in step] for step in grouped])
    yield [name, "gemma4-ft", f"{ours.seconds:.2f}", "", f"{ours.losses[0]:.3f}"]
    for rows in batch_sizes:
        batches = [
            [collate(processor, s[at : at + rows], shape.vocabulary) for at in range(0, size, rows)] for s in grouped
        ]
        # TRL has no collator for audio, so it is handed finished batches of both kinds.
        trl = time_trl(model, processor, batches, 1, 0, collate=lambda one: dict(one[0]))
        for side, theirs in (("TRL", trl), ("transformers", time_plain(model, batches))):
            figures = f"{theirs.seconds:.2f}", f"{theirs.seconds / ours.seconds:.2f}", f"{theirs.losses[0]:.3f}"
            yield [name, f"{side}, batches of {rows}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", default=["image", "speech"])
    parser.add_argument("--layers", type=int, default=7, help="of the decoder's 35")
    parser.add_argument("--conversations", type=int, default=4, help="in an optimizer step")
    parser.add_argument("--steps", type=int, default=3, help="optimizer steps, of which the first is not timed")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2], help="that the baselines try")
    options = parser.parse_args()
    quiet()
    model = with_adapters(cut_model(shape := Shape("E2B", options.layers)))
    vision, audio = model.config.vision_config.num_hidden_layers, model.config.audio_config.num_hidden_layers
    print(
        f"{machine(DEVICE)}\n{shape}; {vision} of 16 vision layers, {audio} of 12 audio layers; bf16, LoRA of rank 16"
    )
    table(
        f"{options.conversations} conversations in an optimizer step",
        ["Workload", "Trainer", "Seconds a step", "Our speed-up", "First loss"],
        (
            row
            for name in options.workloads
            for row in measure(model, shape, name, options.conversations, options.steps, options.batch_sizes)
        ),
    )


if __name__ == "__main__":
    main()
