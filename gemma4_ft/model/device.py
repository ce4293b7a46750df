"""The one place that knows the device, and what it can do."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.model.sizes import is_published_size

GIB = 1 << 30
_AMPERE = (8, 0)


@dataclass(frozen=True)
class Device:
    """`capability` is CUDA's compute capability. Anything but a CUDA card has (0, 0)."""

    where: torch.device
    name: str
    memory: int
    capability: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, where: torch.device | str) -> "Device":
        where = torch.device(where)
        if where.type != "cuda":
            return cls(where, where.type.upper(), psutil.virtual_memory().total)
        card = torch.cuda.get_device_properties(where)
        return cls(where, card.name, card.total_memory, (card.major, card.minor))

    @classmethod
    def best(cls) -> "Device":
        return cls.of("cuda" if torch.cuda.is_available() else "cpu")

    @classmethod
    def planned(cls, gib: float, capability: tuple[int, int] = _AMPERE) -> "Device":
        """A card that is not here, for a dry run or a trace. Its tensors have shapes and no values."""
        return cls(torch.device("meta"), "A planned GPU", int(gib * GIB), capability)

    def __str__(self) -> str:
        return f"{self.name}, {self.memory / GIB:.1f} GiB"

    @property
    def is_cpu(self) -> bool:
        return self.where.type == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.capability != (0, 0)

    @property
    def has_bf16(self) -> bool:
        return not self.is_cuda or self.capability >= _AMPERE

    def has_flex_attention(self, dtype: torch.dtype) -> bool:
        """In fp32 the tiles of head size 512 overflow shared memory, and a CPU has no backward pass."""
        return self.capability >= _AMPERE and dtype == torch.bfloat16

    def has_grouped_mm(self, dtype: torch.dtype) -> bool:
        """On other cards torch's `grouped_mm` loops over the groups, and waits for the device to learn their sizes."""
        return self.capability[0] in (9, 10) and dtype == torch.bfloat16

    def dtype_for(self, precision: str, checkpoint: Checkpoint) -> torch.dtype:
        """Never fp16, in which Gemma 4's activations overflow."""
        if precision == "bf16" and not self.has_bf16:
            raise Gemma4Error("This GPU has no bf16, and Gemma 4 overflows in fp16. Set precision=fp32.")
        if precision == "auto":
            saved_in_fp32 = checkpoint.config.get("dtype") == "float32"
            if not self.has_bf16 or (self.is_cpu and saved_in_fp32):
                return torch.float32
        return torch.float32 if precision == "fp32" else torch.bfloat16

    def free_memory(self) -> int:
        """What this process can still allocate, less a margin for fragmentation."""
        if self.where.type == "cuda":
            cached = torch.cuda.memory_reserved(self.where) - torch.cuda.memory_allocated(self.where)
            return int(0.95 * (torch.cuda.mem_get_info(self.where)[0] + cached)) - GIB // 4
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        return int(0.8 * psutil.virtual_memory().available / local_ranks)

    def pin(self, tensor: Tensor) -> Tensor:
        """A host tensor in page-locked memory, from which a copy does not make the host wait."""
        if self.where.type != "cuda":
            return tensor
        with torch.cuda.device(self.where):  # or a new thread would open a context on the first card
            return tensor.pin_memory()

    def send(self, tensor: Tensor) -> Tensor:
        return self.pin(tensor).to(self.where, non_blocking=True)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Random numbers from this seed. Afterwards they go on as if nothing had been drawn."""
        cards = [self.where] if self.where.type == "cuda" else []
        with torch.random.fork_rng(cards):
            torch.default_generator.manual_seed(seed)
            if cards:
                torch.cuda.manual_seed(seed)
            yield

    def synchronize(self) -> None:
        if self.where.type == "cuda":
            torch.cuda.synchronize(self.where)

    def release_cache(self) -> None:
        if self.where.type == "cuda":
            torch.cuda.empty_cache()

    def avoid_fragmentation(self) -> None:
        """Passes differ in size, so let the allocator's segments grow, unless the user has set it up."""
        if self.where.type == "cuda" and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")

    def require_for_training(self, checkpoint: Checkpoint, cpu_allowed: bool, way_on: str) -> None:
        """A published size would take days on a CPU, so nobody gets one without asking."""
        if self.is_cpu and not cpu_allowed and is_published_size(checkpoint.config["text_config"]):
            raise Gemma4Error(
                f"There is no usable GPU: {why_no_gpu()} To train on the CPU, hundreds of times slower, {way_on}."
            )
        if self.where.type == "cuda":
            try:
                torch.ones(1, device=self.where).add_(1).item()
            except RuntimeError as error:
                raise Gemma4Error(
                    f"torch {torch.__version__} cannot compute on {self.name}: {str(error).strip().splitlines()[0]}."
                    " Install a build for this card from https://pytorch.org, or free the card if it is in use."
                ) from error


def why_no_gpu() -> str:
    """The likeliest cause, and its remedy."""
    if not (torch.version.cuda or torch.version.hip):
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build from https://pytorch.org."
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES is {visible!r}, which may hide it. Unset that variable."
    if Path("/proc/driver/nvidia").exists():
        return (
            f"the NVIDIA driver is loaded, but may be too old for CUDA {torch.version.cuda}."
            " Update it, or install torch for the CUDA version that nvidia-smi shows."
        )
    return "no NVIDIA driver was found. In a container pass --gpus all, and in a notebook choose a GPU runtime."


def usable(card_bytes: float) -> float:
    """What a card of this size leaves for tensors, after the driver's share and a margin for fragmentation."""
    return 0.95 * (card_bytes - GIB / 2) - GIB // 4
