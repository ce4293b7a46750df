import json
import shutil
from importlib.resources import files

import pytest

from gemma4_ft import FormatOptions, convert_data
from gemma4_ft.encode.store import read_manifest
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.format.template import TemplateMismatch, check_template, current_template

DATA = [{"prompt": "Hi", "completion": "Hello."}]


def with_template(folder, template):
    shutil.copytree(tiny_folder(), folder)
    (folder / "chat_template.jinja").unlink()
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize("revision", ["gemma4", "gemma4_v2", "gemma4_v3", "gemma4_v4", "gemma3"])
def test_an_older_template_is_noticed_whatever_the_data(revision):
    with pytest.raises(TemplateMismatch):
        check_template((files("trl") / "chat_templates" / f"{revision}.jinja").read_text())


def test_an_altered_template_stops_conversion_with_the_difference_and_the_way_out(cli, tmp_path):
    model = with_template(
        tmp_path / "model", current_template(False).replace("'<|turn>system\\n'", "'<|turn>rules\\n'")
    )
    (tmp_path / "data.jsonl").write_text(json.dumps(DATA[0]))
    command = ("convert", tmp_path / "data.jsonl", "--model", model, "-o", tmp_path / "out")
    result = cli(*command)
    assert result.exit_code == 1
    assert all(part in result.stderr for part in ("'rules\\n", "'system\\n", "--template current"))
    assert not (tmp_path / "out").exists()
    assert cli(*command, "--template", "current").exit_code == 0


def test_the_data_itself_is_compared_too(tmp_path):
    template = current_template(False).replace(
        "message['content'] | trim", "message['content'] | trim | replace('Hi', 'Ho')"
    )
    check_template(template)
    with pytest.raises(TemplateMismatch, match="'o<turn"):
        convert_data(DATA, tmp_path / "out", with_template(tmp_path / "model", template))


def test_a_base_checkpoint_gets_the_current_template(tmp_path):
    convert_data(DATA, tmp_path / "base", with_template(tmp_path / "model", None))
    convert_data(DATA, tmp_path / "tuned", "tiny", options=FormatOptions())
    assert read_manifest(tmp_path / "base")["template"] == read_manifest(tmp_path / "tuned")["template"]
