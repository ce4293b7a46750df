"""Faults in media are found before training, and data reaches nothing that it was not given."""

import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO

import numpy as np
import pytest
import soundfile
from PIL import Image, ImageFile

from gemma4_ft import read_conversations, validate_data
from gemma4_ft.read import media_codecs, media_files
from tests.support.conversations import write_jsonl
from tests.support.media import audio, chat, image, picture, sound


def asks(*parts):
    return chat([*parts, "What is it?"], "A test.")


def test_validate_names_every_faulty_file_with_its_line_and_needs_no_model(cli, folder):
    (folder / "cut.jpg").write_bytes(picture(size=(300, 300), format="JPEG")[:-900])
    (folder / "text.png").write_text("not a picture")
    rows = [asks(image("a.png")), asks(image("gone.png"), image("cut.jpg")), asks(image("text.png"), audio("a.png"))]
    summary = validate_data(data := write_jsonl(folder / "rows.jsonl", rows))
    found = [(finding.line, finding.code, finding.message.split("'")[1]) for finding in summary.findings]
    assert found == [
        (2, "media-missing", "gone.png"),
        (2, "media-broken", "cut.jpg"),
        (3, "media-broken", "text.png"),
        (3, "media-broken", "a.png"),
    ]
    assert cli("validate", data).exit_code == cli("inspect", data, "--line", 2).exit_code == 1


@pytest.mark.parametrize("path", ["a\0.png", "x" * 5000, ".", "loop.png"])
def test_odd_paths_are_findings(codes, folder, path):
    (folder / "loop.png").symlink_to("loop.png")
    assert codes([asks(image(path))]) == ["media-missing"]


def test_paths_and_links_cannot_leave_the_folder_without_a_media_root(codes, folder):
    (outside := folder.parent / "outside.png").write_bytes(picture())
    (folder / "link.png").symlink_to(outside)
    for path in ("../outside.png", str(outside), outside.as_uri(), "link.png"):
        assert codes([asks(image(path))]) == ["media-outside"]
        assert codes([asks(image(path))], media_root=folder.parent) == []
    assert codes([asks(image("outside.png"))], media_root=folder.parent) == []
    (other := folder.parent / "other").mkdir()
    assert codes([asks(image("../outside.png"))], media_root=other) == ["media-outside"]


@pytest.mark.parametrize("side", [8193, 14_000])
def test_an_oversized_image_is_refused_before_it_is_decoded(codes, folder, monkeypatch, side):
    Image.new("1", (side, side)).save(folder / "huge.png", compress_level=1)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert codes([asks(image("huge.png"))]) == ["media-too-large"]


def test_audio_over_the_limit_is_refused_and_never_cut(codes, folder):
    for seconds, expected in [(30, []), (30.001, ["audio-too-long"]), (0.005, ["media-broken"]), (0, ["media-broken"])]:
        (folder / "clip.wav").write_bytes(sound(seconds=seconds, rate=22_050))
        assert codes([asks(audio("clip.wav"))]) == expected
    soundfile.write(folder / "clip.wav", np.full(999, np.nan), 8000, "FLOAT")
    assert codes([asks(audio("clip.wav"))]) == ["media-broken"]


def test_a_size_that_cannot_hear_refuses_audio(codes, checkpoint):
    assert codes([asks(audio("a.wav")), asks(image("a.png"))], checkpoint("31B")) == ["media-not-for-model"]
    assert codes([asks(image("a.png"))], "tiny") == ["media-not-for-model"]


def test_video_animation_and_miscounted_markers_are_errors(codes, folder):
    first, second = (Image.open(BytesIO(picture(seed))) for seed in (0, 1))
    first.save(folder / "moving.webp", save_all=True, append_images=[second])
    assert codes([asks(image("moving.webp")), asks({"type": "video", "video": "a.mp4"})]) == ["video", "video"]
    assert codes([{**chat("<image><image>Which?", "Both."), "images": ["a.png"]}]) == ["media-count"]


def test_duplicates_are_judged_by_what_the_files_hold(codes, folder):
    (folder / "copy.png").write_bytes((folder / "a.png").read_bytes())
    assert codes([asks(image("a.png")), asks(image("b.png"))]) == []
    assert codes([asks(image("a.png")), asks(image("copy.png"))]) == ["duplicate-record"]


def test_a_missing_extra_says_what_to_install(cli, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    result = cli("validate", write_jsonl(folder / "rows.jsonl", [asks(audio("a.wav"))]))
    assert result.exit_code == 1
    assert "gemma4-ft[media]" in result.output


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_exif_rotation_is_applied(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    plain, turned = (media_codecs.decode_image(picture(format=format, **s)) for s in ({}, {"exif": exif}))
    assert np.array_equal(np.rot90(plain, -1), turned)


@pytest.mark.parametrize(("format", "rate", "channels"), [("WAV", 8000, 6), ("FLAC", 96_000, 2), ("MP3", 44_100, 2)])
def test_any_rate_and_channel_count_gives_the_same_waveform(format, rate, channels):
    expected = soundfile.read(BytesIO(sound()))[0]
    found = media_codecs.decode_audio(sound(rate=rate, channels=channels, format=format), 16_000, 30)
    assert found.shape == expected.shape
    assert np.abs(found - expected)[500:-500].max() < 0.03


@pytest.fixture
def server(monkeypatch, folder):
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response({"/gone": 404, "/moved": 302, "/to-file": 302}.get(self.path, 200))
            self.send_header("Location", "/a.png" if self.path == "/moved" else (folder / "a.png").as_uri())
            self.end_headers()
            with suppress(ConnectionError):
                for _ in range(20 * (self.path == "/slow")):
                    self.wfile.write(b"x")
                    time.sleep(0.1)
                self.wfile.write(bytes(1 << 21) if self.path == "/big" else picture())

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{listener.server_port}", asked
        listener.shutdown()


def test_urls_are_fetched_only_on_request(codes, server):
    url, asked = server
    assert codes([asks(image(f"{url}/moved"))]) == ["media-remote"]
    assert not asked
    assert codes([asks(image(f"{url}/moved"))], fetch_media=True) == []
    assert asked == ["/moved", "/a.png"]


def test_fetching_has_limits_on_size_and_time(codes, server, monkeypatch):
    def fetched(path):
        return codes([asks(image(f"{server[0]}/{path}"))], fetch_media=True)

    assert fetched("gone") == fetched("to-file") == ["media-fetch-failed"]
    monkeypatch.setattr(media_files, "MOST_BYTES", 1 << 20)
    assert fetched("big") == ["media-too-large"]
    monkeypatch.setattr(media_files, "FETCH_SECONDS", 0.5)
    assert fetched("slow") == ["media-fetch-failed"]


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_pillow_image_gives_the_pixels_of_its_file(mode):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.linear_gradient("L").resize((40, 20)).convert(mode).save(file := BytesIO(), "JPEG", exif=exif)
    rows = [{"prompt": "What?", "completion": "Grey.", "image": image} for image in (file.getvalue(), Image.open(file))]
    stored, opened = (
        media_codecs.decode_image(conversation.messages[0].parts[0].source).convert("RGB")
        for conversation in read_conversations(rows)
    )
    assert (opened.size, opened.tobytes()) == ((20, 40), stored.tobytes())
