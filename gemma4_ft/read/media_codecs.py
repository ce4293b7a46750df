"""The bytes of a file to a picture or a waveform. Only this needs the `media` extra."""

__lazy_modules__ = ["numpy"]

import warnings
from importlib import import_module
from io import BytesIO
from typing import Any

import numpy as np

from gemma4_ft.errors import Gemma4Error
from gemma4_ft.findings import Code, RecordStopped
from gemma4_ft.read.media import VIDEO
from gemma4_ft.read.media_files import TOO_LARGE

BROKEN = Code("media-broken", "error", "Replace the file. Images are JPEG, PNG or WebP, and audio WAV, FLAC or MP3.")
TOO_LONG = Code("audio-too-long", "error", "Split the recording and its text into shorter pieces. Nothing is cut.")

MOST_PIXELS = 8192 * 8192


def extra(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise Gemma4Error(f"Images and audio need {error.name}. Run: pip install 'gemma4-ft[media]'") from None


def decode_image(content: bytes) -> Any:
    """A Pillow image, turned as its EXIF data says. Its size is judged from the header, before any pixel is decoded."""
    pillow, operations = extra("PIL.Image"), extra("PIL.ImageOps")
    too_large = RecordStopped(TOO_LARGE, f"has more than {MOST_PIXELS:,} pixels.")
    try:
        with warnings.catch_warnings(action="ignore", category=pillow.DecompressionBombWarning):
            image = pillow.open(BytesIO(content), formats=("JPEG", "PNG", "WEBP"))
        if image.width * image.height > MOST_PIXELS:
            raise too_large
        if image.format in ("PNG", "WEBP") and image.is_animated:
            raise RecordStopped(VIDEO, "is an animation, and video is not supported.")
        image.load()
        operations.exif_transpose(image, in_place=True)
    except pillow.DecompressionBombError:
        raise too_large from None
    except pillow.UnidentifiedImageError:
        raise RecordStopped(BROKEN, "is not a JPEG, PNG or WebP file.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise RecordStopped(BROKEN, f"cannot be decoded: {error}.") from None
    return image


def decode_audio(content: bytes, rate: int, most_seconds: float) -> Any:
    """One channel of float32 samples at `rate`. No more of the file is decoded than is needed to refuse it."""

    soundfile = extra("soundfile")
    try:
        with soundfile.SoundFile(BytesIO(content)) as file:
            most = int(most_seconds * file.samplerate)
            channels = file.read(most + 1, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise RecordStopped(BROKEN, f"cannot be decoded: {error.error_string}") from None
    if len(channels) > most:
        seconds = file.frames / file.samplerate
        raise RecordStopped(TOO_LONG, f"lasts {seconds:.2f} seconds, and the model hears at most {most_seconds:g}.")
    if not len(channels) or not np.isfinite(channels).all():
        raise RecordStopped(BROKEN, "has no samples, or some that are not numbers.")
    return extra("soxr").resample(channels.mean(axis=1), file.samplerate, rate)
