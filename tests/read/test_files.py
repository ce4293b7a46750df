import csv
import gzip
import json
import shutil

import openpyxl
import pytest

from gemma4_ft import read_conversations, validate_data
from gemma4_ft.conversation import Model, System, User
from gemma4_ft.errors import Gemma4Error
from gemma4_ft.read import ReadOptions, read_records
from tests.read.records import ANSWER, ASK, CALL, CALLING, PLAIN, TOOLS, A, Q
from tests.support.conversations import write_jsonl


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def answers(path):
    return [conversation.steps[-1].text for conversation in read_conversations(path)]


def test_a_workbook_gives_each_sheet_below_its_title_and_each_cell_as_shown(tmp_path):
    shown = {"0.00": (3.1, "3.10"), "000": (7, "007"), "0%": (0.15, "15%"), '"$"#,##0.00': (1234.5, "$1,234.50")}
    shown["General"] = (0.1 + 0.2, "0.3")
    numbers = [["Question", "Answer"], *([Q, value] for value, _ in shown.values())]
    book = workbook(
        tmp_path / "a.xlsx", May=[["Export of May"], [], [None, "q", "a"], [None, Q, A], []], June=numbers, Empty=[]
    )
    for row, number_format in enumerate(shown, 2):
        book["June"].cell(row, 2).number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert answers(tmp_path / "a.xlsx") == answers(tmp_path) == [A, *(text for _, text in shown.values())]
    assert next(read_records(tmp_path))[:2] == (f"{tmp_path / 'a.xlsx'}:May", 4)


def test_a_workbooks_test_sheet_and_failed_formulas_are_not_trained(tmp_path):
    workbook(tmp_path / "a.xlsx", train=[["q", "a"], [Q, "#REF!"], [Q, "=1+1"]], test=[["q", "a"], [Q, A]])
    codes = [finding.code for finding in validate_data(tmp_path / "a.xlsx").findings]
    assert codes == ["bad-cell", "empty-answer", "mixed-splits"]


@pytest.mark.parametrize("kind", ["tar", "gztar", "xztar", "zip"])
def test_archives_give_their_data_files_of_any_kind(tmp_path, kind):
    (folder := tmp_path / "set").mkdir()
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(json.dumps({"q": Q, "a": "1"}).encode()))
    (folder / "b.csv").write_text(f"q,a\n{Q},2\n")
    (folder / "._b.csv").write_bytes(b"\0\5")
    workbook(folder / "c.xlsx", only=[["q", "a"], [Q, 3]])
    assert answers(shutil.make_archive(tmp_path / "all", kind, folder)) == ["1", "2", "3"]


CELLS = ['"No mooring', 'It is 27"', '"Hello," she said', '"Quoted"', 'a "b" c']


def test_tsv_reads_alike_with_and_without_quoting(tmp_path):
    (tmp_path / "plain.tsv").write_text("q\ta\n" + "".join(f"{cell}\t{cell}\n\n" for cell in CELLS))
    assert answers(tmp_path / "plain.tsv") == CELLS
    cells = [*CELLS, "two\n\nlines", "a\ttab"]
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        with (tmp_path / "quoted.tsv").open("w", newline="") as file:
            rows = [["q", "a"], *([question, cell] for cell in cells for question in (Q, cell))]
            csv.writer(file, delimiter="\t", quoting=quoting).writerows(rows)
        assert answers(tmp_path / "quoted.tsv") == [cell for cell in cells for _ in range(2)]


