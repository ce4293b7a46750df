import json
from functools import partial

import pytest

from gemma4_ft.encode.tree import build_tree
from gemma4_ft.evaluate.cases import load_cases
from gemma4_ft.evaluate.evaluation import evaluate_run
from gemma4_ft.generate.client import request_body
from gemma4_ft.model.served import open_model

MEASURES = ("stops", "calls_parse", "right_decision", "right_tool", "right_arguments", "same_answer", "stray_channel")
evaluate = partial(evaluate_run, include_trained=True)  # these models know only their training data


def scores(result, name):
    return {key: (result["models"][name][key]["count"], result["models"][name][key]["of"]) for key in MEASURES}


@pytest.fixture(scope="session")
def local(tuned):
    return scores(evaluate(tuned.run, tuned.data, base=False, max_new_tokens=40).to_json(), "tuned")


def test_llama_server_feeds_the_model_the_tokens_of_training(tuned, llama):
    cases = load_cases(open_model(tuned.run), tuned.longer, include_trained=True)
    trees = map(build_tree, cases.trained)
    prompts = [ids[: step.prompt].tolist() for tree in trees for step, ids, _ in tree.sequences()]
    as_a_client_knows_them = load_cases(
        open_model(tuned.run), tuned.longer, include_trained=True, changes={"system": None}
    )
    for prompt, *steps in zip(prompts, cases.steps, as_a_client_knows_them.steps, strict=True):
        for step in steps:
            text = llama.post("/apply-template", **request_body(step.before))["prompt"]
            assert llama.post("/tokenize", content=text, add_special=True)["tokens"] == prompt, text


@pytest.mark.parametrize("then", ["answer", "call"])
def test_after_text_beside_a_call_both_llama_servers_prompt_and_the_templates_are_trained(tuned, llama, then):
    messages = [dict(message) for message in tuned.turn[:3] + tuned.turn[1 : 3 * (then == "call")] + tuned.turn[3:]]
    messages[1]["content"] = "One moment."
    record = {"messages": messages, "tools": tuned.request["tools"]}
    cases = load_cases(open_model(tuned.run), [record], include_trained=True)
    (steps,), after = cases.trained, cases.steps[1]
    trained = {
        tuple(ids[: size.prompt].tolist()): size.weight
        for step, (size, ids, _) in zip(steps, build_tree(steps).sequences(), strict=True)
        if step.number == 1
    }
    text = llama.post("/apply-template", **request_body(after.before))["prompt"]
    served = tuple(llama.post("/tokenize", content=text, add_special=True)["tokens"])
    assert trained.keys() == {served, tuple(after.prompt)}, text
    assert sum(trained.values()) == 1


def test_a_request_with_tools_and_no_other_flag_gives_a_parsed_call_that_stops(tuned, llama):
    (choice,) = llama.post("/v1/chat/completions", messages=tuned.turn[:1], **tuned.request)["choices"]
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "tide")
    assert json.loads(call["function"]["arguments"]) == {"port": "Dover"}
    assert not choice["message"]["content"]
    assert choice["message"].get("reasoning_content", "").strip() == "Ask" * tuned.thinking


def test_eval_of_llama_server_agrees_with_local_eval(tuned, llama, local):
    result = evaluate(tuned.run, tuned.data, server=llama.url, max_new_tokens=40).to_json()
    assert scores(result, "harbour") == local
    assert local["right_arguments"] == (4, 4)
    assert local["same_answer"] == (4, 4)
    assert (result["models"]["harbour"]["prompt_differs"]["count"], result["warnings"]) == (0, [])


def test_eval_notices_a_server_with_the_wrong_thinking_flag(tuned, serve_by_card):
    with serve_by_card(tuned.export, "--reasoning", "off" if tuned.thinking else "on") as server:
        result = evaluate(tuned.run, tuned.data, server=server.url, limit=1, max_new_tokens=20).to_json()
    assert result["models"]["harbour"]["prompt_differs"]["count"] > 0


def test_ollama_runs_the_model_and_its_answer_after_a_result_is_content(tuned, ollama):
    messages = tuned.turn[:1]
    called = ollama.post("/api/chat", messages=messages, stream=False, options={"temperature": 0}, **tuned.request)[
        "message"
    ]
    (call,) = called["tool_calls"]
    assert (call["function"]["name"], call["function"]["arguments"]) == ("tide", {"port": "Dover"})
    messages += [called, {"role": "tool", "tool_name": "tide", "content": "high"}]
    answer = ollama.post("/api/chat", messages=messages, stream=False, options={"temperature": 0}, **tuned.request)
    assert (answer["message"]["content"], answer["done_reason"]) == ("It is high", "stop")
    assert answer["message"].get("thinking", "").strip() == "Tell" * tuned.thinking


def test_eval_of_ollama_agrees_with_local_eval(tuned, ollama, local):
    result = evaluate(tuned.run, tuned.data, server=ollama.url, max_new_tokens=40).to_json()
    assert scores(result, "harbour:latest") == local


def test_ollama_counts_our_prompt_tokens_but_for_the_opening_of_a_thought_after_a_result(tuned, ollama):
    evaluation = evaluate(tuned.run, tuned.longer, server=ollama.url, max_new_tokens=1)
    for case, reply in zip(evaluation.cases.steps, evaluation.models["harbour:latest"].replies, strict=True):
        assert reply.prompt_tokens == len(case.prompt) - 3 * case.thought_opened, case.place


def test_after_text_beside_a_call_ollama_counts_the_tokens_of_a_trained_prompt(tuned, ollama):
    messages = [dict(message) for message in tuned.turn]
    messages[1]["content"] = "One moment."
    record = {"messages": messages, "tools": tuned.request["tools"]}
    evaluation = evaluate(tuned.run, [record], server=ollama.url, max_new_tokens=1)
    case, reply = evaluation.cases.steps[1], evaluation.models["harbour:latest"].replies[1]
    assert not case.differs_from(reply.prompt_tokens + 3 * case.thought_opened), (reply.prompt_tokens, len(case.prompt))
