import copy
import json
import random
import re
import shlex

import pytest

from gemma4_ft import InvalidData, convert_data, validate_data
from gemma4_ft.conversation import Model, User
from tests.read.records import ANSWER, ASK, PLAIN, A, Q
from tests.read.test_dialects import PLAIN_RECORDS, TOOL_RECORDS
from tests.read.test_logs import LOGS, OPENAI_CALL
from tests.support.conversations import write_jsonl

ROW = {"question": Q, "answer": A}
TABLES = [
    ROW,
    {"instruction": Q, "input": "", "output": A, "id": 7},
    {"prompt": Q, "chosen": A, "rejected": "No."},
    {"query": Q, "tool_name": "depth", "arguments": {}},
    {"prompt": f"[INST] {Q} [/INST]", "completion": A},
]
SENTENCES = ["The tide turns at six.", "mind the gap by the ramp", "Ferry cancelled!", "今天的渡轮因为大风停航了。"]
NEW_KEYS = ["note", "remark", "Hint Text", "x7", "aside", "extra", "followUp", "background", "content2", "info"]


def holders(value, inside=None):
    """Every message, part and call in a record."""
    if isinstance(value, list):
        for item in value:
            yield from holders(item, inside)
    elif isinstance(value, dict):
        is_listed = inside in ("messages", "conversations", "conversation", "contents", "input", "tool_calls")
        is_wrapper = "messages" in value or "inputBodyJson" in value or all(type(v) is list for v in value.values())
        if (is_listed or inside in ("content", "parts", "function")) and not is_wrapper:
            yield value
        for key, item in value.items():
            if key not in ("tools", "arguments", "args", "response", "mapping", "output", "outputs"):
                yield from holders(item, key)


def test_a_sentence_under_a_new_key_is_in_the_conversation_or_in_a_finding(outcome):
    rng, places = random.Random(0), 0
    chats = [*PLAIN_RECORDS.values(), *TOOL_RECORDS.values(), [ASK, {"role": "assistant", "tool_calls": [OPENAI_CALL]}]]
    chats += [record for name, (record, _) in LOGS.items() if name not in ("claude code", "codex")]
    for seed in [*TABLES, *({"messages": each} if isinstance(each, list) else each for each in chats)]:
        seed = json.loads(json.dumps(seed))  # so that no object stands in two places
        for at in range(1 if seed in TABLES else len(list(holders(seed)))):
            for key in rng.sample(NEW_KEYS, 4):
                record, sentence = copy.deepcopy(seed), rng.choice(SENTENCES)
                (record if seed in TABLES else list(holders(record))[at])[key] = sentence
                conversation, notes = outcome(record)
                errors = [each.message for each in notes.findings if each.severity == "error"]
                assert sentence in repr(conversation) or any(sentence in each for each in errors), record
                places += 1
    assert places > 400


@pytest.mark.parametrize(
    "more",
    [
        {"id": "r 17 of the second batch", "source": "A long talk with the harbour master.", "License": "CC BY SA 4.0"},
        {"metadata": {"note": "Checked by two people."}, "tags": ["sea", "depth of the dock"], "__index_level_0__": 3},
        {
            "when": "Tue Jan 5 17:00:49 UTC 2027",
            "level": "Level 5",
            "firm": "Acme Inc.",
            "area": "open question answering",
        },
        {"document": "manual.pdf", "passage": 12, "sentence": "3", "page": "https://a.example/Dock_(ship)"},
        {"c": 3, "ok": True, "embedding": [0.1, 0.2], "status": "in progress", "error": None, "finish_reason": "stop"},
        {"text": f"### Instruction: {Q}\n### Response: {A}", "original_question": Q, "reward": 0.3, "notes": ""},
    ],
)
def test_bookkeeping_and_repeats_are_no_fault(read, more):
    assert read(ROW | more).messages == PLAIN


