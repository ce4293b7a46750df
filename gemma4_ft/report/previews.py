"""Small copies of pictures and sounds, to embed in a page. A record's own bytes never reach the browser."""

from base64 import b64encode
from io import BytesIO

from gemma4_ft.encode.media import Item, Sizing
from gemma4_ft.findings import RecordStopped
from gemma4_ft.read.media_codecs import decode_audio, decode_image, extra
from gemma4_ft.read.media_files import read_file
from gemma4_ft.report.steps import Piece

_PAGE_BYTES, _SIDE = 6 << 20, 384


class Previews:
    """Those of one page, until it is full."""

    def __init__(self) -> None:
        self._left = _PAGE_BYTES

    def of(self, item: Item) -> list[Piece]:
        if self._left <= 0:
            return [Piece("note", "[no room for more previews]")]
        try:
            url = (_picture if item.kind == "image" else _sound)(read_file(item.source))
        except RecordStopped as stop:
            return [Piece("note", f"[the {item.kind} {stop.message}]")]
        self._left -= len(url)
        return [Piece(item.kind, url)]


def _picture(content: bytes) -> str:
    image = decode_image(content).convert("RGBA")
    image.thumbnail((_SIDE, _SIDE))
    image.save(file := BytesIO(), "WEBP")
    return f"data:image/webp;base64,{b64encode(file.getvalue()).decode()}"


def _sound(content: bytes) -> str:
    sizing = Sizing({})
    samples = decode_audio(content, sizing.rate, sizing.most_seconds)
    extra("soundfile").write(file := BytesIO(), samples, sizing.rate, format="MP3")
    return f"data:audio/mpeg;base64,{b64encode(file.getvalue()).decode()}"
