"""The torch-free token counts are those of the real processors."""

import random

import numpy as np
import pytest
from PIL import Image
from transformers import AutoFeatureExtractor, AutoImageProcessor
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.media import Sizing
from gemma4_ft.format.options import IMAGE_BUDGETS
from tests.support.media import processor_of


@pytest.mark.parametrize("size", ["E2B", "12B"])
@pytest.mark.parametrize("budget", IMAGE_BUDGETS)
def test_image_lengths_equal_the_processors_at_every_budget(hub, size, budget):
    sizing, real = Sizing(Checkpoint(hub[size]).processor_config, budget), AutoImageProcessor.from_pretrained(hub[size])
    for shape in [(1, 1), (640, 480), (375, 500), (3000, 2), (3, 1000), (700, 490)]:
        output = real([Image.new("RGB", shape)], max_soft_tokens=budget)
        assert sizing.image_length(*shape) == output["num_soft_tokens_per_image"][0]


@pytest.mark.parametrize("budget", IMAGE_BUDGETS)
def test_image_lengths_round_as_the_processor_does(budget):
    draw, sizing = random.Random(0), Sizing({}, budget)
    shapes = [(round(8192 ** draw.random()), round(8192 ** draw.random())) for _ in range(5000)]
    for width, height in shapes + [(n * a, n * b) for n in range(1, 300) for a, b in [(7, 10), (14, 20), (35, 16)]]:
        rows, columns = get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
        assert sizing.image_length(width, height) == rows * columns // 48**2


@pytest.mark.parametrize("size", ["E2B", "12B"])
def test_audio_lengths_equal_the_processors(checkpoint, hub, size):
    sizing, processor = Sizing(Checkpoint(hub[size]).processor_config), processor_of(checkpoint(size))
    assert type(processor.feature_extractor) is type(AutoFeatureExtractor.from_pretrained(hub[size]))
    edges = [160 * frames + offset for frames in range(2, 20) for offset in (-1, 0, 1, 2)]
    for samples in [161, *edges, *random.Random(0).sample(range(3000, 99_000), 12), 479_999, 480_000]:
        ids = processor(text=["<|audio|>"], audio=[np.zeros(samples, np.float32)])["input_ids"][0]
        assert sizing.audio_length(samples) == list(ids).count(processor.audio_token_id)
    assert sizing.audio_length(int(sizing.most_seconds * sizing.rate)) == processor.audio_seq_length
