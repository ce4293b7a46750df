import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from torch.nn.functional import cross_entropy

from gemma4_ft import Gemma4Error
from gemma4_ft.encode.checkpoint import Checkpoint
from gemma4_ft.encode.tree import build_tree
from gemma4_ft.evaluate.cases import load_cases
from gemma4_ft.evaluate.evaluation import evaluate_run
from gemma4_ft.evaluate.local import losses_by_kind
from gemma4_ft.format.options import Author
from gemma4_ft.model.adapters import add_adapters
from gemma4_ft.model.served import Served, open_model
from gemma4_ft.report.evaluation import evaluation_lines
from tests.support.conversations import chat_record, read_jsonl, records, write_jsonl
from tests.support.models import load_plain

RIGHT = ("right_decision", "right_tool", "right_arguments", "same_answer")


@pytest.fixture
def server():
    """A stand-in on loopback. `answer` maps a request to a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {"data": [{"id": name} for name in stand_in.models]})

        def do_POST(self):
            stand_in.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send(*stand_in.answer(stand_in.requests[-1]))

        def send(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.url, stand_in.models, stand_in.requests = f"http://127.0.0.1:{stand_in.server_port}", ["only"], []
        stand_in.answer = lambda request: completion({"content": "go"})
        threading.Thread(target=stand_in.serve_forever, args=(0.01,)).start()
        yield stand_in
        stand_in.shutdown()


def completion(message, finish="stop", prompt_tokens=None):
    return 200, {"choices": [{"message": message, "finish_reason": finish}], "usage": {"prompt_tokens": prompt_tokens}}


def test_a_model_that_has_learnt_the_task_scores_near_all_and_an_untrained_one_near_none(cli, learnt):
    result = json.loads(cli("eval", learnt.folder, "--json", "--max-new-tokens", 40).stdout)
    base, tuned = result["models"]["base"], result["models"]["tuned"]
    assert (result["conversations"], result["steps"]) == (
        held := len(learnt.record["eval_data"][0]["records"]),
        2 * held,
    )
    for measure in RIGHT:
        assert tuned[measure]["share"] >= 0.9 and base[measure]["share"] <= 0.1, measure
    assert tuned["thought_tokens"] == result["expected_thought_tokens"]
    for model, logged in ((base, 0), (tuned, -1)):
        kinds = model["loss"].values()
        loss = sum(kind["loss"] * kind["tokens"] for kind in kinds) / sum(kind["tokens"] for kind in kinds)
        assert loss == pytest.approx([e["eval_loss"] for e in learnt.history() if "eval_loss" in e][logged], rel=1e-3)


@torch.no_grad()
def test_the_loss_of_each_kind_is_that_of_one_plain_sequence_per_step(checkpoint, random_run, tmp_path):
    run, model = random_run(checkpoint("tiny"))
    cases = load_cases(
        open_model(run), write_jsonl(tmp_path / "data.jsonl", records(4, seed=1)), changes={"call_text": "keep"}
    )
    losses, marks = [], []
    for tree in map(build_tree, cases.trained):
        for _, ids, authors in tree.sequences():
            ids = torch.tensor(ids).long()
            losses.append(cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none"))
            marks.append(torch.tensor(authors[1:]))
    found = losses_by_kind(model, cases.trained)
    assert list(found) == ["thought", "answer", "call"]
    for kind, entry in found.items():
        expected = torch.cat(losses)[torch.cat(marks) == Author[kind.upper()]]
        assert (entry["loss"], entry["tokens"]) == (pytest.approx(float(expected.mean()), rel=1e-4), len(expected))


def test_prompts_are_those_of_training_but_for_a_channel_that_no_server_adds(learnt, tmp_path):
    served = open_model(learnt)
    data = write_jsonl(tmp_path / "data.jsonl", records(20, seed=2))
    cases = load_cases(served, data, changes={"call_text": "keep"})
    trained = [ids[: step.prompt].tolist() for t in map(build_tree, cases.trained) for step, ids, _ in t.sequences()]
    rests = set()
    for case, prompt in zip(cases.steps, trained, strict=True):
        assert prompt[: len(case.prompt)] == case.prompt
        assert (prompt != case.prompt) == (case.style.thinking and not case.expected.thought)
        rests.add(len(prompt) - len(case.prompt))
    assert len(rests) > 1


def test_the_page_shows_the_worst_steps_as_text(cli, learnt, tmp_path):
    data, page = write_jsonl(tmp_path / "d.jsonl", [chat_record("<script>a</script>", "<img src=x>")]), tmp_path / "p"
    result = cli("eval", learnt.folder, data, "--html", page, "--max-new-tokens", 2)
    assert "1 step of 1 conversation" in result.stdout and "Loss, answer" in result.stdout
    assert "&lt;script&gt;a" in page.read_text() and "&lt;img src=x&gt;" in page.read_text()
    assert "<script" not in page.read_text() and "d.jsonl:1, step 1" in page.read_text()
    assert "--overwrite" in cli("eval", learnt.folder, data, "--html", page).stderr
    assert "not a page" in cli("eval", learnt.folder, data, "--html", data, "--overwrite").stderr


def test_held_out_rows_are_refused_once_the_data_has_changed(cli, learnt, tmp_path):
    run, source = shutil.copytree(learnt.folder, tmp_path / "run"), learnt.recipe.data[0].path
    (tmp_path / "new.jsonl").write_text("".join(Path(source).read_text().splitlines(keepends=True)[:12]))
    (run / "run.json").write_text((run / "run.json").read_text().replace(source, str(tmp_path / "new.jsonl")))
    for flags in ([], ["--limit", 1], ["--thinking", "off"]):
        assert "changed since training" in cli("eval", run, *flags).stderr


def test_a_run_with_relative_paths_is_used_from_any_folder(cli, checkpoint, tmp_path, monkeypatch):
    shutil.copytree(checkpoint("tiny"), tmp_path / "project" / "models" / "base")
    monkeypatch.chdir(tmp_path / "project")
    write_jsonl(Path("data.jsonl"), [chat_record(f"day {number}", "go") for number in range(4)])
    write_jsonl(Path("tools.jsonl"), [{"name": "tide"}])
    keys = ["model=models/base", "data=data*.jsonl", "format.tools=tools.jsonl", "output=run", "trainer.max_steps=1"]
    assert cli("train", "chat", *keys).exit_code == 0
    monkeypatch.chdir(tmp_path)
    assert "Stops" in cli("eval", "project/run", "--max-new-tokens", 2).stdout
    assert "Tools: tide." in cli("chat", "project/run", input="").stderr
    assert cli("export", "project/run", "-o", "out").exit_code == 0
    assert "models/base" not in Path("out/README.md").read_text()


def test_unusable_records_stop_eval_or_are_counted(cli, learnt, server, tmp_path):
    picture = chat_record([{"type": "image", "image": str(tmp_path / "a.png")}], "A dot.")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    assert "text only" in cli("eval", learnt.folder, write_jsonl(tmp_path / "media.jsonl", [picture])).stderr
    data = write_jsonl(tmp_path / "mixed.jsonl", [picture, chat_record("a", "go"), {"messages": 3}])
    assert "--skip-invalid" in cli("eval", learnt.folder, data).stderr
    result = cli("eval", learnt.folder, data, "--skip-invalid", "--server", server.url)
    assert "images or audio are left out" in result.stderr and "cannot be used are left out: 1" in result.stderr


def test_a_servers_replies_are_scored_like_local_ones(learnt, server, tmp_path):
    def call(arguments):
        return {"tool_calls": [{"function": {"name": "wind", "arguments": arguments}}]}

    answers = {
        "right": completion(call('{"port": "A"}'), "tool_calls"),
        "other": completion(call('{"port": "B"}'), "tool_calls"),
        "cut": completion(call('{"port": "A'), "length"),
        "raw": completion({"content": '<|tool_call>call:wind{port:<|"|>A<|"|>}<tool_call|>'}),
        "thought": completion({"reasoning": "Hm.", **call('{"port": "A"}')}),
        "failed": (500, {"error": "cannot parse"}),
    }
    server.answer = lambda request: answers[request["messages"][0]["content"]]
    rows = [
        {"messages": [{"role": "user", "content": k}, {"role": "assistant", **call({"port": "A"})}]} for k in answers
    ]
    result = evaluate_run(learnt, write_jsonl(tmp_path / "data.jsonl", rows), server=f"{server.url}/v1/").to_json()
    counts = {key: (value["count"], value["of"]) for key, value in result["models"]["only"].items() if value}
    assert (counts["stops"], counts["calls_parse"], counts["stray_channel"]) == ((4, 6), (3, 5), (1, 6))
    assert (counts["right_tool"], counts["right_arguments"]) == ((3, 6), (2, 6))
    assert [example["place"][-9] for example in result["worst"]] == list("36425")
    assert "cannot parse" in result["warnings"][0]
    (line,) = (line for line in evaluation_lines(result) if line.startswith("Stops"))
    assert line.split() == ["Stops", "66.7%", "4/6", "[30-90]"]  # Wilson's interval is 0.300 to 0.903


def test_steps_whose_prompt_the_server_counts_otherwise_are_counted(learnt, server):
    first = load_cases(open_model(learnt)).steps[0]
    server.answer = lambda request: completion({"content": "go"}, prompt_tokens=len(first.prompt))
    result = evaluate_run(learnt, server=server.url, limit=1, batch_size=1).to_json()
    differs = result["models"]["only"]["prompt_differs"]
    assert (differs["count"], differs["of"]) == (1, 2) and "step 2" in result["warnings"][0]
    assert json.loads(server.requests[1]["messages"][2]["tool_calls"][0]["function"]["arguments"]).keys() == {"port"}


def test_only_steps_that_differ_from_the_runs_thinking_carry_a_flag(learnt, server):
    steps = evaluate_run(learnt, server=server.url, batch_size=1).cases.steps
    flags = [request.get("chat_template_kwargs") for request in server.requests]
    assert flags == [None if case.style.thinking else {"enable_thinking": False} for case in steps]


def test_an_adapter_that_the_server_ignores_is_noticed(cli, learnt, server):
    server.models = ["base", "tuned"]
    assert "base, tuned. Name one" in cli("eval", learnt.folder, "--server", server.url).stderr
    names = ["--served-model", "base", "--served-model", "tuned", "--limit", 1]
    assert "may have no effect" in cli("eval", learnt.folder, "--server", server.url, *names).stderr
    server.answer = lambda request: completion({"content": request["model"]})
    assert "may have no effect" not in cli("eval", learnt.folder, "--server", server.url, *names).stderr


@pytest.mark.parametrize(
    ("answer", "message"),
    [((401, {}), "GEMMA4_FT_API_KEY"), ((400, {}), "every request"), ((200, []), "OpenAI-compatible")],
)
def test_a_server_that_cannot_be_scored_is_explained(answer, message, cli, learnt, server):
    server.answer = lambda request: answer
    result = cli("eval", learnt.folder, "--server", server.url, "--limit", 1)
    assert result.exit_code == 1 and message in result.stderr


def test_help_and_eval_of_a_server_never_import_torch(learnt, server):
    script = "import sys; from gemma4_ft.cli import main\n"
    script += "for words in (['--help'], sys.argv[1:]): main(words, standalone_mode=False)\n"
    script += "assert 'torch' not in sys.modules"
    words = ["eval", learnt.folder, "--server", server.url, "--limit", "1"]
    assert "Stops" in subprocess.check_output([sys.executable, "-c", script, *words], text=True)


def test_the_same_rows_are_scored_after_the_file_is_reordered(learnt, tmp_path):
    run, source = shutil.copytree(learnt.folder, tmp_path / "run"), learnt.recipe.data[0].path
    reordered = write_jsonl(tmp_path / "new.jsonl", [chat_record("new", "row"), *read_jsonl(Path(source))[::-1]])
    (run / "run.json").write_text((run / "run.json").read_text().replace(source, str(reordered)))
    before, after = (sorted(case.prompt for case in load_cases(open_model(each)).steps) for each in (learnt, run))
    assert before == after


def test_steps_that_were_trained_on_are_left_out_of_any_data_and_counted(cli, learnt, server):
    source, held = learnt.recipe.data[0].path, len(learnt.record["eval_data"][0]["records"])
    result = evaluate_run(learnt, source, server=server.url).to_json()
    assert (result["steps"], result["trained_steps_left_out"]) == (2 * held, 2 * (48 - held))
    rows = [row for n, row in enumerate(read_jsonl(Path(source))) if n not in learnt.record["eval_data"][0]["records"]]
    with pytest.raises(Gemma4Error, match="--include-trained"):
        evaluate_run(learnt, rows, server=server.url)
    assert len(load_cases(open_model(learnt), rows, include_trained=True).steps) == 2 * len(rows)


def test_the_base_side_is_the_model_without_any_adapter_those_of_experts_too(checkpoint, random_run):
    base, data = checkpoint("26B-A4B"), [chat_record("the wind", "go to the port")]
    both = evaluate_run(random_run(base, experts=True, recipe={"precision": "fp32"})[0], data, max_new_tokens=1).models
    # A new adapter changes nothing.
    plain = losses_by_kind(
        add_adapters(load_plain(base), LoraConfig()), load_cases(Served(Checkpoint(base)), data).trained
    )
    assert both["base"].losses["answer"]["loss"] == pytest.approx(plain["answer"]["loss"], rel=1e-4)
    assert both["tuned"].losses["answer"]["loss"] != pytest.approx(plain["answer"]["loss"], rel=1e-3)
