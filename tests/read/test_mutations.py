import copy
import json
import random

import pytest

from gemma4_ft import validate_data
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.read import read_records
from tests.read.records import TOOLS, answered
from tests.read.test_dialects import PLAIN_RECORDS, TOOL_RECORDS
from tests.read.test_logs import LOGS
from tests.read.test_markup import PLAIN_CALLS, SPLIT_TEXTS, TAGGED_CALLS
from tests.read.test_tables import RANKED

SEEDS = [*PLAIN_RECORDS.values(), *TOOL_RECORDS.values(), *(record for record, _ in LOGS.values())]
SEEDS += [answered(text, tools=TOOLS) for text in (*TAGGED_CALLS, *PLAIN_CALLS)]
SEEDS += [{"prompt": prompt, "completion": completion} for prompt, completion in SPLIT_TEXTS]
SEEDS += RANKED
ODD = [
    None,
    True,
    0,
    -1.5,
    "",
    " ",
    "[",
    "{}",
    "<image>",
    "<think>",
    "\udb85",
    [],
    [[]],
    [None],
    [{}],
    {},
    {"type": []},
]
KEYS = [
    "type",
    "role",
    "content",
    "parts",
    "images",
    "tools",
    "required",
    "properties",
    "items",
    "enum",
    "name",
    "id",
    "function",
    "tool_responses",
]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def mutated(seeds, rng):
    record = copy.deepcopy(rng.choice(seeds))
    for _ in range(rng.randint(1, 3)):
        if not (places := list(slots(record))):
            break
        holder, key = rng.choice(places)
        donor, donor_key = rng.choice(list(slots(rng.choice(seeds))))
        value, action = copy.deepcopy(rng.choice([rng.choice(ODD), donor[donor_key]])), rng.randrange(5)
        if action == 0:
            del holder[key]
        elif action == 1 and isinstance(holder, dict):
            holder[rng.choice([str(donor_key), rng.choice(KEYS)])] = value
        elif action == 2 and isinstance(text := holder[key], str):
            at = rng.randint(0, len(text))
            holder[key] = text[:at] + text[at + rng.randint(1, 20) :]
        else:
            holder[key] = value
    return record


def test_mutated_records_give_findings_and_never_a_traceback():
    rng = random.Random(0)
    summary = validate_data((mutated(SEEDS, rng) for _ in range(5000)), workers=1, examples=1)
    assert summary.records == 5000
    assert 500 < summary.kept < 4500


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv"])
def test_mutated_files_give_findings_or_a_message(tmp_path, codes, name):
    texts = {
        "a.json": json.dumps(SEEDS[:4], indent=1),
        "a.jsonl": "\n".join(map(json.dumps, SEEDS[:4])),
        "a.csv": 'Title\nq,a\n"x, ""y""",z\n' * 3,
    }
    rng, survived = random.Random(1), 0
    for _ in range(300):
        content = bytearray(texts[name].encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 9, 999])] = [rng.choice(b'[]{}",\\\n\r\0\xff')]
        (tmp_path / name).write_bytes(content)
        try:
            survived += [] in [codes(record) for record in read_records(tmp_path / name)]
        except Gemma4Error as error:
            assert name in str(error)
    assert survived > 30
