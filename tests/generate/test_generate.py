import random
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.generate import decoding
from gemma4_ft.generate.decoding import Generator
from gemma4_ft.model import experts
from gemma4_ft.model.device import Device
from gemma4_ft.model.quantization import bitsandbytes
from gemma4_ft.model.served import open_model
from gemma4_ft.model.tuned import load_tuned
from tests.support.models import SIZES


def branching_prompts():
    """Shorter and longer than the window, with repeats, and some that begin others."""
    draw = random.Random(0)
    trunk = draw.choices(range(30, 400), k=90)
    cuts = [(90, 0), (90, 0), (70, 9), (70, 0), (30, 1), (5, 3), (0, 2), (1, 40)]
    return [[2, *trunk[:shared], *draw.choices(range(30, 400), k=own)] for shared, own in cuts]


@pytest.mark.parametrize("size", ["tiny", *SIZES])
@torch.no_grad()
def test_every_token_is_the_one_that_plain_transformers_prefers(size, checkpoint, random_run, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK", 32)
    monkeypatch.setattr(decoding, "_ROUND", 7)
    run, plain = random_run(checkpoint(size), experts=size == "26B-A4B", recipe={"precision": "fp32"})
    generator = Generator(
        load_tuned(open_model(run, thinking=False)), Checkpoint(checkpoint(size)).tokenizer, batch_size=5
    )
    prompts, limits, states = branching_prompts(), [30, 3, 12, 1, 9, 28, 16, 5], []
    generator.decoder.module.norm.register_forward_hook(lambda module, inputs, output: states.extend(output))
    for prompt, limit, ids in zip(prompts, limits, generator.complete(prompts, limits), strict=True):
        assert not generator.stops & set(ids[:-1]) and (len(ids) == limit or ids[-1] in generator.stops)
        output = plain.get_decoder()(input_ids=torch.tensor([prompt + ids[:-1]]))
        expected = output.last_hidden_state[0, -len(ids) :]
        assert plain.lm_head(expected).argmax(1).tolist() == ids
        # A random model repeats itself, so its tokens alone would hide a fault.
        distances = (expected[:, None] - torch.stack(states)).norm(dim=2).amin(1)
        assert (distances / expected.norm(dim=1)).max() < 1e-3


def test_a_shared_beginning_is_read_once(checkpoint, random_run):
    _, model = random_run(checkpoint("tiny"))
    generator, seen = Generator(model, Checkpoint("tiny").tokenizer), []
    generator.decoder.module.embed_tokens.register_forward_pre_hook(
        lambda module, inputs: seen.append(inputs[0].numel())
    )
    generator.complete([[*range(30, 230), first, 40] for first in range(50, 60)], [1] * 10)
    assert sum(seen) == 200 + 10 * 2


def test_little_memory_makes_batches_smaller_and_changes_nothing(checkpoint, random_run, monkeypatch):
    generator = Generator(random_run(checkpoint("tiny"))[1], Checkpoint("tiny").tokenizer)
    expected, rows = generator.complete(branching_prompts(), [4] * 8), []
    generator.model.lm_head.register_forward_pre_hook(lambda module, inputs: rows.append(len(inputs[0])))
    monkeypatch.setattr(Device, "free_memory", lambda device: 0)
    assert generator.complete(branching_prompts(), [4] * 8) == expected
    assert set(rows) == {1}


def test_sampling_varies_and_never_gives_a_suppressed_token(checkpoint, random_run):
    generator = Generator(random_run(checkpoint("tiny"))[1], Checkpoint("tiny").tokenizer, temperature=2.0)
    generator.model.generation_config.suppress_tokens = list(range(300))
    tokens = [ids[0] for ids in generator.complete([[2, 40]] * 30, [1] * 30)]
    assert len(set(tokens)) > 3 and min(tokens) >= 300


@torch.no_grad()
def test_sampling_draws_from_the_distribution_of_plain_transformers(checkpoint, random_run, monkeypatch):
    """The soft cap keeps the order of the logits, so no greedy test can see it."""
    _, model = random_run(checkpoint("E2B"))
    generator = Generator(model, Checkpoint("tiny").tokenizer, temperature=4.0)
    generator.model.generation_config.update(top_k=20, top_p=0.9, suppress_tokens=None)
    prompt, drawn_from, multinomial = [2, *range(40, 60)], [], torch.Tensor.multinomial
    settings = {"do_sample": True, "temperature": 4.0, "return_dict_in_generate": True, "output_scores": True}
    (scores,) = model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=1, **settings).scores

    def noting(probabilities, count):
        drawn_from.append(probabilities)
        return multinomial(probabilities, count)

    monkeypatch.setattr(torch.Tensor, "multinomial", noting)
    generator.complete([prompt], [1])
    assert 1 < scores.isfinite().sum() < 20
    torch.testing.assert_close(drawn_from, [scores.softmax(1)], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("quantize", [False, True])
@torch.no_grad()
def test_a_few_tokens_read_only_their_own_experts(checkpoint, random_run, quantize, monkeypatch):
    run, _ = random_run(checkpoint("26B-A4B"), experts=True, recipe={"precision": "fp32"})
    module = load_tuned(open_model(run), quantize).model.model.language_model.layers[0].experts
    hidden, chosen, shares = torch.randn(2, 64), torch.tensor([[4, 1], [0, 1]]), torch.rand(2, 2)
    expected = experts.experts_forward(module, hidden, chosen, shares)[:1]
    monkeypatch.setattr(experts, "dense", lambda weight: pytest.fail("every expert was unpacked"))
    torch.testing.assert_close(experts.experts_forward(module, hidden[:1], chosen[:1], shares[:1]), expected)


def test_decoding_uses_the_four_bit_kernel_and_never_cudnn(checkpoint, random_run):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if "scaled_dot_product" in str(operation):
                seen.add(("cudnn", torch.backends.cuda.cudnn_sdp_enabled()))
            return operation(*args, **kwargs or {})

    model, library = load_tuned(open_model(random_run(checkpoint("tiny"))[0]), quantize=True), bitsandbytes()
    with Watch(), patch.object(library, "matmul_4bit", wraps=library.matmul_4bit) as kernel:
        Generator(model, Checkpoint("tiny").tokenizer).complete([[2]], [1])
    assert seen == {("cudnn", False)}
    assert kernel.call_count == sum(isinstance(module, library.nn.Linear4bit) for module in model.modules())
