"""What the processes of one launch must agree on."""

from collections.abc import Iterable
from uuid import uuid4

import torch.distributed as dist
from accelerate.utils import broadcast_object_list
from torch import Tensor


def copy_from_first_rank(weights: Iterable[Tensor]) -> None:
    """A script may have drawn each rank's adapters from another seed."""
    for weight in weights:
        dist.broadcast(weight.detach(), 0)


def launch_id() -> str:
    """A new id that is the same on every rank. All ranks must call this together."""
    return str(broadcast_object_list([uuid4().hex])[0]) if dist.is_initialized() else uuid4().hex
