"""Whether a message is trained, by its weight, its mask or a verdict on it."""

from gemma4_ft.findings import Code
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.fields import Fields
from gemma4_ft.read.selection import NEGATIVE_WEIGHT, says_failed
from gemma4_ft.read.values import describe, scalar

WEIGHT_IGNORED = Code("weight-ignored", "warning", "A message is trained or not: use 1 or 0.")
_WEIGHT_KEYS = frozenset({"weight", "loss", "loss_weight", "loss_scale", "train", "training", "trainable"})
_VERDICT_KEYS = frozenset({"feedback", "user_feedback", "rating", "vote", "thumbs", "thumbs_up", "thumbs_down"})


def is_trained(message: Fields, draft: Draft) -> bool:
    trained = scalar(message.take("masked")) is not True
    for key in sorted(_WEIGHT_KEYS.intersection(message)):
        weight = scalar(message.pop(key))
        if weight == 0:
            trained = False
        elif isinstance(weight, int | float) and weight < 0:
            draft.fault(NEGATIVE_WEIGHT, f"has {key} {weight}. Training would teach it, not push it away")
        elif weight is not None and weight != 1:
            draft.fault(WEIGHT_IGNORED, f"has {key} {describe(weight)}, which is read as 1")
    if message.take("train_detail", "training_detail"):
        draft.fault(WEIGHT_IGNORED, "has weights for parts of its text, which are not used")
    for key in _VERDICT_KEYS.intersection(message):
        if says_failed(key, scalar(message[key])):
            del message[key]
            draft.notes.counts["messages with a thumbs-down not trained"] += 1
            trained = False
    return trained
