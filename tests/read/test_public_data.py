import csv
import json

import pytest

from gemma4_ft import InvalidData, ReadOptions, convert_data, read_conversations, validate_data
from gemma4_ft.read import load_tools, read_records

MODEL = "google/gemma-4-31B-it"
SOURCES = {
    ("instruct",): "alpaca/llamafactory_en.json",
    ("chat", "tools"): "sharegpt_tools/llamafactory_glaive_en.json",
    ("shared_tools",): "openai_tools/cookbook_drone.jsonl",
    ("agent",): "agent_trajectories/taubench_gpt4o_airline.json",
    ("reasoning",): "reasoning/llamafactory_reason_tool_use.jsonl",
}
# The lines that are unfit, by the code that says why.
REJECTED = {
    "anthropic/lingua_requests.jsonl": {"unsupported-content": {31}},
    "gemini/lingua_requests.jsonl": {"empty-answer": {15}},
    "openai_responses/lingua_requests.jsonl": {"unsupported-content": {2, 21, 27}, "cut-answer": {21}},
    "openai_responses/pydantic_ai_requests.jsonl": {"unsupported-content": {4, 6, 9}},
    "openai_tools/lingua_requests.jsonl": {"empty-answer": {6, 7, 15}},
    "reasoning/xtuner_qwen35_multiturn.jsonl": {"video": {14, 15, 16, 17}},
    "sharegpt/axolotl_missingturns.json": {"empty-answer": {1}},
}


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def steps_of(data, tmp_path):
    convert_data(data, tmp_path / "steps.jsonl", MODEL, "steps", overwrite=True, workers=1)
    return [(step["prompt"], step["completion"]) for step in lines(tmp_path / "steps.jsonl")]


@pytest.mark.parametrize("cases", ["cases.jsonl", "unread.jsonl"])
def test_every_case_gives_its_result(shared, serving_view, tmp_path, subtests, cases):
    for case in lines(shared / "cases" / cases):
        with subtests.test(case["name"]):
            path = tmp_path / case.get("file_name", "case.jsonl")
            path.write_text(case.get("file_text") or json.dumps(case["record"]), "utf-8")
            summary, outcome = validate_data(path, workers=1), case.get("outcome")
            errors = " ".join(finding.message for finding in summary.findings if finding.severity == "error")
            if outcome == "error" or (errors and case.get("or_error")):
                assert errors and case.get("or_error", "") in errors
                with pytest.raises(InvalidData):
                    steps_of(path, tmp_path)
                continue
            assert list(summary.statuses) == ["dropped" if outcome == "dropped" else "kept"], summary.findings
            if outcome == "warning":
                assert summary.warnings
            if "clean" in case:
                for message in case["clean"]["messages"]:
                    if "reasoning" in message:  # The yardstick knows only the longer name.
                        message["reasoning_content"] = message.pop("reasoning")
                assert steps_of(path, tmp_path) == list(serving_view(case["clean"], "large"))
            if "completions" in case:
                prompts, completions = zip(*steps_of(path, tmp_path), strict=True)
                assert list(completions) == case["completions"]
                assert all(text in prompts[-1] for text in case.get("last_prompt_has", ()))
                assert not any(text in prompts[-1] for text in case.get("last_prompt_lacks", ()))


def test_only_unfit_records_of_the_corpus_are_rejected(shared, outcome, subtests):
    with (shared / "corpus" / "SOURCES.tsv").open(encoding="utf-8") as index:
        files = [row for row in csv.DictReader(index, delimiter="\t") if row["records"] != "media"]
    for row in files:
        with subtests.test(row["file"]):
            records, rejected = list(read_records(shared / "corpus" / row["file"])), {}
            for record in records:
                for finding in outcome(record)[1].findings:
                    if finding.severity == "error":
                        rejected.setdefault(finding.code, set()).add(record.line)
            assert len(records) == int(row["records"])
            if row["dialect"] == "tool_schemas":
                assert rejected.keys() <= {"not-a-conversation", "no-answer"}
                assert sum(map(len, rejected.values())) == len(records)
            else:
                assert rejected == REJECTED.get(row["file"], {})


@pytest.mark.parametrize("workloads", SOURCES)
def test_a_source_file_gives_the_steps_and_calls_of_its_workloads(shared, workloads):
    def calls(data):
        conversations = read_conversations(data, ReadOptions(ignore=("reward",)))  # The workloads keep failed episodes.
        return sorted(repr(step.calls) for conversation in conversations for step in conversation.steps)

    clean = [shared / "workloads" / f"{name}.jsonl" for name in workloads]
    assert calls(shared / "corpus" / SOURCES[workloads]) == calls(clean)


def test_the_published_mcp_tools_need_no_repair(shared):
    path = shared / "corpus" / "tool_schemas" / "github_mcp_tools.jsonl"
    assert [tool["parameters"] for tool in load_tools(path)] == [tool["inputSchema"] for tool in lines(path)]
