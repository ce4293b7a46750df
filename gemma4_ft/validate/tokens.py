"""An audit of rows that are already tokenised, usually by another tool."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.format import control as c
from gemma4_ft.format.options import FormatOptions

MALFORMED_TOKENS = Code(
    "malformed-tokens", "error", "Give input_ids and labels of one length, from Gemma 4's tokenizer."
)
SHIFTED_LABELS = Code("shifted-labels", "error", "Make each label its own id or -100; trainers shift them themselves.")
MISSING_BOS = Code("tokens-without-bos", "error", "Keep the template's <bos>: the tokenizer does not add one.")
EXTRA_BOS = Code("tokens-with-extra-bos", "error", "Tokenise the template's text with add_special_tokens=False.")
NO_LABELS = Code("tokens-without-labels", "error", "Check the mask, and that truncation does not cut the answer off.")
TRAINED_RESULT = Code("trained-tool-result", "error", "Mask all from after the first <|tool_response> to the answer.")
TRAINED_PROMPT = Code(
    "trained-prompt", "warning", "Mask these turns, or name their roles in --train-on if it is meant."
)
UNTRAINED_STOP = Code("untrained-stop", "error", "Label <turn|> after an answer and <|tool_response> after calls.")
MISSING_CHANNEL = Code("missing-empty-channel", "error", "Put an unlabelled empty channel there, or use convert.")
TRAINED_CHANNEL = Code("trained-empty-channel", "error", "Mask the empty channel: it belongs to the prompt.")
UNSERVED_CHANNEL = Code("unserved-channel", "warning", "Build each step from its own prompt, as convert does.")

_MASKED = -100
_MASKS = ("assistant_masks", "completion_mask")


def is_tokenised(data: Json) -> bool:
    if not isinstance(data, dict) or data.get("input_ids") is None:
        return False
    return any(data.get(column) is not None for column in ("labels", *_MASKS))


@dataclass(slots=True)
class Row:
    """A row without its padding. `start` is the position of its first token in the record."""

    ids: list[int]
    trained: list[bool]
    start: int = 0


class Auditor:
    """`empty_thought` says whether the model's template opens a non-thinking step with an empty channel."""

    def __init__(
        self,
        control_ids: Mapping[str, int],
        encode: Callable[[str], list[int]],
        vocabulary: int,
        options: FormatOptions,
        empty_thought: bool,
    ) -> None:
        self.ids, self.marks = control_ids, {number: mark for mark, number in control_ids.items()}
        self.vocabulary, self.options = vocabulary, options
        self.empty_thought = options.wants_empty_thought(empty_thought)
        self.headers = {role: encode(f"{c.TURN}{role}") for role in ("system", "user", "model")}
        self.empty_channels = [encode(f"{c.THOUGHT_OPEN}{blank}{c.CHANNEL_END}") for blank in ("", "\n")]

    def audit(self, data: dict[str, Json], notes: Notes) -> Row:
        row = self._read(data)
        if not any(row.trained):
            notes.add(NO_LABELS, "Every label is -100, so the row teaches nothing.")
        if row.ids[0] != self.ids[c.BOS]:
            notes.add(MISSING_BOS, "The row does not start with <bos>, as every prompt of a server does.")
        faults: dict[Code, list[str]] = {}
        # A packed row holds several conversations, each from its own BOS.
        starts = [at for at, number in enumerate(row.ids) if at and number == self.ids[c.BOS]]
        for start, end in pairwise([0, *starts, len(row.ids)]):
            part = _Conversation(self, Row(row.ids[start:end], row.trained[start:end], row.start + start), faults)
            if start and (
                row.ids[start - 1] == self.ids[c.BOS] or row.ids[start + 1 : start + 2] != [self.ids[c.TURN]]
            ):
                part.report(EXTRA_BOS, 0, "is a second <bos>. A server sends exactly one.")
            part.check()
        for code, messages in faults.items():
            notes.add(code, messages[0] + (f" The row has {len(messages):,} such places." if messages[1:] else ""))
        return row

    def _read(self, data: dict[str, Json]) -> Row:
        column = next(name for name in ("labels", *_MASKS) if data.get(name) is not None)
        ids, labels = data["input_ids"], data[column]
        for name, values in (("input_ids", ids), (column, labels)):
            if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
                raise RecordStopped(MALFORMED_TOKENS, f"{name} is not a list of whole numbers.")
        if len(ids) != len(labels):
            raise RecordStopped(MALFORMED_TOKENS, f"There are {len(ids):,} input_ids and {len(labels):,} {column}.")
        if self.ids[c.TURN] not in ids or min(ids) < 0 or max(ids) >= self.vocabulary:
            problem = "The ids hold no Gemma 4 turn, or lie outside the vocabulary. They may be another model's."
            raise RecordStopped(MALFORMED_TOKENS, problem)
        if column != "labels":
            labels = [number if flag else _MASKED for number, flag in zip(ids, labels, strict=True)]
        trained = [label != _MASKED for label in labels]
        for at, (number, label) in enumerate(zip(ids, labels, strict=True)):
            if label != _MASKED and label != number:
                problem = f"Token {at:,} is {number} but its label is {label}, so the wrong token would be predicted."
                raise RecordStopped(SHIFTED_LABELS, problem)
        real = [at for at, number in enumerate(ids) if number != self.ids[c.PAD]]
        return Row(ids[real[0] : real[-1] + 1], trained[real[0] : real[-1] + 1], real[0])


