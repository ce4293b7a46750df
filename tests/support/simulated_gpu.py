"""A simulated CUDA card that computes real numbers on the CPU.

Inside `with simulated_gpu() as gpu:` torch reports a card, and tensors that are moved to it say `cuda:0`. They are
ordinary CPU tensors whose storage is marked, so bitsandbytes, PEFT and the optimizers work on them unchanged. As on a
real card, an operation that mixes devices fails, and so does pinning a tensor or reading it as NumPy. `gpu.waits` lists
each operation that would make the host wait. Compiled code does not run here.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakKeyDictionary

import torch
import torch.utils._device
from accelerate.state import AcceleratorState
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, aten = torch.device("cuda", 0), torch.ops.aten
FACTORIES = (
    "arange",
    "as_tensor",
    "empty",
    "eye",
    "full",
    "linspace",
    "ones",
    "rand",
    "randint",
    "randn",
    "tensor",
    "zeros",
)
LIKES = ("empty_like", "full_like", "ones_like", "zeros_like")
METHODS = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# The size of their result depends on the values, or the result is a Python number.
WAITING = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.equal, aten.bincount)
PLACES = WeakKeyDictionary()
"""Storage to "gpu", "pinned" or "any", which is for what torch's C++ makes with another tensor's options."""


class Gpu(TorchDispatchMode):
    def __init__(self, memory):
        super().__init__()
        self.memory, self.waits = memory, []

    def place_of(self, tensor):
        return PLACES.get(_storage(tensor), "host")

    def holds(self, tensor):
        return self.place_of(tensor) == "gpu"

    def mark(self, tensor, place):
        PLACES[_storage(tensor)] = place
        return tensor

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        on_gpu, name = any(map(self.holds, tensors)), operation.overloadpacket
        on_host = [each for each in tensors if each.dim() and self.place_of(each) in ("host", "pinned")]
        if name is aten.copy_:
            if on_gpu and on_host:
                self.waits.append("copy_")
        elif name in INDEXING and self.holds(args[0]):
            if on_host or any(index is not None and index.dtype == torch.bool for index in args[1]):
                self.waits.append("indexing by a mask or a host tensor")
        elif on_gpu and on_host:
            raise RuntimeError(f"{operation} expected all tensors on one device, and found cuda:0 and cpu")
        elif on_gpu and (name in WAITING or (name is aten._grouped_mm and not self.has_grouped_mm)):
            self.waits.append(name.__name__)

        result = operation(*args, **kwargs or {})
        known = {id(each.untyped_storage()) for each in tensors}
        unplaced = not any(self.place_of(each) != "any" for each in tensors)
        for each in tree_leaves(result) if on_gpu or unplaced else ():
            if isinstance(each, torch.Tensor) and (
                id(each.untyped_storage()) not in known or self.place_of(each) == "any"
            ):
                self.mark(each, "gpu" if on_gpu else "any")
        return result


def _storage(tensor):
    while is_batchedtensor(tensor):  # transformers builds some masks under vmap
        tensor = get_unwrapped(tensor)
    return tensor.untyped_storage()


def _is_cuda(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


def _tensor_patches(gpu):
    real = torch._C.TensorBase

    def to(tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], torch.Tensor):
            device = args[0].device
        if device is None or device.type == "meta" or tensor.is_meta:
            return real.to(tensor, device=device, dtype=dtype, copy=copy)
        if gpu.holds(tensor) == _is_cuda(device):
            return real.to(tensor, dtype=dtype, copy=copy)
        if not (non_blocking and gpu.place_of(tensor) == "pinned"):
            gpu.waits.append(f"a copy to {device.type}")
        return gpu.mark(real.to(tensor, dtype=dtype, copy=True), "gpu" if _is_cuda(device) else "host")

    def pin_memory(tensor):
        if gpu.holds(tensor):
            raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
        return gpu.mark(tensor.clone(), "pinned")

    def numpy(tensor, **settings):
        if gpu.holds(tensor):
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        return real.numpy(tensor, **settings)

    def tolist(tensor):
        gpu.waits += ["tolist"] * gpu.holds(tensor)
        return real.tolist(tensor)

    return {
        "to": to,
        "cpu": lambda tensor: to(tensor, "cpu"),
        "cuda": lambda tensor, *_: to(tensor, CUDA),
        "pin_memory": pin_memory,
        "numpy": numpy,
        "tolist": tolist,
        "device": property(lambda tensor: CUDA if gpu.holds(tensor) else real.device.__get__(tensor)),
        "is_cuda": property(gpu.holds),
        "is_cpu": property(lambda tensor: real.is_cpu.__get__(tensor) and not gpu.holds(tensor)),
    }


def _factory(gpu, make, follows_input):
    def factory(*args, device=None, **kwargs):
        kwargs.pop("pin_memory", None)
        if device is None and follows_input:
            device = args[0].device
        if make.__name__ == "as_tensor" and isinstance(args[0], torch.Tensor):
            return args[0].to(device=device, **kwargs)
        if device is not None:
            kwargs["device"] = "cpu" if _is_cuda(device) else device
        tensor = make(*args, **kwargs)
        if _is_cuda(device) and make.__name__ in ("tensor", "as_tensor", "new_tensor"):
            gpu.waits.append("a copy to cuda")
        return gpu.mark(tensor, "gpu" if _is_cuda(device) else "host")

    return factory


@contextmanager
def simulated_gpu(capability=(9, 0), gib=24):
    gpu = Gpu(gib << 30)
    gpu.has_grouped_mm = capability[0] in (9, 10)
    card = SimpleNamespace(name="Simulated GPU", total_memory=gpu.memory, major=capability[0], minor=capability[1])
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": card,
        "get_device_capability": capability,
        "get_device_name": card.name,
        "is_bf16_supported": capability >= (8, 0),
        "is_current_stream_capturing": False,
        "mem_get_info": (gpu.memory, gpu.memory),
        "device": nullcontext(),
        "get_rng_state": torch.zeros(1, dtype=torch.uint8),
    }
    answers |= dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated"), 0)
    answers |= dict.fromkeys(("set_device", "synchronize", "empty_cache", "set_rng_state", "reset_peak_memory_stats"))
    torch.utils._device._device_constructors()  # it caches the factories, and must see the real ones
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        for name in ("get_rng_state", "set_rng_state"):
            stack.enter_context(patch.object(torch.cuda.random, name, getattr(torch.cuda, name)))
        for name, replacement in _tensor_patches(gpu).items():
            stack.enter_context(patch.object(torch.Tensor, name, replacement, create=True))
        for owner, names, follows_input in (
            (torch, FACTORIES, False),
            (torch, LIKES, True),
            (torch.Tensor, METHODS, True),
        ):
            for name in names:
                stack.enter_context(
                    patch.object(owner, name, _factory(gpu, getattr(owner, name), follows_input), create=True)
                )
        stream = SimpleNamespace(is_capturing=bool)
        stack.enter_context(patch.object(torch.accelerator, "current_stream", lambda *_: stream))
        stack.enter_context(gpu)
        _forget_devices()
        stack.callback(_forget_devices)
        yield gpu


def _forget_devices():
    AcceleratorState._reset_state(reset_partial_state=True)
