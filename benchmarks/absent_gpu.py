"""Compile the engine for an NVIDIA card that is not here. It needs Triton, and no driver.

Inside `compiled_for(card)`, inductor lowers each graph for CUDA and writes the program that the card would run. That
program then runs on the tensors at hand, with its Triton kernels either skipped (on the meta device, to count launches
and memory) or interpreted (on the CPU, to check numbers). `shared_memory` compiles a kernel for the card ahead of time.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import module_from_spec, spec_from_file_location
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch
from uuid import uuid4

import torch
import triton
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks.common import scratch
from gemma4_ft.engine import compiling

CUDA, META = torch.device("cuda", 0), torch.device("meta")


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_memory: int
    """The most that one block may use."""


CARDS = {
    "sm80": Card((8, 0), 166_912),
    "sm86": Card((8, 6), 101_376),
    "sm89": Card((8, 9), 101_376),
    "sm90": Card((9, 0), 232_448),
}


@dataclass
class Programs:
    """What was compiled, and how often its kernels were launched."""

    sources: list[str] = field(default_factory=list)
    kernels: list[Any] = field(default_factory=list)
    launches: int = 0


@contextmanager
def compiled_for(card: Card, device: torch.device = META) -> Iterator[Programs]:
    """On the CPU, the process must have started with TRITON_INTERPRET=1."""
    programs = Programs()

    @cache
    def graph_of(function: Callable[..., Any]) -> Any:
        return torch.compile(function, dynamic=False, fullgraph=True, backend=partial(_compile, card))

    def load(graph: GraphLowering) -> Any:
        programs.sources.append(source := graph.codegen()[0].value)
        graph.cache_key, graph.cache_path, graph.cache_linemap = f"absent{len(programs.sources)}", "", []
        return _load(source, device, card, programs)

    with ExitStack() as stack:
        stack.callback(torch._dynamo.reset)
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=256))
        stack.enter_context(patch.object(compiling, "graph_of", graph_of))
        stack.enter_context(patch.object(GraphLowering, "compile_to_module", load))
        stack.enter_context(patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None))
        yield programs


def _compile(card: Card, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """A backend for `torch.compile`. Autograd needs a real device, so the graphs move to the card after it."""
    settings = {"force_disable_caches": True, "compile_threads": 1, "size_asserts": False, "alignment_asserts": False}
    settings["joint_graph_constant_folding"] = False  # it would remove all work on the meta device
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        return compile_fx(graph, inputs, partial(_lower, card), compiling.OPTIONS | settings)


def _lower(card: Card, graph: torch.fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    def on_card(tensor: torch.Tensor) -> torch.Tensor:
        with tensor.fake_mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)

    with _pretend(card):
        for module in graph.modules():
            for node in module.graph.nodes:
                node.args, node.kwargs = tree_map_only(torch.device, lambda _: CUDA, (node.args, node.kwargs))
                if node.target is torch.ops.higher_order.flex_attention:  # traced on a CPU, it would skip this output
                    node.update_arg(6, {**node.args[6], "OUTPUT_LOGSUMEXP": True})
                if "val" in node.meta:
                    node.meta["val"] = tree_map_only(torch.Tensor, on_card, node.meta["val"])
            module.recompile()
        fakes = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
        return compile_fx_inner(graph, fakes, **settings)


@contextmanager
def _pretend(card: Card) -> Iterator[None]:
    major, minor = card.capability
    properties = SimpleNamespace(
        name="absent",
        major=major,
        minor=minor,
        multi_processor_count=108,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 << 30,
        L2_cache_size=40 << 20,
        shared_memory_per_block_optin=card.shared_memory,
    )
    described = DeviceProperties("cuda", 0, 108, 10 * major + minor, major, 65536, 2048, 1024, 32)
    answers = {
        "torch.cuda.get_device_properties": properties,
        "torch.cuda.get_device_capability": card.capability,
        "torch.cuda.current_device": 0,
        "torch.cuda._lazy_init": None,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": properties,
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
        "torch._inductor.runtime.hints.DeviceProperties.create": described,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "absent",
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch(name, lambda *_, answer=answer, **__: answer))
        yield


def _load(source: str, device: torch.device, card: Card, programs: Programs) -> Any:
    """The program as a module, with `device` in place of the card."""
    replacements = {
        r"^from torch._C import _cuda_getCurrentRawStream as get_raw_stream$": "get_raw_stream = int",
        r"^empty_strided_cuda = .*": "def empty_strided_cuda(size, stride, dtype):\n"
        f"    return empty_strided(size, stride, dtype=dtype, device={device.type!r})",
        r"with torch.cuda._DeviceGuard\(0\):": "if True:",
        r"torch.cuda.set_device\(0\)|triton_helpers.set_driver_to_gpu\(\)|^async_compile.wait.*": "pass",
    }
    for pattern, replacement in replacements.items():
        source = re.sub(pattern, replacement, source, flags=re.MULTILINE)
    path = scratch() / f"program{uuid4().hex}.py"  # Triton reads a kernel's source from its file
    path.write_text(source)
    spec = spec_from_file_location(path.stem, path)
    with _pretend(card):
        spec.loader.exec_module(module := module_from_spec(spec))

    def launch(kernel: Any, *arguments: Any, stream: int) -> None:
        programs.launches += 1
        if device.type == "cpu":
            arguments, grid = kernel._interpret_args_grid(arguments, kernel.configs[0])
            kernel.fn[grid](*arguments, **kernel.configs[0].kwargs)

    for kernel in vars(module).values():
        if isinstance(kernel, CachingAutotuner):
            programs.kernels.append(kernel)
            kernel.run = partial(launch, kernel)
    return module


def shared_memory(kernel: Any, card: Card) -> int:
    """Compile one of inductor's kernels to machine code, and give the bytes that a block of it needs."""
    config, meta = kernel.configs[0], kernel.triton_meta
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    source = ASTSource(kernel.fn, meta["signature"], meta["constants"] | config.kwargs, meta["configs"][0])
    return compile_ahead(source, options, card)


def compile_ahead(source: ASTSource, options: dict[str, int], card: Card) -> int:
    major, minor = card.capability
    return triton.compile(source, GPUTarget("cuda", 10 * major + minor, 32), options).metadata.shared
