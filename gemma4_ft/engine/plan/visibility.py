"""Which keys each query of a pass sees, in a form that any attention kernel can take.

A query at `node` and `position` sees a key when

    first[key] <= node < end[key]  and  position < expiry[key]

The first condition says that the key is an ancestor: `first` is the key's own node, and `end` the end of its subtree.
The second is the sliding window. Within an image that attends both ways, `first` is the image's first node.

Queries are taken in blocks, and each block gets the list of keys that some query in it sees. In depth-first order those
lists are short, so nothing grows with the square of the tokens.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from gemma4_ft.engine.plan.forest import Forest, Ints

BLOCK = 128
NEVER = 1 << 30
"""The expiry of a key in a layer without a window."""

type ImageAttention = Literal["causal", "window", "whole"]
"""What a token sees of its own image: the earlier part; the later part too; or all of it, even beyond the window."""


class Visibility(NamedTuple):
    queries: Ints
    """[2, queries]: node and position."""
    keys: Ints
    """[3, keys]: first, end and expiry."""
    seen: list[Ints]
    """For each block of queries, the keys that it sees, in order."""


def sees(node: Any, position: Any, first: Any, end: Any, expiry: Any) -> Any:
    """The rule itself, for arrays or tensors that broadcast."""
    return (first <= node) & (node < end) & (position < expiry)


def describe_keys(forest: Forest, keys: Ints, window: int | None, images: ImageAttention) -> Ints:
    """[3, keys]: the first, end and expiry of these nodes."""
    both_ways = images != "causal" and bool(forest.items)
    first = forest.first[keys] if both_ways else keys
    if window is None:
        return np.stack([first, forest.end[keys], np.full(len(keys), NEVER)])
    expiry = forest.depth[keys] + window
    if both_ways and images == "whole":
        last_of_image = forest.first.searchsorted(first, "right") - 1
        expiry = np.maximum(expiry, forest.depth[last_of_image] + 1)
    return np.stack([first, forest.end[keys], expiry])


def plan_visibility(forest: Forest, keys: Ints, queries: Ints) -> Visibility:
    """`keys` comes from `describe_keys`, and `queries` are sorted nodes."""
    first, end, expiry = keys
    positions = forest.depth[queries]
    seen: list[Ints] = []
    # One sweep: a key opens when the queries reach its first node, and closes for good when they leave its subtree.
    open_keys, opened = np.zeros(0, np.int64), 0
    for start in range(0, len(queries), BLOCK):
        nodes, depths = queries[start : start + BLOCK], positions[start : start + BLOCK]
        reached = int(first.searchsorted(nodes[-1], "right"))
        candidates = np.concatenate([open_keys, np.arange(opened, reached)])
        first_query = nodes.searchsorted(first[candidates])
        is_ancestor = nodes[first_query] < end[candidates]
        open_keys, opened = candidates[is_ancestor], reached
        # The window may hide a key from this block and not from a later one, which can be nearer to the root.
        least_depth_from = np.minimum.accumulate(depths[::-1])[::-1]
        seen.append(candidates[is_ancestor & (least_depth_from[first_query] < expiry[candidates])])
    return Visibility(np.stack([queries, positions]), keys, seen)


def padded_queries(queries: Ints, length: int) -> Ints:
    """Padding repeats the last query, so that no row of the softmax is empty."""
    return np.pad(queries, ((0, 0), (0, length - queries.shape[1])), "edge")