def test_a_number_keeps_its_spelling_as_text_and_stays_a_number_in_a_call(tmp_path):
    lines = [
        '{"q": 1.50, "a": 1e3}',
        '{"q": "?", "a": {"version": 3.10, "n": [1.0, 2]}}',
        '[{"role": "user", "content": "?"}, {"role": "assistant", "content": 3.10}]',
        '{"q": "?", "tool_name": "f", "arguments": {"x": 3.10}, "tool_result": 2.50, "a": "Done"}',
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert answers(tmp_path / "a.jsonl") == ["1e3", '{"version": 3.10, "n": [1.0, 2]}', "3.10", "Done"]
    step = list(read_conversations(tmp_path / "a.jsonl"))[3].steps[0]
    assert [type(step.calls[0].arguments["x"]), type(step.results[0].value)] == [float, float]


@pytest.mark.parametrize(
    "line",
    [
        '{"q": "?", "a": "one", "a": "two"}',
        '{"q": "?", "a": "one", "A": "two"}',
        '{"q": "\\u003a", "a": "one", "a": "two"}',
        '{"q": "?", "a": "one", "x": NaN, "\\u0061": "two"}',
        '{"messages": [{"role": "user", "content": "?", "role": "assistant", "content": "!"}]}',
        '{"q": "?", "tool_name": "f", "arguments": "{\\"x\\": 1, \\"x\\": 2}"}',
    ],
)
def test_a_key_that_stands_twice_is_an_error(tmp_path, line):
    (tmp_path / "a.jsonl").write_text(line)
    assert [finding.code for finding in validate_data(tmp_path / "a.jsonl").findings] == ["duplicate-key"]


def test_a_header_that_stands_twice_is_an_error(tmp_path):
    (tmp_path / "a.csv").write_text("q,a,note,Note\nx,y,1,2\n")
    with pytest.raises(Gemma4Error, match="two columns are called 'Note'"):
        validate_data(tmp_path / "a.csv")


def test_a_column_without_a_name_is_accounted_for(tmp_path):
    (tmp_path / "a.csv").write_text(f",q,,a\n0,{Q},,{A}\n1,{Q},The tide is out.,{A}\n")
    assert [(each.line, each.code) for each in validate_data(tmp_path / "a.csv").findings] == [(3, "unread-column")]


def test_keys_beside_the_list_of_records_hold_for_each(tmp_path):
    rows = [{"query": Q, "answer": CALL}, {"query": Q, "answer": A, "system": "Be long."}]
    wrapper = {"description": "Questions about docks.", "system": "Be brief.", "tools": TOOLS, "qa_pairs": rows}
    (path := tmp_path / "a.json").write_text(json.dumps(wrapper, indent=1))
    messages = [each.messages for each in read_conversations(path)]
    assert messages == [[System("Be brief."), *CALLING], [System("Be long."), *PLAIN]]
    path.write_text(json.dumps(wrapper | {"persona": "You are the harbour master."}))
    assert [finding.code for finding in validate_data(path).findings] == ["unread-column"]
    path.write_text(json.dumps({"train": rows, "test": rows}))
    with pytest.raises(Gemma4Error, match="'test'"):
        validate_data(path)


def test_rows_of_messages_are_gathered_by_their_conversation(tmp_path):
    rows = ["b,2,assistant,Two,en", "a,1,user,1?,de", "b,1,user,2?,en", "a,2,assistant,One,de"]
    (path := tmp_path / "a.csv").write_text("\n".join(["Conversation ID,turn,speaker,text,lang", *rows]))
    assert [each.messages for each in read_conversations(path)] == [
        [User("2?"), Model("Two")],
        [User("1?"), Model("One")],
    ]
    assert len(list(read_conversations(path, ReadOptions(where=("lang=de",))))) == 1


def test_without_an_id_a_system_prompt_begins_the_next_conversation(tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, ASK, ANSWER]
    path = write_jsonl(tmp_path / "a.jsonl", [*chat, *chat, *chat[:2], {**ANSWER, "reward": 0}])
    summary = validate_data(path)
    assert summary.statuses == {"kept": 2, "dropped": 1}


def test_a_broken_line_rejects_its_whole_conversation(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f'{json.dumps(ASK)}\n{{"role": "us\n{json.dumps(ANSWER)}\n')
    summary = validate_data(path)
    assert (summary.kept, [(each.line, each.code) for each in summary.findings]) == (0, [(2, "invalid-json")])
