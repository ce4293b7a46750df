"""What the engine must equal: one sequence per step, through the model's own forward."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gemma4_ft.encode.tree import Tree
from gemma4_ft.model.device import Device


class Result(NamedTuple):
    """The log-probability of each trained token, and the gradients of their sum."""

    log_probs: Tensor
    gradients: dict[str, Tensor]

    @classmethod
    def of(cls, model: nn.Module, log_probs: Tensor) -> "Result":
        """It takes the gradients off the model."""
        gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
        model.zero_grad()
        return cls(log_probs, gradients)


def plain_result(model: nn.Module, trees: Sequence[Tree], device: Device) -> Result:
    """For trees of text."""
    model.zero_grad()
    found = []
    for tree in trees:
        for _, ids, marks in tree.sequences():
            if not len(trained := np.flatnonzero(marks)):
                continue
            sequence, predicting, tokens = (
                device.send(torch.tensor(each).long()) for each in (ids, trained - 1, ids[trained])
            )
            with torch.enable_grad():
                logits = model(input_ids=sequence[None], logits_to_keep=predicting, use_cache=False).logits[0]
                log_probs = logits.float().log_softmax(1).gather(1, tokens[:, None])[:, 0]
                if log_probs.requires_grad:  # not if only the towers have adapters
                    log_probs.sum().backward()
            found.append(log_probs.detach())
    return Result.of(model, torch.cat(found))


def result_error(found: Result, expected: Result) -> float:
    """The relative error of the log-probabilities or of the gradients, whichever is larger.

    That of the gradients is a root mean square over the tensors, so that a layer with small gradients counts too.
    """
    of_log_probs = ((found.log_probs - expected.log_probs).norm() / expected.log_probs.norm()).cpu()
    pairs = [(found.gradients[name].float(), gradient.float()) for name, gradient in expected.gradients.items()]
    if not pairs:
        return float(of_log_probs)
    norms = torch.stack([torch.stack([(ours - theirs).norm(), theirs.norm()]) for ours, theirs in pairs]).cpu()
    differences, sizes = norms[norms[:, 1] != 0].T
    of_gradients = (differences / sizes).square().mean().sqrt()
    return float(torch.maximum(of_gradients, of_log_probs))  # unlike `max`, it keeps a NaN
