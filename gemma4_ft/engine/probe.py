"""Before a run trains, prove the engine on this device and these weights, against plain transformers and PEFT.

The probe is a tree of two steps, cut in two, so it has carried keys, a branch and a sliding window. It also builds
every compiled graph that the run will need.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gemma4_ft.encode.masks import StepSize
from gemma4_ft.encode.tree import Tree
from gemma4_ft.engine.attention.sdpa import without_cudnn
from gemma4_ft.engine.dropout import drops
from gemma4_ft.engine.engine import Engine
from gemma4_ft.engine.paths import NAMES, FastPaths
from gemma4_ft.engine.plan.passes import plan_batch
from gemma4_ft.engine.reference import Result, plain_result, result_error
from gemma4_ft.engine.setup import make_layout
from gemma4_ft.engine.swaps import swap_attribute, swap_forwards
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.device import Device
from gemma4_ft.model.structure import base_model

_TOLERANCE = 0.05
"""A broken kernel is off by far more. Rounding in bf16, or a token that goes to another expert, can come close."""
_TIMES_THE_NOISE = 4
_EVERY_LAYER = 1000


class _Size(NamedTuple):
    trunk: int
    branch: int
    window: int
    budget: int


# FlexAttention needs a few blocks of 128 to meet all its cases. Other paths need only a few tokens.
_BLOCKS, _FEW_TOKENS = _Size(400, 24, 300, 320), _Size(24, 6, 16, 24)


@dataclass(frozen=True)
class Verdict:
    paths: FastPaths
    """Those that passed."""
    error: float
    seconds: float
    refused: dict[str, str] = field(default_factory=dict)
    """Why each of the others did not."""

    def lines(self) -> Iterator[str]:
        yield f"Probe     within {self.error:.1e} of plain transformers, in {self.seconds:.0f} s with compilation"
        for name, reason in self.refused.items():
            yield f"warning: Training without {NAMES[name]}, and so more slowly: {reason}"


def probe(model: nn.Module, device: Device, paths: FastPaths, text: np.ndarray) -> Verdict:
    """`text` holds the ids of some real data. All ranks must call this together, and they get the same paths."""
    started, size = time.perf_counter(), _BLOCKS if paths.flex_attention else _FEW_TOKENS
    # transformers would look for the media that these stand for.
    placeholders = [getattr(base_model(model).config, f"{kind}_token_id", None) for kind in ("image", "audio", "video")]
    text = text[np.isin(text, [each for each in placeholders if each is not None], invert=True)]
    with _prepared(model, size.window):
        trial = _Trial(model, device, _two_steps(text, size), size.budget)
        refused: dict[str, str] = {}
        if trial.fault(paths):
            paths, refused = _one_by_one(trial, paths)
    return Verdict(paths, trial.errors[paths], time.perf_counter() - started, refused)


def _one_by_one(trial: "_Trial", wanted: FastPaths) -> tuple[FastPaths, dict[str, str]]:
    accepted, refused = FastPaths(), {}
    if fault := trial.fault(accepted):
        raise Gemma4Error(
            f"Even without its fast paths, the trainer fails its probe on {trial.device.name}: {fault}"
            " Nothing was trained. Try precision=fp32, and report this with the output of `gemma4-ft check`."
        )
    for name in (name for name, on in asdict(wanted).items() if on):
        candidate = replace(accepted, **{name: True})
        if fault := trial.fault(candidate):
            refused[name] = fault
        else:
            accepted = candidate
    return accepted, refused


class _Trial:
    def __init__(self, model: nn.Module, device: Device, tree: Tree, budget: int) -> None:
        self.model, self.device, self.tree = model, device, tree
        self.plan = plan_batch([tree], make_layout(model, budget))
        self.weights = np.ones(len(self.plan.target_of_token))
        self.expected = self._plain("eager")
        self.errors: dict[FastPaths, float] = {}
        self._faults: dict[FastPaths, str | None] = {}

    def fault(self, paths: FastPaths) -> str | None:
        if paths not in self._faults:
            self._faults[paths] = self._judge(paths)
        return self._faults[paths]

    def _build_other_graphs(self, engine: Engine) -> None:
        """Those of evaluation, and of dropout."""
        engine.log_probs(self.plan)
        try:
            if any(map(drops, self.model.train().modules())):
                engine.backward(self.plan, self.weights)
        finally:
            self.model.eval()

    def _judge(self, paths: FastPaths) -> str | None:
        error, failure = float("inf"), "it fails on another rank."
        try:
            engine = Engine(self.model, self.device, paths, recomputed=_EVERY_LAYER)
            if paths.compile or paths.flex_attention:
                self._build_other_graphs(engine)
            log_probs = engine.backward(self.plan, self.weights)
            error = result_error(Result.of(self.model, log_probs), self.expected)
            failure = "its gradients, or those of transformers, are not finite."
        except Exception as raised:  # compilers and drivers have no one kind of error
            if paths == FastPaths():
                raise
            failure = f"it failed to build or run ({str(raised).strip().partition('\n')[0]:.200})."
        self.errors[paths] = error = self._worst_of_ranks(error)
        if error == float("inf"):
            return failure
        if error > _TOLERANCE and error > _TIMES_THE_NOISE * self._noise:
            return f"it differs from plain transformers by {error:.0%}."
        return None

    @cached_property
    def _noise(self) -> float:
        """How far two attention kernels of transformers itself lie apart. Some weights magnify rounding."""
        return self._worst_of_ranks(result_error(self._plain("sdpa"), self.expected))

    def _plain(self, attention: str) -> Result:
        decoder = base_model(self.model).model.language_model
        with ExitStack() as undo, without_cudnn():
            swap_attribute(decoder.config, "_attn_implementation", attention, undo)
            # Recomputing every layer keeps the probe within the memory of any plan.
            recomputing = [(each, partial(checkpoint, each.forward, use_reentrant=False)) for each in decoder.layers]
            swap_forwards(recomputing, undo)
            return plain_result(self.model, [self.tree], self.device)

    def _worst_of_ranks(self, error: float) -> float:
        worst = torch.tensor(error).nan_to_num(torch.inf, torch.inf)
        if dist.is_initialized():
            dist.all_reduce(worst := worst.to(self.device.where), dist.ReduceOp.MAX)
        return float(worst)


def _two_steps(text: np.ndarray, size: _Size) -> Tree:
    """They share a trunk, and each trains its own branch."""
    ids = np.concatenate([text[:1], np.resize(text[1:], size.trunk + 2 * size.branch - 1)]).astype(np.int32)
    trained = (np.arange(len(ids)) >= size.trunk).astype(np.uint8)
    length = size.trunk + size.branch
    return Tree(ids, trained, [StepSize(0, size.trunk, length), StepSize(size.trunk, size.trunk, length)])


@contextmanager
def _prepared(model: Any, window: int) -> Iterator[None]:
    """No dropout, a window that a small tree exceeds, and adapters that do something. All of it is put back."""
    config, was_training = base_model(model).model.language_model.config, model.training
    random = torch.Generator().manual_seed(0)
    with ExitStack() as undo:
        undo.callback(model.train, was_training)
        undo.callback(model.zero_grad)
        model.eval()
        swap_attribute(config, "sliding_window", min(config.sliding_window, window), undo)
        # PEFT starts B at zero, which would hide every fault in the gradient of A.
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                values: Tensor = weight.detach()
                undo.callback(values.copy_, values.to("cpu", copy=True))
                values.add_(torch.randn(values.shape, generator=random).to(values), alpha=0.01)
        yield