class _Conversation:
    """One conversation of a row. The checks step from control token to control token."""

    def __init__(self, auditor: Auditor, row: Row, faults: dict[Code, list[str]]) -> None:
        self.auditor, self.options, self.faults = auditor, auditor.options, faults
        self.ids, self.trained, self.start = row.ids, row.trained, row.start
        self.marks = {at: auditor.marks[number] for at, number in enumerate(row.ids) if number in auditor.marks}
        self.thinking = c.THINK in self.marks.values()

    def report(self, code: Code, at: int, fault: str) -> None:
        self.faults.setdefault(code, []).append(f"Token {self.start + at:,} {fault}")

    def check(self) -> None:
        role, result_at = "", None
        for at, mark in self.marks.items():
            if mark == c.TURN:
                role = self._role(at)
                if role == "model":
                    self._check_step_start(at + len(self.auditor.headers[role]) + 1)
            elif mark == c.TURN_END and role in ("system", "user"):
                if self.trained[at - 1] and role not in self.options.train_on:
                    self.report(TRAINED_PROMPT, at, f"ends a trained {role} turn. The model would learn to write it.")
            elif mark == c.TURN_END:
                if self._ends_trained_text(at) and not self.trained[at]:
                    self.report(UNTRAINED_STOP, at, "is a masked <turn|> after an answer. The model would never stop.")
            elif mark == c.CALL_END:
                self._check_call_end(at)
            elif mark == c.RESULT:
                result_at = at + (self.marks.get(at - 1) != c.RESULT_END)
            elif mark == c.RESULT_END and result_at is not None:
                if any(self.trained[result_at : at + 1]) and "result" not in self.options.train_on:
                    self.report(TRAINED_RESULT, result_at, "starts a trained result. The model would invent results.")
                if self.thinking:
                    self._check_step_start(at + 1)
            elif mark == c.CHANNEL:
                self._check_channel(at)
        self._check_end(role)

    def _role(self, at: int) -> str:
        return next((role for role, header in self.auditor.headers.items() if self._has(at, header)), "")

    def _has(self, at: int, ids: list[int]) -> bool:
        return self.ids[at : at + len(ids)] == ids

    def _is_trained(self, at: int) -> bool:
        return at < len(self.ids) and self.trained[at]

    def _ends_trained_text(self, at: int) -> bool:
        return self.trained[at - 1] and self.marks.get(at - 1) not in (
            c.RESULT_END,
            c.CHANNEL_END,
            c.RESULT,
            c.CALL_END,
        )

    def _check_step_start(self, at: int) -> None:
        if not self._is_trained(at) or self.marks.get(at) in (c.CHANNEL, c.RESULT, c.TURN_END):
            return
        if self.thinking:
            self.report(MISSING_CHANNEL, at, "starts a trained step with no channel. It would teach not to think.")
        elif self.auditor.empty_thought:
            self.report(MISSING_CHANNEL, at, "starts a trained step without the empty channel that a server sends.")

    def _check_call_end(self, at: int) -> None:
        following = self.marks.get(at + 1)
        if self.trained[at] and following != c.CALL and not (following == c.RESULT and self.trained[at + 1]):
            self.report(UNTRAINED_STOP, at, "ends a call, but no trained <|tool_response> stops the model after it.")

    def _check_channel(self, at: int) -> None:
        empty = next((len(ids) for ids in self.auditor.empty_channels if self._has(at, ids)), 0)
        if empty and any(self.trained[at : at + empty]):
            self.report(TRAINED_CHANNEL, at, "opens a trained empty channel. The model would learn not to think.")
        elif at < self._last_prompt:
            if not (self.options.empty_thought == "every-turn" if empty else self.options.preserve_thinking):
                self.report(UNSERVED_CHANNEL, at, "opens a channel that a server drops before the later, trained turn.")
        elif empty and not (self.thinking or self.auditor.empty_thought):
            self.report(UNSERVED_CHANNEL, at, "opens an empty channel, which this model's template does not send.")

    def _check_end(self, role: str) -> None:
        """A row may end with newlines or EOS after its stop token, but not in the middle of a trained step."""
        last = next((at for at, mark in reversed(self.marks.items()) if mark != c.EOS), None)
        if role != "model" or last is None or self.marks[last] in (c.TURN_END, c.RESULT, c.CALL_END):
            return
        if self._ends_trained_text(len(self.ids)):
            self.report(UNTRAINED_STOP, len(self.ids) - 1, "ends a trained step with no stop token, as if cut off.")

    @cached_property
    def _last_prompt(self) -> int:
        """Where the last user turn before a trained token starts. A server shows no thought from before there."""
        last_trained = max((at for at, trained in enumerate(self.trained) if trained), default=0)
        turns = (at for at, mark in self.marks.items() if mark == c.TURN and at < last_trained)
        return max((at for at in turns if self._role(at) == "user"), default=0)
