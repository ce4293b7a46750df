import json
import random
from functools import cache

import pytest
import tokenizers

from gemma4_ft import Gemma4Error
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.tiny import tiny_folder
from gemma4_ft.encode.tokenizer import Tokenizer
from gemma4_ft.format.control import MARKS, SPELLINGS, spell
from tests.support.conversations import WORDS, chat_record, write_jsonl
from tests.support.conversations import text as random_text

load = cache(Tokenizer)


@pytest.fixture(params=["tiny", "published"])
def path(request):
    return (tiny_folder() if request.param == "tiny" else request.getfixturevalue("hub")["E2B"]) / "tokenizer.json"


def test_the_ids_of_other_implementations_match(shared, hub):
    vectors = json.loads((shared / "hub" / "token_vectors.json").read_text("utf-8"))
    tokenizer = load(hub["E2B"] / "tokenizer.json")
    assert len(vectors) > 40
    assert [tokenizer.ids(vector["text"]) for vector in vectors] == [vector["ids"] for vector in vectors]


def test_random_text_gives_the_ids_of_the_reference_library(path):
    library, tokenizer, rng = tokenizers.Tokenizer.from_file(str(path)), load(path), random.Random(0)
    pieces = [
        *WORDS,
        *MARKS,
        " ",
        " ",
        " ",
        ">",
        "</",
        "</td>",
        "\r\n",
        "\0",
        "\u00a0",
        "。",
        "，",
        "x" * 60,
        "\n" * 40,
    ]
    for _ in range(5000):
        marked = "".join(rng.choices(pieces, k=rng.randint(0, 12)))
        ids = tokenizer.ids(marked)
        assert ids == library.encode(spell(marked), add_special_tokens=False).ids, spell(marked)
        assert tokenizer.decode(ids) == marked.replace("▁", " ")


def test_real_text_in_several_languages_gives_the_same_ids(shared, hub):
    path = hub["E2B"] / "tokenizer.json"
    library = tokenizers.Tokenizer.from_file(str(path))
    library.encode_special_tokens = True
    for name in (
        "sharegpt/medicalgpt_sharegpt_zh.jsonl",
        "csv/songys_chatbot_ko.csv",
        "preference/llamafactory_dpo_en.json",
    ):
        for line in (shared / "corpus" / name).read_text("utf-8")[:200_000].split("\n"):
            text = line.replace("\\n", "\n")
            assert load(path).ids(text) == library.encode(text, add_special_tokens=False).ids


def test_spelling_never_becomes_a_control_id(path):
    tokenizer = load(path)
    for spelling in SPELLINGS.values():
        for text in (spelling, f"a {spelling} b", f"{'x' * 99}{spelling}{spelling}"):
            assert not set(tokenizer.ids(text)) & set(tokenizer.control_ids.values())
            assert tokenizer.decode(tokenizer.ids(text)) == text


def test_tokens_that_a_user_added_are_honoured_or_refused(tmp_path):
    library = tokenizers.Tokenizer.from_file(str(tiny_folder() / "tokenizer.json"))
    library.add_tokens(["high tide", "<port>"])
    library.save(str(tmp_path / "added.json"))
    text = "at high tide in <port> we sail"
    assert Tokenizer(tmp_path / "added.json").ids(text) == library.encode(text).ids
    library.add_tokens([".\n"])
    library.save(str(tmp_path / "mixed.json"))
    with pytest.raises(Gemma4Error, match="published tokenizer"):
        Tokenizer(tmp_path / "mixed.json")


def test_random_vocabulary_entries_and_characters_give_the_same_ids_across_renewals(path, monkeypatch):
    monkeypatch.setattr("gemma4_ft.encode.tokenizer._RENEWED_AFTER", 100_000)
    library, tokenizer, rng = tokenizers.Tokenizer.from_file(str(path)), load(path), random.Random(1)
    library.encode_special_tokens = True
    entries = sorted(entry.replace("▁", " ") for entry in library.get_vocab())
    for _ in range(5000):
        text = "".join(rng.choice([*rng.choices(entries, k=4), chr(rng.randrange(0xD800))]) for _ in range(8))
        assert tokenizer.ids(text) == library.encode(text, add_special_tokens=False).ids


def test_a_job_stops_if_the_fast_encoder_disagrees_with_tokenizers(cli, tmp_path, monkeypatch):
    renew = Tokenizer._renew

    def misreading(self):
        renew(self)
        encode = self._encode
        self._encode = lambda text: encode(text.replace("tide", "tied"))

    monkeypatch.setattr(Tokenizer, "_renew", misreading)
    data = write_jsonl(tmp_path / "data.jsonl", [chat_record("Wind?", "None."), chat_record("And?", "Low tide.")])
    result = cli("convert", data, "-m", "tiny", "-o", tmp_path / "out")
    assert (result.exit_code, "`tokenizers` disagree" in result.stderr) == (1, True)


@pytest.mark.parametrize("model", ["tiny", "E2B"])
def test_the_reference_with_few_merges_gives_the_ids_of_the_whole_tokenizer(model, request):
    path = Checkpoint(model if model == "tiny" else request.getfixturevalue("hub")[model]).file("tokenizer.json")
    whole = tokenizers.Tokenizer.from_file(str(path))
    whole.encode_special_tokens = True
    rng = random.Random(0)
    texts = [random_text(rng, 30) for _ in range(50)] + [" " * 70 + "<bos><table>\U000e0101 internationalization"]
    assert Tokenizer(path)._reference.ids(texts) == [whole.encode(each, add_special_tokens=False).ids for each in texts]
