"""What converted data holds of media, and whether its files are still the ones that it was made from."""

import json
from collections.abc import Iterable
from pathlib import Path

import xxhash
from datasets import Dataset

from gemma4_ft.encode.media import digest_of
from gemma4_ft.encode.media_column import fields_of
from gemma4_ft.encode.store import FIRST_TREE_SCHEMA
from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.pipeline.job import Job
from gemma4_ft.read import Record, decode_record, media_codecs, media_files

_MENDABLE = {
    code.name
    for code in (
        media_files.MISSING,
        media_files.OUTSIDE,
        media_files.FETCH_FAILED,
        media_files.TOO_LARGE,
        media_codecs.BROKEN,
        media_codecs.TOO_LONG,
    )
}
# Runs store fingerprints, so these stay the columns of format 1. The later ones follow from them and the data.
_FINGERPRINTED = [name for name in FIRST_TREE_SCHEMA.names if name != "tree_media"]


def longest_media(tables: Iterable[Dataset]) -> dict[str, int]:
    """For each kind that occurs, the soft tokens of its longest item."""
    longest: dict[str, int] = {}
    for table in tables:
        for kind, length in fields_of(table.data.column("tree_media"), "kind", "length"):
            longest[kind] = max(longest.get(kind, 0), length)
    return longest


def changed_file(table: Dataset) -> str | None:
    """A file that is gone or has other content. Only files that were written since are read."""
    for path, stamp, digest in fields_of(table.data.column("tree_media"), "path", "stamp", "digest"):
        try:
            if path and media_files.stamp_of(Path(path)) != stamp and digest_of(media_files.read_file(path)) != digest:
                return str(path)
        except (OSError, RecordStopped):
            return str(path)
    return None


def any_mended(rejected: Path, job: Job) -> bool:
    """Whether a record that was left out for its media can now be used."""
    with rejected.open("rb") as lines:
        for entry in map(json.loads, lines):
            if _MENDABLE.issuperset(reason["code"] for reason in entry["reasons"]):
                notes = Notes(entry["file"], entry["line"])
                try:
                    job.check(decode_record(Record(notes.file, notes.line, entry["record"].encode())), notes)
                except RecordStopped:
                    continue
                if not notes.rejected:
                    return True
    return False


def has_mendable(codes: Iterable[str]) -> bool:
    return not _MENDABLE.isdisjoint(codes)


def content_fingerprint(table: Dataset) -> str:
    """Media counts by its content, which is part of `tree_hash`, and not by where or when its files were written."""
    digest = xxhash.xxh3_128()
    for batch in table.data.table.select(_FINGERPRINTED).to_batches():
        digest.update(batch.serialize())
    return digest.hexdigest()
