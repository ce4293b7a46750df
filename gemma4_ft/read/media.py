"""Pictures and sounds: where each comes from, and where in the conversation it stands. Nothing is opened here."""

import re
from base64 import b64decode
from urllib.parse import unquote_to_bytes

from gemma4_ft.conversation import Json, Media, MediaKind
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.columns import NAMES, first
from gemma4_ft.read.draft import UNSUPPORTED_CONTENT, Draft, Turn
from gemma4_ft.read.fields import Columns
from gemma4_ft.read.values import describe, embedded

BAD_MEDIA = Code("bad-media", "error", "Give a path, a URL, a data URL or the bytes of the file.")
MEDIA_COUNT = Code("media-count", "error", "Give one <image> or <audio> marker for each item, in the same order.")
VIDEO = Code("video", "error", "Give some of its frames as images, or drop the record.")

COLUMNS = frozenset({*NAMES["images"], *NAMES["audios"], "video", "videos"})
_MARKER = re.compile(r"<(image|audio)>|<\|(image|audio)\|>|<(IMG_CONTEXT|start_of_image)>")
_PLACES = ("bytes", "url", "path", "file_uri", "fileUri", "uri", "src")


def video_found() -> RecordStopped:
    return RecordStopped(VIDEO, "The record has a video, and video is not supported.")


def media_from(kind: MediaKind, value: Json) -> Media:
    """`value` is a path, URL or bytes, or one of the objects in which APIs and `datasets` wrap them."""
    source = value
    if isinstance(value, dict):
        source = first(value, _PLACES)
        if source is None and isinstance(data := value.get("data"), str | bytes):
            source = _base64(data) if isinstance(data, str) and not data.startswith("data:") else data
    if isinstance(source, str) and source.startswith("data:"):
        header, _, data = source.partition(",")
        source = _base64(data) if header.endswith(";base64") else unquote_to_bytes(data.encode(errors="replace"))
    if not source or not isinstance(source, str | bytes):
        raise RecordStopped(BAD_MEDIA, f"An {kind} is given as {describe(value)}, which leads to no file.")
    return Media(kind, source)


def file_from(mime_type: str, source: Json, draft: Draft) -> Media | None:
    """A file that is known by its MIME type. Only pictures and sounds can be read."""
    if mime_type.startswith(("image", "audio")):
        return media_from("image" if mime_type.startswith("image") else "audio", source)
    if mime_type.startswith("video"):
        raise video_found()
    draft.fault(UNSUPPORTED_CONTENT, f"has a file of type {mime_type:.60}, which Gemma 4 cannot read")
    return None


def media_columns(record: Columns) -> list[Media]:
    if first(record, ("videos", "video")):
        raise video_found()
    found = []
    kind: MediaKind
    for kind in ("image", "audio"):
        value = embedded(record.use_part(f"{kind}s"))
        items = value if isinstance(value, list) else [value]
        found += [media_from(kind, item) for item in items if item is not None]
    return found


def place_media(draft: Draft, listed: list[Media], markers_optional: bool) -> None:
    """Put the items of the media columns where markers, or parts without a source, stand for them."""
    turns = [turn for turn in draft.turns if turn.role in ("user", "tool")]
    for turn in turns:
        _read_markers(turn, bool(listed))
    slots = [(turn, at, part) for turn in turns for at, part in enumerate(turn.parts) if isinstance(part, Media)]
    for kind in ("image", "audio"):
        items = [item for item in listed if item.kind == kind]
        empty = [(turn, at) for turn, at, part in slots if part.kind == kind and not part.source]
        if len(empty) == len(items):
            for (turn, at), item in zip(empty, items, strict=True):
                turn.parts[at] = item
        elif items == [part for _, _, part in slots if part.kind == kind]:
            continue  # The column repeats what the parts hold.
        elif not slots and markers_optional and turns:
            parts = turns[0].parts
            turns[0].parts = [*items, *parts] if kind == "image" else [*parts, *items]
        else:
            draft.notes.add(MEDIA_COUNT, f"The record has {len(items)} {kind} items, but markers for {len(empty)}.")


def _read_markers(turn: Turn, has_columns: bool) -> None:
    """Turn markers into parts without a source, unless they only repeat the message's own media parts."""
    own = sum(isinstance(part, Media) for part in turn.parts)
    if not (own or has_columns):
        return
    parts: list[str | Media] = []
    markers = sum(len(_MARKER.findall(part)) for part in turn.parts if isinstance(part, str))
    for part in turn.parts:
        if isinstance(part, Media):
            parts.append(part)
        elif markers == own:
            parts.append(_MARKER.sub("", part))
        else:
            at = 0
            for marker in _MARKER.finditer(part):
                parts += [part[at : marker.start()], Media("audio" if "audio" in marker[0] else "image", "")]
                at = marker.end()
            parts.append(part[at:])
    turn.parts = [part for part in parts if part != ""]


def _base64(text: str) -> bytes:
    digits = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")  # either alphabet
    try:
        return b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise RecordStopped(BAD_MEDIA, f"The media data {text!r:.40} is not base64.") from None
