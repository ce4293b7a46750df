"""Pictures and sounds of our own making, and the reference for media: the real processor and plain transformers."""

import json
from functools import cache
from io import BytesIO

import numpy as np
import soundfile
import torch
from PIL import Image
from transformers import AutoProcessor

from gemma4_ft import FormatOptions, ReadOptions
from gemma4_ft.encode.tree import build_tree
from gemma4_ft.findings import Notes
from gemma4_ft.pipeline.job import Job
from tests.support.models import gradients


def picture(seed=0, size=(64, 48), format="PNG", **settings):
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    Image.fromarray(pixels).resize(size).save(file := BytesIO(), format, **settings)
    return file.getvalue()


def sound(seed=0, seconds=1.0, rate=16_000, channels=1, format="WAV"):
    time = np.arange(round(seconds * rate)) / rate
    samples = 0.4 * np.sin(2 * np.pi * (220 + 70 * seed) * time * (1 + time / 9))
    soundfile.write(file := BytesIO(), np.repeat(samples[:, None], channels, 1), rate, format=format)
    return file.getvalue()


def image(source):
    return {"type": "image", "image": source}


def audio(source):
    return {"type": "audio", "audio": source}


def chat(*turns):
    """Turns alternate between user and model. A user's is text, or a list of text and media parts."""

    def content(turn):
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in turn]
        return turn if isinstance(turn, str) else parts

    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": content(t)} for n, t in enumerate(turns)]}


def media_trees(rows, model, root, **options):
    job, trees = Job(model, FormatOptions(**options), ReadOptions(media_root=root)), []
    for row in rows:
        prepared = job.check(row, notes := Notes())
        assert not notes.rejected, notes.findings
        job.render(prepared, notes)
        trees.append(build_tree(prepared.steps))
    return trees


@cache
def processor_of(folder):
    return AutoProcessor.from_pretrained(folder)


def served_steps(rows, folder, root, budget):
    """Each step of clean records as the checkpoint's template and processor give it, with labels."""
    import soxr

    processor = processor_of(folder)
    for row in json.loads(json.dumps(rows)):
        messages = row["messages"]
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            prompt = processor.apply_chat_template(messages[:at], add_generation_prompt=True, tokenize=False)
            parts = [part for m in messages[:at] if isinstance(m["content"], list) for part in m["content"]]
            images = [Image.open(root / part["image"]) for part in parts if part["type"] == "image"]
            files = [soundfile.read(root / p["audio"], dtype="float32", always_2d=True) for p in parts if "audio" in p]
            sounds = [soxr.resample(samples.mean(1), rate, 16_000) for samples, rate in files]
            inputs = processor(
                text=[prompt],
                images=[images] if images else None,
                audio=sounds or None,
                images_kwargs={"max_soft_tokens": budget},
                return_tensors="pt",
            )
            answer = processor.tokenizer.encode(messages[at]["content"].strip() + "<turn|>", add_special_tokens=False)
            answer = torch.tensor([answer])
            inputs["labels"] = torch.cat([torch.full_like(inputs["input_ids"], -100), answer], 1)
            for name, tail in (
                ("input_ids", answer),
                ("attention_mask", answer * 0 + 1),
                ("mm_token_type_ids", answer * 0),
            ):
                inputs[name] = torch.cat([inputs[name], tail], 1)
            yield inputs


def media_reference(model, steps):
    """The mean loss over all trained tokens and its gradients, one sequence at a time."""
    counts = [int((step["labels"] != -100).sum()) for step in steps]
    loss = 0.0
    for step, count in zip(steps, counts, strict=True):
        part = model(**step, use_cache=False).loss * count / sum(counts)
        part.backward()
        loss += part.item()
    return loss, gradients(model)
