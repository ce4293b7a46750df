"""The rule by which a conversation is trained or held out. The trainer and `convert --split` both use it.

A row's side follows from a hash of its opening and the seed, so it does not depend on the model, the format options,
the order of the rows, or rows that are added later.
"""

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from gemma4_ft.errors import Gemma4Error

Hashes = NDArray[np.uint64]
NO_GROUP = 0

# An opening is a greeting if it starts this share of the conversations, and at least so many (or most, if fewer).
_GREETING_SHARE, _GREETING_COUNT = 0.1, 10
# Many answers to one question belong together, so it takes more before a prompt counts as a stock one.
_STOCK_SHARE, _STOCK_COUNT = 0.25, 50


def held_out_rows(
    openings: Hashes, counts: NDArray[np.integer], groups: Hashes, share: float, seed: int
) -> NDArray[np.bool_]:
    """Which rows are held out. `openings` holds those of each row in turn, `counts` of them (see `Keys`)."""
    last = np.cumsum(counts) - 1
    inputs, answers = np.delete(openings, last), openings[last]
    telling, is_greeting = _telling_openings(inputs, counts - 1)
    telling = _past_stock_prompts(telling, answers, reached=telling == openings[last - 1])
    # A row that is only a greeting goes with its group, or it would tie all groups together.
    telling = np.where(is_greeting & (groups != NO_GROUP), groups, telling)
    draws = draw(_join_groups(telling, groups), seed)
    if draws.min() == draws.max():
        raise Gemma4Error(
            "The data is too small or too uniform to hold any out: all of it has one opening or group."
            " Name a file of held-out data, or hold none out (in a recipe: eval_data=null)."
        )
    held = draws < share
    # Neither side stays empty: the opening nearest to it goes there.
    held[draws == draws.min()] = True
    held[draws == draws.max()] = False
    return held


def group_hash(group: str | None) -> int:
    return NO_GROUP if group is None else xxh3_64_intdigest(group.encode(errors="surrogatepass"))


def draw(hashes: Hashes, seed: int) -> NDArray[np.float64]:
    """A number in [0, 1) for each hash, as if drawn at random for this seed. The mixer is SplitMix64's."""
    mixed = hashes + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    mixed = (mixed ^ (mixed >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> 27)) * np.uint64(0x94D049BB133111EB)
    return ((mixed ^ (mixed >> 31)) >> 11) / 2.0**53


def _telling_openings(openings: Hashes, counts: NDArray[np.integer]) -> tuple[Hashes, NDArray[np.bool_]]:
    """Each row's first opening that is no greeting, or else its last; and whether that is a greeting."""
    last = np.cumsum(counts) - 1
    chosen = last - counts + 1
    # Each conversation votes once, by its longest request, however many requests and answers of it there are.
    distinct, voters = np.unique(openings[last], return_index=True)
    voters = voters[~np.isin(distinct, np.delete(openings, last))]
    greeting = max(_GREETING_SHARE * len(voters), min(_GREETING_COUNT, len(voters) // 2 + 1), 2)
    is_greeting = np.zeros(len(counts), bool)
    while True:
        seen, votes = np.unique(openings[chosen[voters]], return_counts=True)
        common = np.isin(openings[chosen], seen[votes >= greeting])
        is_greeting |= common & (chosen == last)
        further = common & (chosen < last)
        if not further.any():
            return openings[chosen], is_greeting
        chosen[further] += 1


def _past_stock_prompts(telling: Hashes, answers: Hashes, reached: NDArray[np.bool_]) -> Hashes:
    """Where much of the data has the same input, such as "Write a poem", the opening reaches over the answer.

    `reached` marks the rows whose opening covers all their input already.
    """
    further = np.where(reached, answers, telling)
    _, voters = np.unique(further, return_index=True)
    seen, votes = np.unique(telling[voters], return_counts=True)
    most = max(len(voters) // 2 + 1, _GREETING_COUNT)
    stock = max(_STOCK_SHARE * len(voters), min(_STOCK_COUNT, most, len(voters)))
    return np.where(np.isin(telling, seen[votes >= stock]), further, telling)


def _join_groups(openings: Hashes, groups: Hashes) -> Hashes:
    """Rows that a chain of equal openings and groups connects all get the smallest of their groups."""
    grouped = groups != NO_GROUP
    if not grouped.any():
        return openings
    # Union-find over a graph in which each row links its group to its opening. Groups have the lower numbers.
    group_names, group_nodes = np.unique(groups[grouped], return_inverse=True)
    opening_names, opening_nodes = np.unique(openings, return_inverse=True)
    names = np.concatenate([group_names, opening_names])
    opening_nodes += len(group_names)
    root = np.arange(len(names))
    while True:
        one, other = root[group_nodes], root[opening_nodes[grouped]]
        if np.array_equal(one, other):
            return names[root[opening_nodes]]
        np.minimum.at(root, np.maximum(one, other), np.minimum(one, other))
        while not np.array_equal(root, root[root]):
            root = root[root]
