"""What the overview of a job says of its data."""

from collections.abc import Iterator

import numpy as np

from gemma4_ft.recipe.trees import Trees

_TELLING_TOKENS, _TELLING_CONVERSATIONS = 200, 10
_INDENT = " " * 10


def data_lines(train: list[Trees], held_out: list[Trees]) -> Iterator[str]:
    accounted = set()
    for label, parts in (("Train   ", train), ("Held out", held_out)):
        for part in parts:
            line = f"{label}  {part.name}: {len(part.table):,} conversations"
            if part.weight != 1 and parts is train:
                line += f" at weight {part.weight:g}"
            if tokens := part.trained_tokens():
                line += "; tokens: " + ", ".join(f"{count:,} {kind}" for kind, count in tokens.items())
            for status, count in part.manifest["records"].items():
                if status != "kept":
                    line += f"; {count:,} {status}"
            yield line
            if part.name not in accounted:  # a source that is split was read once
                accounted.add(part.name)
                yield from (_INDENT + detail.replace("\n", "\\n") for detail in part.manifest.get("account", []))
            yield from (_INDENT + detail for detail in left_out_lines(part))


def left_out_lines(part: Trees) -> Iterator[str]:
    return (f"{count:,} {reason}" for reason, count in part.left_out.items() if count)


def data_warnings(train: list[Trees], held_out: list[Trees]) -> Iterator[str]:
    for part in {part.name: part for part in held_out + train}.values():
        if findings := ", ".join(f"{count:,} {code}" for code, count in part.manifest["findings"].items()):
            yield f"{part.name} has findings: {findings}. `gemma4-ft validate` shows them."
    if not held_out:
        return
    conversations = sum(len(part.table) for part in held_out)
    if not conversations:
        yield "Every held-out step is in the training data too, so there is no held-out loss. Name other eval_data."
        return
    tokens = sum(part.trained_tokens().total() for part in held_out)
    if conversations < _TELLING_CONVERSATIONS or tokens < _TELLING_TOKENS:
        yield f"{conversations} held-out conversations with {tokens} trained tokens are too few to tell much."
    # Only a run of format 1 can still have such steps.
    scored = np.concatenate([part.step_keys()[part.lists("tree_weights")[0] > 0] for part in held_out])
    if overlap := int(np.isin(scored, np.concatenate([part.step_keys() for part in train])).sum()):
        yield f"This run keeps its split, in which {overlap:,} held-out steps are trained too. `eval` leaves them out."
