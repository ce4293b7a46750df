"""Open a conversation's pictures and sounds: find each, decode it once to prove it sound, and measure it."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from gemma4_ft.conversation import Conversation, Media, MediaKind, Message, Model, User
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.media import TOWERS, Item, Sizing, digest_of
from gemma4_ft.findings import Code, Notes, RecordStopped
from gemma4_ft.read import ReadOptions, media_files
from gemma4_ft.read.media_codecs import BROKEN, decode_audio, decode_image

NO_TOWER = Code("media-not-for-model", "error", "Every published size sees, and E2B, E4B and 12B hear. Choose one.")

_REMEMBERED_FILES, _REMEMBERED_URLS = 4096, 8


def has_media(conversation: Conversation) -> bool:
    for message in conversation.messages:
        if type(message) is User:
            if type(message.content) is not str:
                return True
        elif type(message) is Model and message.results and any(result.media for result in message.results):
            return True
    return False


def map_media(conversation: Conversation, change: Callable[[Media], Media]) -> Conversation:
    def changed(message: Message) -> Message:
        if isinstance(message, User) and not isinstance(message.content, str):
            return replace(message, content=tuple(p if isinstance(p, str) else change(p) for p in message.content))
        if isinstance(message, Model):
            return replace(message, results=[replace(r, media=tuple(map(change, r.media))) for r in message.results])
        return message

    return Conversation(list(map(changed, conversation.messages)), conversation.tools)


def media_of(conversation: Conversation) -> list[Media]:
    """In the order in which `map_media` meets it."""
    found: list[Media] = []

    def collect(media: Media) -> Media:
        found.append(media)
        return media

    map_media(conversation, collect)
    return found


def by_content(conversation: Conversation) -> Conversation:
    """For comparing conversations: a file's name says nothing about what it shows."""
    return map_media(conversation, lambda media: Media(media.kind, media.digest) if isinstance(media, Item) else media)


class Opener:
    """Without a checkpoint, the limits are those that all published sizes have."""

    def __init__(self, checkpoint: Checkpoint | None, reading: ReadOptions, image_tokens: int | None) -> None:
        self.checkpoint, self.reading, self.image_tokens = checkpoint, reading, image_tokens
        self._roots = [Path(reading.media_root).resolve()] if reading.media_root else []
        self._measure_file = lru_cache(_REMEMBERED_FILES)(self._measure)
        self._fetch = lru_cache(_REMEMBERED_URLS)(media_files.fetch)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process starts with empty caches."""
        return Opener, (self.checkpoint, self.reading, self.image_tokens)

    def open(self, conversation: Conversation, notes: Notes) -> Conversation:
        """A copy in which each sound piece of media is an `Item`. Each other piece gets an error in `notes`."""
        folders = list(dict.fromkeys([media_files.folder_of(notes.file), *self._roots]))

        def opened(media: Media) -> Media:
            if not media.source:  # a marker without an item, which the reader has reported
                return media
            try:
                item = self._open(media, folders)
            except RecordStopped as stop:
                name = f"{media.source!r:.200}" if isinstance(media.source, str) else "in the record"
                notes.add(stop.code, f"The {media.kind} {name} {stop.message}")
                return media
            notes.counts["images" if item.kind == "image" else "audio clips"] += 1
            return item

        return map_media(conversation, opened)

    @cached_property
    def _sizing(self) -> Sizing:
        return Sizing(self.checkpoint.processor_config if self.checkpoint else {}, self.image_tokens)

    def _open(self, media: Media, folders: list[Path]) -> Item:
        kind, source = media.kind, media.source
        if self.checkpoint and not self.checkpoint.config.get(TOWERS[kind]):
            sense = "see" if kind == "image" else "hear"
            raise RecordStopped(NO_TOWER, f"is of no use to {self.checkpoint.name}, which cannot {sense}.")
        if isinstance(source, bytes):
            return self._measure(kind, source)
        if not media_files.is_remote(source):
            path = media_files.locate(source, folders)
            return self._measure_file(kind, str(path), media_files.stamp_of(path))
        if not self.reading.fetch_media:
            raise RecordStopped(media_files.REMOTE, "is a URL, and nothing is fetched unless you ask.")
        return self._measure(kind, self._fetch(source))

    def _measure(self, kind: MediaKind, source: str | bytes, stamp: int = 0) -> Item:
        content, sizing = media_files.read_file(source), self._sizing
        if kind == "image":
            length, budget = sizing.image_length(*decode_image(content).size), sizing.budget
        else:
            length, budget = sizing.audio_length(len(decode_audio(content, sizing.rate, sizing.most_seconds))), 0
        if not length:
            raise RecordStopped(BROKEN, "is too short to make one token.")
        return Item(kind, source, digest_of(content), length, budget, stamp)
