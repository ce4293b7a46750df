"""A finished run is opened as it was trained."""

import pytest

from gemma4_ft import train_recipe
from gemma4_ft.model.quantization import is_quantized
from gemma4_ft.model.served import open_model
from gemma4_ft.model.tuned import load_tuned
from tests.support.conversations import chat_record, write_jsonl
from tests.support.runs import write_recipe


def test_the_format_is_that_of_the_source_that_an_epoch_shows_most(tmp_path):
    sources = []
    for name, count, weight in (("many", 4, 1), ("most", 2, 3), ("heavy", 1, 5)):
        data = write_jsonl(tmp_path / f"{name}.jsonl", [chat_record(f"{name} {n}", "go") for n in range(count)])
        sources.append({"path": str(data), "weight": weight, "format": {"system": name}})
    served = open_model(train_recipe(write_recipe(tmp_path, trainer={"max_steps": 1}, data=sources)))
    assert [options.system for options in served.formats] == ["most", "heavy", "many"]


@pytest.mark.parametrize(
    ("trained", "asked", "expected"), [("4bit", None, True), ("4bit", False, False), (None, None, False)]
)
def test_weights_are_in_four_bits_as_in_training_unless_asked_otherwise(
    checkpoint, random_run, trained, asked, expected
):
    run, _ = random_run(checkpoint("tiny"), recipe={"quantize": trained})
    assert any(map(is_quantized, load_tuned(open_model(run), asked).parameters())) == expected