def test_the_unknown_neighbours_of_a_whole_conversation_are_bookkeeping(read):
    record = {
        "messages": [ASK, ANSWER],
        "summary": "A talk about the dock.",
        "prompt": Q,
        "solution": "It is 4 m deep.",
    }
    assert read(record).messages == PLAIN


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (ROW | {"explanation": "The chart gives the depth."}, "explanation"),
        ({"prompt": Q, "response": A, "output": "5"}, "output"),
        (ROW | {"schema": "CREATE TABLE t(a INT)"}, "schema"),
        (ROW | {"sql_context": "docks"}, "sql_context"),
        ([ASK, {**ANSWER, "action": "depth(berth='east')"}], "action"),
        (ROW | {"api": {"name": "depth", "args": {}}}, "api"),
        (ROW | {"options": {"A": "4", "B": "5"}}, "options"),
        ({"instruction": "Translate.", "source": "Wie tief ist das Dock?", "target": Q}, "source"),
        ({"messages": [ASK, ANSWER], "documents": [{"text": "The dock was dredged in May."}]}, "documents"),
        ({"messages": [ASK, ANSWER], "response": "It is five metres deep."}, "response"),
        ([{**ASK, "text": "Hurry"}, ANSWER], "text"),
        ([{**ASK, "attachments": ["chart.pdf"]}, ANSWER], "attachments"),
        ([ASK, {**ANSWER, "actions": [{"tool": "depth", "input": {}}]}], "actions"),
        ([ASK, {"role": "assistant", "tool_calls": [{"name": "depth", "berth": "east"}]}], "berth"),
        ([ASK, {"role": "assistant", "tool_calls": [{"name": "depth", "payload": {"berth": 3}}]}], "payload"),
    ],
)
def test_an_unread_key_is_an_error_that_ignore_settles(outcome, read, record, key):
    (finding,) = outcome(record)[1].findings
    assert finding.severity == "error" and f"--ignore {key}" in finding.message
    assert read(record, ignore=(key,)).messages[0] in (User(Q), User("Translate."))


@pytest.mark.parametrize(
    "options",
    [
        {"A": "Two, or less", "B": "Four"},
        {"option_1": "Two, or less", "option_2": "Four"},
        {"choices": ["Two, or less", "Four"]},
        {"choices": {"text": ["Two, or less", "Four"], "label": ["A", "B"]}},
    ],
)
def test_the_template_that_a_finding_offers_puts_the_options_in_the_question(cli, tmp_path, options):
    path = write_jsonl(tmp_path / "quiz.jsonl", [{"Question": Q, **options, "Answer": "B"}])
    (finding,) = validate_data(path).findings
    flags = shlex.split(re.search(r"--map '.*?'", finding.message)[0])
    assert cli("convert", path, "--to", "messages", "-o", tmp_path / "out", *flags).exit_code == 0
    asked, answer = json.loads((tmp_path / "out").read_text())["messages"]
    assert (asked["content"], answer["content"]) == (f"{Q}\nA. Two, or less\nB. Four", "B")


def test_map_names_roles_and_the_keys_of_messages(cli, tmp_path):
    said = [("Client", Q), ("advisor", A), ("caller", Q), ("advisor", A)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"log": [{"who": who, "says": text} for who, text in said]}])
    flags = ["--map=messages=log,role=who,content=says", "--map=user=client", "--map=user=caller,assistant=advisor"]
    assert cli("convert", path, "--to", "messages", "-o", tmp_path / "out", *flags).exit_code == 0
    assert json.loads((tmp_path / "out").read_text())["messages"] == [ASK, ANSWER] * 2


def test_a_template_keeps_commas_and_braces_and_leaves_the_rest_to_be_accounted_for(read, codes):
    record = {"row": {"q": Q, "n": 3}, "answer": A}
    assert read(record, map={"prompt": "{row.q}, {{{row.n}}}"}).messages == [User(f"{Q}, {{3}}"), Model(A)]
    assert codes({"row": {"q": Q, "aside": SENTENCES[0]}, "answer": A}, map={"prompt": "row.q"}) == ["unread-column"]
    assert codes(ROW | {"context": SENTENCES[0]}, map={"prompt": "question"}) == ["unread-column"]


