"""A table of recordings and their text, put to the model in the words that Gemma 4 was trained on."""

from typing import NamedTuple

from gemma4_ft.conversation import Json
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.read.columns import NAMES, is_filled
from gemma4_ft.read.draft import Draft
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.values import as_text

NOT_SPEECH = Code("not-a-speech-row", "error", "Fill it in, or name its column: --map audio=, text= or response=.")

_TRANSCRIBE = (
    "Transcribe the following speech segment in {0} into {0} text.\n\n"
    "Follow these specific instructions for formatting the answer:\n"
    "*   Only output the transcription, with no newlines.\n"
    "*   When transcribing numbers, write the digits, i.e. write 1.7 and not one point seven,"
    " and write 3 instead of three."
)
_TRANSLATE = (
    "Transcribe the following speech segment in {0}, then translate it into {1}.\n"
    "When formatting the answer, first output the transcription in {0}, then one newline,"
    " then output the string '{1}: ', then the translation in {1}."
)
_RECORDING = (*NAMES["audios"], "file_name", "audio_filepath", "path", "file")
_TRANSCRIPT = ("text", "transcript", "transcription", "sentence")


class Speech(NamedTuple):
    """The language that is spoken, and the one to translate it into, if any."""

    language: str
    target: str | None = None


def as_chat(record: Columns, speech: Speech, draft: Draft) -> None:
    """The recording follows the instruction, so that all rows of an optimizer step share that."""
    notes, draft.dialect = draft.notes, "speech"
    recording = _cell(record, _RECORDING, "recording")
    if speech.target is None:
        prompt = _TRANSCRIBE.format(speech.language)
        answer = _line(_cell(record, ("response", *_TRANSCRIPT), "transcript"), notes)
    else:
        prompt = _TRANSLATE.format(*speech)
        transcript = _line(_cell(record, _TRANSCRIPT, "transcript"), notes)
        translation = _line(_cell(record, ("response", "translation"), "translation"), notes)
        answer = f"{transcript}\n{speech.target}: {translation}"
    question = [{"type": "text", "text": prompt}, {"type": "audio"}]
    messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for name in [name for name in record if name not in NAMES["system"]]:
        record.use(name, "bookkeeping")  # Such tables describe the speaker, and spell the transcript in several ways.
    record.update(messages=messages, audios=recording)
    record.mapped.clear()
    record.find_parts()


def _cell(record: Columns, names: tuple[str, ...], what: str) -> Json:
    name = next((name for name in names if is_filled(record.get(name))), None)
    value = None if name is None else record.use(name, what)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise RecordStopped(NOT_SPEECH, f"The record has no {what} under any of: {', '.join(names)}.")
    return value


def _line(value: Json, notes: Notes) -> str:
    """The prompts give newlines a meaning."""
    lines = as_text(value).strip().splitlines()
    if len(lines) > 1:
        notes.counts["line breaks in speech text made spaces"] += len(lines) - 1
    return " ".join(filter(None, map(str.strip, lines)))
