import pytest

from gemma4_ft.findings import Notes, RecordStopped
from gemma4_ft.read import ReadOptions, Record, decode_record, read_conversation, read_records


def _outcome(record, **options):
    notes, conversation = Notes(), None
    try:
        conversation = read_conversation(decode_record(record), notes, ReadOptions(**options))
    except RecordStopped as stop:
        notes.add(stop.code, stop.message)
    return conversation, notes


@pytest.fixture
def outcome():
    """The conversation, or None if the record was stopped, and the notes on it."""
    return lambda data, **options: _outcome(data if isinstance(data, Record) else Record("x", 1, data), **options)


@pytest.fixture
def codes(outcome):
    return lambda data, **options: [finding.code for finding in outcome(data, **options)[1].findings]


@pytest.fixture
def read(outcome):
    """The conversation in a record that gives exactly the `expected` findings."""

    def run(data, *expected, **options):
        conversation, notes = outcome(data, **options)
        assert [finding.code for finding in notes.findings] == list(expected), notes.findings
        return conversation

    return run


@pytest.fixture
def read_all(read):
    return lambda sources, *expected: [read(record, *expected) for record in read_records(sources)]
