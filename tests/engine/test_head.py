import pytest
import torch
from torch.nn.functional import cross_entropy

from gemma4_ft.engine import head


def exact(hidden, weight, tokens, cap):
    logits = hidden.double() @ weight.double().T
    return -cross_entropy(logits if cap is None else cap * (logits / cap).tanh(), tokens, reduction="none")


def both(hidden, weight, tokens, cap):
    shares = torch.rand(len(tokens)) * (torch.arange(len(tokens)) >= 16)
    log_probs = [function(hidden.requires_grad_(), weight, tokens, cap) for function in (head.target_log_probs, exact)]
    return log_probs, [torch.autograd.grad((each * shares).sum(), hidden)[0].double() for each in log_probs]


@pytest.mark.parametrize("cap", [30.0, None])
def test_tiles_equal_the_whole_softmax_with_logits_far_beyond_the_cap(monkeypatch, cap):
    monkeypatch.setattr(head, "ROWS", 16)
    monkeypatch.setattr(head, "tile_elements", lambda device: 16 * 128)
    torch.manual_seed(0)
    hidden, weight = torch.randn(50, 32) * 6, torch.randn(1000, 32)
    assert (hidden @ weight.T).max() > 120
    log_probs, gradients = both(hidden, weight, torch.randint(1000, (50,)), cap)
    torch.testing.assert_close(log_probs[0].double(), log_probs[1], rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


def test_the_small_gradient_of_a_confident_prediction_survives_bf16():
    torch.manual_seed(0)
    weight, tokens = (torch.randn(1000, 256) / 16).bfloat16(), torch.randint(1000, (50,))
    log_probs, (found, expected) = both(weight[tokens] * 22, weight, tokens, 30.0)
    assert log_probs[1].median() > -1e-4
    assert (found - expected).norm() / expected.norm() < 0.02
