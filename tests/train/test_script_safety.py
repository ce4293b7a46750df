"""What a TRL script gets from `Gemma4Trainer` by default is right, private and complete."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import SFTConfig

from gemma4_ft import Gemma4Error, Gemma4Trainer
from tests.support.conversations import chat_record, requests_of
from tests.support.models import load_plain

LOG = requests_of(*"qarbsc")


@pytest.fixture
def make(tmp_path):
    def make(model="tiny", eval_dataset=None, **settings):
        settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "bf16": False, "report_to": "none"} | settings
        data = {"train_dataset": LOG, "eval_dataset": eval_dataset}
        return Gemma4Trainer(model, SFTConfig(str(tmp_path / "run"), **settings), peft_config=LoraConfig(r=2), **data)

    return make


def test_a_script_that_asks_for_full_fine_tuning_is_refused():
    with pytest.raises(Gemma4Error, match="Pass peft_config"):
        Gemma4Trainer("tiny", train_dataset=LOG)


@pytest.mark.parametrize("setting", ["max_steps", "learning_rate"])
def test_settings_that_train_nothing_are_refused(make, setting):
    with pytest.raises(Gemma4Error, match="untrained adapter"):
        make(**{setting: 0}).train()


def test_a_log_counts_once_and_its_steps_are_left_out_of_the_evaluation(make, capsys):
    trainer = make(eval_dataset=[chat_record(*"qatd"), chat_record(*"qarb")])
    assert (len(trainer.train_dataset), list(trainer.eval_dataset["tree_weights"])) == (1, [[0, 1]])
    assert "3 steps that were trained on are left out" in capsys.readouterr().err


def test_save_model_writes_the_tokenizer_and_the_template_of_training(make, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("tiny"), tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    make(str(base)).save_model(tmp_path / "saved")
    template = (checkpoint("tiny") / "chat_template.jinja").read_text()
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").chat_template == template


def test_resuming_skips_a_damaged_checkpoint_and_refuses_other_weights(make, checkpoint, tmp_path, capsys):
    make().train()
    (tmp_path / "run" / "checkpoint-2" / "optimizer.pt").unlink()
    make().train(resume_from_checkpoint=True)
    assert "checkpoint-2 is skipped" in capsys.readouterr().err
    other = load_plain(checkpoint("tiny"))
    other.model.language_model.layers[1].mlp.up_proj.weight.data += 0.01
    with pytest.raises(Gemma4Error, match="other weights"):
        make(other).train(resume_from_checkpoint=True)


def test_only_the_adapter_and_a_clean_card_are_uploaded_and_in_private(make, checkpoint, tmp_path, monkeypatch):
    created, uploads = [], []

    def create_repo(_, name, private, exist_ok):
        created.append(private)
        return SimpleNamespace(repo_id=name)

    def upload_folder(_, folder_path, **settings):
        uploads.append({path.name: path.read_bytes() for path in Path(folder_path).iterdir()})

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", create_repo)
    monkeypatch.setattr("huggingface_hub.HfApi.upload_folder", upload_folder)
    trainer = make(str(shutil.copytree(checkpoint("tiny"), tmp_path / "SECRET")), push_to_hub=True, max_steps=1)
    trainer.train()
    (tmp_path / "run" / "notes.txt").write_text("SECRET")
    trainer.push_to_hub()
    assert (created, len(uploads)) == ([True], 2)
    for files in uploads:
        assert files.keys() == {"README.md", "adapter_config.json", "adapter_model.safetensors", "base_model.json"}
        assert not any(b"SECRET" in content for content in files.values())
        assert json.loads(files["adapter_config.json"])["r"] == 2
