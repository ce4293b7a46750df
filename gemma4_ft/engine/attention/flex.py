"""Tree attention through FlexAttention: one kernel forward and one backward, with no keys gathered.

The kernel walks a `BlockMask`, which lists for each block of queries the blocks of keys that it sees. In a *partial*
block it evaluates the rule of `visibility.py` for every pair. In a *full* block every query sees every key.
"""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from gemma4_ft.engine.compiling import call_compiled, mark_dynamic
from gemma4_ft.engine.plan.visibility import BLOCK, Visibility, padded_queries, sees

_LEAST_TOKENS = 2 * BLOCK  # the compiler would want a graph of its own for a single block


class Tiles(NamedTuple):
    """A kernel holds `kept` tokens of one side in fast memory, and streams the other side `streamed` at a time."""

    kept: int
    streamed: int
    stages: int
    warps: int = 8


# Forward and backward, by the largest head size that they serve. torch's defaults overflow shared memory at 512.
# These are chosen from compiler output, not from timings: they fit, and with 8 warps they spill few registers or none.
_SMALL_TILES = {256: (Tiles(64, 32, 2), Tiles(32, 32, 1)), 512: (Tiles(32, 32, 1), Tiles(16, 16, 1))}
_HOPPER_TILES = {256: (Tiles(128, 64, 2), Tiles(64, 32, 2)), 512: (Tiles(64, 32, 2), Tiles(32, 16, 2))}


class Plan(NamedTuple):
    by_token: tuple[Any, ...]
    """Node and position of each query, then first, end and expiry of each key."""
    block_lists: tuple[Any, ...]
    """In the order of `BlockMask`: counts and indices of partial and of full blocks, by query and then by key."""


class Flex:
    name = "FlexAttention"

    def __init__(self, capability: tuple[int, int]) -> None:
        self._tiles = _HOPPER_TILES if capability[0] == 9 else _SMALL_TILES

    def plan(self, visibility: Visibility) -> Plan:
        query_blocks, key_blocks = (max(-(-each.shape[1] // BLOCK), 2) for each in visibility[:2])
        queries = padded_queries(visibility.queries, query_blocks * BLOCK)
        # Padded keys get an empty subtree, so no query sees them.
        keys = np.pad(visibility.keys, ((0, 0), (0, key_blocks * BLOCK - visibility.keys.shape[1])))

        seen = np.zeros((query_blocks, key_blocks), bool)
        for block in range(query_blocks):
            seen[block, visibility.seen[min(block, len(visibility.seen) - 1)] // BLOCK] = True
        node, position = queries.reshape(2, -1, 1, BLOCK)
        first, end, expiry = keys.reshape(3, 1, -1, BLOCK)
        full = (first.max(2) <= node.min(2)) & (node.max(2) < end.min(2)) & (position.max(2) < expiry.min(2))
        partial = seen & ~full
        lists = [array for blocks in (partial, full, partial.T, full.T) for array in _listed(blocks)]
        return Plan((*queries, *keys), tuple(lists))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> Tensor:
        for tensor in plan.by_token:
            mark_dynamic(tensor, 0)
        for tensor in plan.block_lists:
            mark_dynamic(tensor, *range(2, tensor.ndim))
        tiles = self._tiles[256 if query.shape[2] <= 256 else 512]
        output = call_compiled(attend, tuple(map(_at_least_two_blocks, (query, key, value))), plan, *tiles)
        return output[: len(query)] if len(query) < _LEAST_TOKENS else output


def attend(query: Tensor, key: Tensor, value: Tensor, plan: Plan, forward: Tiles, backward: Tiles) -> Tensor:
    node, position, first, end, expiry = plan.by_token

    def mask_mod(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return sees(node[q], position[q], first[k], end[k], expiry[k])

    options: dict[str, Any] = {
        "BACKEND": "TRITON",  # never the decoding kernel, which a short pass would get
        "fwd_BLOCK_M": forward.kept,
        "fwd_BLOCK_N": forward.streamed,
        "fwd_num_stages": forward.stages,
        "fwd_num_warps": forward.warps,
        # The gradients of keys and values keep keys (1), and those of queries keep queries (2).
        "bwd_BLOCK_N1": backward.kept,
        "bwd_BLOCK_M1": backward.streamed,
        "bwd_BLOCK_M2": backward.kept,
        "bwd_BLOCK_N2": backward.streamed,
        "bwd_num_stages": backward.stages,
        "bwd_num_warps": backward.warps,
    }
    parts: Any = (query.shape[0], key.shape[0]), *plan.block_lists, (BLOCK, BLOCK), mask_mod
    mask = BlockMask(*parts)
    heads_first = [states.transpose(0, 1).unsqueeze(0) for states in (query, key, value)]
    output: Any = flex_attention(*heads_first, block_mask=mask, scale=1.0, enable_gqa=True, kernel_options=options)  # type: ignore[call-overload]
    return output.squeeze(0).transpose(0, 1).flatten(1)


def _listed(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a boolean matrix: how many columns are set, and the columns with those first."""
    return blocks.sum(1)[None, None], np.argsort(~blocks, axis=1, kind="stable")[None, None]


def _at_least_two_blocks(states: Tensor) -> Tensor:
    missing = _LEAST_TOKENS - len(states)
    return pad(states, (0, 0, 0, 0, 0, missing)) if missing > 0 else states