def test_the_short_cut_gives_what_the_dialects_give(outcome):
    rng = random.Random(0)
    names = ["question", "Instruction", "input", "answer", "output", "messages", "id", "kind", "b", "text", "model"]
    values = [
        Q,
        A,
        "",
        " ",
        None,
        3,
        "tag",
        [ASK, ANSWER],
        f"[INST] {Q} [/INST]",
        json.dumps(ANSWER),
        "<think>Hm.</think>So.",
    ]
    names += ["label", "reward", "split", "metadata", "finish_reason", "tags", "result"]
    values += [0, 1, False, "train", "length", [], {}, {"reward": 0}, {"finish_reason": "length"}, {"note": A}]
    seeds = [ROW, {"Instruction": Q, "input": "1 2", "output": A}, {"messages": [ASK, ANSWER]}]
    for _ in range(4000):
        record = rng.choice(seeds) | {rng.choice(names): rng.choice(values) for _ in range(rng.randint(0, 2))}
        assert outcome(record) == outcome(record, ignore=("any option turns the short cut off",)), record


def test_ignoring_a_column_leaves_keys_of_that_name_in_parts(read):
    record = {
        "messages": [ASK, {"role": "assistant", "content": [{"type": "text", "text": A}], "reasoning": "Hm."}],
        "text": "x",
    }
    assert read(record, ignore=("text", "reasoning")).messages == PLAIN


def test_many_rows_with_one_unread_column_give_one_finding(tmp_path):
    rows = [
        {"question": f"{number}?", "answer": A, "hint": f"It is number {number} of many."} for number in range(3000)
    ]
    summary = validate_data(write_jsonl(tmp_path / "a.jsonl", rows))
    assert (len(summary.findings), summary.errors, summary.statuses["rejected"]) == (1, 1, 3000)


@pytest.mark.parametrize("command", ["validate", "convert"])
def test_commands_say_how_each_source_was_read(cli, tmp_path, command):
    rows = [
        {"ID": n, "Question": f"{n}?", "passage": "Text.", "answer": A, "reward": min(n, 1), "x": "y"} for n in range(3)
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    output = ["--to", "messages", "-o", tmp_path / "out"] if command == "convert" else []
    account = (
        f"How {path} was read:\n"
        "  table (2): Question as prompt, passage as context, answer as response\n"
        "  bookkeeping: ID, reward\n"
        "  ignored: x\n"
        "  dropped (1): The record's reward is 0\n"
    )
    assert account in cli(command, path, "--ignore", "x", *output).stdout


@pytest.mark.parametrize(
    ("column", "values", "code"),
    [
        ("label", [1, 0, 0], "ambiguous-label"),
        ("label", ["1", "0.0"], "ambiguous-label"),
        ("label", [0, 1, 2], None),
        ("label", [1, 1], None),
        ("split", ["test", "train"], "mixed-split-rows"),
        ("Split", ["train_sft", "Validation"], "mixed-split-rows"),
        ("split", ["test", "dev"], None),
    ],
)
def test_a_label_or_split_column_is_judged_by_all_of_its_rows(cli, tmp_path, column, values, code):
    path = write_jsonl(tmp_path / "a.jsonl", [{"q": f"{n}?", "a": A, column: value} for n, value in enumerate(values)])
    findings = validate_data(path).findings
    assert [finding.code for finding in findings] == [code] * bool(code)
    if code:
        with pytest.raises(InvalidData):
            convert_data(path, tmp_path / "out", to="messages", skip_invalid=True)
        for flags in re.findall(r"--where '.*?'|--ignore \w+", findings[0].message):
            assert cli("validate", path, *shlex.split(flags)).exit_code == 0
