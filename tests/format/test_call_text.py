"""After text beside a call, the template and llama.cpp give different prompts, and training covers both."""

import pytest
import torch
from peft import LoraConfig
from torch.nn.functional import cross_entropy
from trl import SFTConfig

from gemma4_ft import FormatOptions, Gemma4Error, Gemma4Trainer, convert_data, evaluate_run, render, train_recipe
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.format.control import spell
from tests.support.conversations import chat_record, trees_of, write_jsonl
from tests.support.models import load_plain
from tests.support.runs import write_recipe

RECORD = {
    "messages": [
        {"role": "user", "content": "the wind"},
        {"role": "assistant", "content": "I check", "tool_calls": [{"function": {"name": "wind", "arguments": {}}}]},
        {"role": "tool", "name": "wind", "content": "9"},
        {"role": "assistant", "content": "go"},
        {"role": "user", "content": "and"},
        {"role": "assistant", "content": "stay"},
    ],
    "tools": [{"name": "wind"}],
}


def test_the_next_step_stands_in_each_context_at_half_weight():
    call, answer, last = (step.prompt + step.completion for step in render(RECORD, "tiny"))
    reopened = answer.removesuffix("go<turn|>") + "<|turn>model\ngo<turn|>"
    (tree,), decode = trees_of([RECORD], "tiny", call_text="both"), Checkpoint("tiny").tokenizer.decode
    found = [(spell(decode(ids.tolist())), step.weight) for step, ids, _ in tree.sequences()]
    assert found == [(call, 1), (reopened, 0.5), (answer, 0.5), (last, 1)]


def test_every_token_keeps_a_weight_of_one_in_all_when_input_is_trained_too():
    both, keep = (
        trees_of([RECORD], "tiny", call_text=each, train_on="user,result,answer")[0] for each in ("both", "keep")
    )
    assert both.trained_tokens().tolist()[1:] == keep.trained_tokens().tolist()[1:]


@pytest.fixture(scope="module")
def weighed_loss(checkpoint):
    """Of the base model on the record, from one plain sequence for each context."""
    model, total, tokens = load_plain(checkpoint("tiny")).requires_grad_(False), 0, 0
    for (_, ids, marks), weight in zip(
        trees_of([RECORD], "tiny", call_text="both")[0].sequences(), [1, 0.5, 0.5, 1], strict=True
    ):
        ids, trained = torch.tensor(ids).long(), torch.tensor(marks[1:] > 0)
        losses = cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")[trained]
        total, tokens = total + weight * losses.sum(), tokens + weight * len(losses)
    return pytest.approx(float(total / tokens), rel=1e-4)


def test_it_is_the_default_of_training_and_eval_whose_losses_weigh_the_two_by_half(weighed_loss, tmp_path):
    recipe = write_recipe(tmp_path)
    run = train_recipe(recipe, [f"data={write_jsonl(tmp_path / 'record.jsonl', [RECORD])}"])
    assert run.history()[0]["loss"] == weighed_loss
    kinds = evaluate_run(run, [RECORD], max_new_tokens=1, include_trained=True).models["base"].losses.values()
    assert sum(kind["loss"] * kind["tokens"] for kind in kinds) / sum(kind["tokens"] for kind in kinds) == weighed_loss


def test_the_held_out_loss_weighs_the_two_by_half(weighed_loss, tmp_path):
    args = SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = Gemma4Trainer("tiny", args, train_dataset=[chat_record("the tide", "low")], peft_config=LoraConfig())
    assert trainer.evaluate([RECORD])["eval_loss"] == weighed_loss


def test_output_without_weights_follows_the_template_and_refuses_both(tmp_path):
    assert convert_data([RECORD], tmp_path / "out", "tiny", "steps").counts["steps"] == 3
    with pytest.raises(Gemma4Error, match="half weights"):
        convert_data([RECORD], tmp_path / "other", "tiny", options=FormatOptions(call_text="both"))


@pytest.mark.parametrize(("short_by", "weights"), [(0, [1, 0.5, 0.5]), (1, [1, 1])])
def test_the_longer_context_is_trained_only_if_it_fits_max_length(short_by, weights):
    record = RECORD | {"messages": RECORD["messages"][:4]}
    longest = max(len(ids) for _, ids, _ in trees_of([record], "tiny", call_text="both")[0].sequences())
    (tree,) = trees_of([record], "tiny", call_text="both", max_length=longest - short_by)
    assert [step.weight for step in tree.steps] == weights
