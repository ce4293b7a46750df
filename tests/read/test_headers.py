"""The header of a table is told from titles above it and from the rows below it."""

import pytest

from gemma4_ft.read import read_records


@pytest.mark.parametrize("title", ["", "Exported chats\n\n"])
@pytest.mark.parametrize(("suffix", "separator"), [("csv", ","), ("csv", ";"), ("tsv", "\t")])
def test_a_row_whose_cells_spell_column_names_is_not_taken_for_the_header(tmp_path, title, suffix, separator):
    """`a` and `user` are both names of columns, and in this header only `role` is."""
    rows = ["conv,role,body", "a,user,Where is the harbour?", "a,assistant,North."]
    path = tmp_path / f"chats.{suffix}"
    path.write_text(title + "\n".join(rows).replace(",", separator))
    cells = [record.raw for record in read_records(path)]
    assert cells == [
        {"conv": "a", "role": "user", "body": "Where is the harbour?"},
        {"conv": "a", "role": "assistant", "body": "North."},
    ]
