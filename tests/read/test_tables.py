import json

import pytest

from gemma4_ft.conversation import Model, System, User
from tests.read.records import ANSWER, ARGS, ARGUMENTS, ASK, CALL, CALLING, PLAIN, THINKING, WHY, WITH_RESULT, A, Q

WORSE = {"role": "assistant", "content": "No idea."}
EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]


@pytest.mark.parametrize(
    ("columns", "more"),
    [
        ({"context": "One.", "passage": "Two."}, "One.\nTwo."),
        ({"documents": ["One.", "Two."]}, "One.\nTwo."),
        ({"passages": '["One.", "Two."]'}, "One.\nTwo."),
        ({"context": ["One.", "Two."]}, "One.\nTwo."),
        ({"context_1": "One.", "context_2": "Two."}, "One.\nTwo."),
        ({"ctxs": [{"id": "7", "text": "One.", "title": "Docks", "score": 0.4}]}, "Docks\nOne."),
        ({"input": "One.", "query": "Two?"}, "One.\nTwo?"),
        ({"context": "Four metres. How deep is the dock?"}, "Four metres. How deep is the dock?"),
    ],
)
def test_every_context_column_follows_the_question(read, columns, more):
    assert read({"question": Q, **columns, "answer": A}).messages == [User(f"{Q}\n{more}"), Model(A)]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"Question": Q, "rationale": WHY, "Answer": A}, THINKING),
        ({"question": Q, "answer": "Four", "solution": A}, PLAIN),
        ({"question": Q, "answer": "Four", "worked_solution": A}, PLAIN),
        ({"question": Q, "final_answer": "Four", "solution": A}, PLAIN),
        ({"user": "Ada Byron", "text": Q, "reply": A}, PLAIN),
        ({"user": 4711, "question": Q, "bot": "harbour-bot", "answer": A}, PLAIN),
        ({"userInput": Q, "modelResponse": A}, PLAIN),
        ({"prompt": None, "response": None, "question": Q, "answer": A}, PLAIN),
        ({"query": Q, "function": "depth", "arguments": ARGS}, CALLING),
        ({"query": Q, "tool_calls": f"[{CALL}]", "response": ""}, CALLING),
        ({"query": Q, "function_call": json.loads(CALL)}, CALLING),
        ({"query": Q, "tool": "depth", "args": ARGUMENTS, "tool_output": "4 m", "answer": A}, WITH_RESULT),
        ({"query": Q, "response": [{"type": "function", "function": json.loads(CALL)}]}, CALLING),
        ({"messages": [ASK, {"role": "assistant", "tool_name": "depth", "tool_args": ARGUMENTS}]}, CALLING),
        ({"dialogue": [{"question": Q, "answer": A}]}, PLAIN),
        ({"conversation": [{"Prompt": Q, "Response": A, "turn": 1}]}, PLAIN),
        ({"messages": [ASK, ANSWER], "reasoning": WHY}, THINKING),
        ({"messages": [ASK], "answer": A}, PLAIN),
        ({"prompt": [ASK], "completion": A, "system": "Be brief."}, [System("Be brief."), *PLAIN]),
        ({"chat_history": EARLIER, "message": Q, "response": A}, [User("Hello."), Model("Good day."), *PLAIN]),
    ],
)
def test_tables_are_read_as_what_they_mean(read, record, expected):
    assert read(record).messages == expected


RANKED = [
    {"prompt": Q, "accepted": A, "rejected": "No idea."},
    {"prompt": Q, "response": A, "rejected_response": "No idea."},
    {"prompt": Q, "chosen": A, "rejected": "No idea.", "response": "No idea.", "score_rejected": 2},
    {"prompt": Q, "response_0": "No idea.", "response_1": A, "better_response_id": 1},
    {"prompt": Q, "response1": "No idea.", "response2": A, "preference": "2"},
    {"prompt": Q, "response_a": "No idea.", "response_b": A, "winner": "model_b"},
    {"prompt": Q, "response_a": "No idea.", "response_b": A, "winner_model_a": 0, "winner_model_b": 1},
    {"prompt": Q, "answer_0": "No idea.", "answer_1": A, "score_0": -1, "score_1": 1},
    {"conversation_a": [ASK, WORSE], "conversation_b": [ASK, ANSWER], "winner": "B"},
    {"prompt": Q, "responses": ["No idea.", A], "chosen": 1},
    {"prompt": Q, "responses": ["No idea.", A, "Deep."], "scores": [1, 9, 4]},
    {"prompt": Q, "output": ["No idea.", A], "ranks": [2, 1]},
    {"prompt": Q, "ranked_responses": [A, "No idea."]},
    {"prompt": Q, "answers": [{"answer": "No idea.", "rank": 2}, {"answer": A, "rank": 1}]},
    {
        "instruction": Q,
        "completions": [{"response": "No idea.", "overall_score": 2}, {"response": A, "overall_score": 8}],
    },
    {"messages": [[ASK, WORSE], [ASK, ANSWER]], "rewards": [0, 1]},
    {"messages": [ASK], "responses": [[WORSE], [ANSWER]], "best": 1},
    {"messages": [ASK, WORSE], "chosen": A, "rejected": "No idea."},
    {"messages": [ASK, WORSE], "chosen": [ASK, ANSWER], "rejected": [ASK, WORSE]},
]


@pytest.mark.parametrize("record", RANKED)
def test_only_the_chosen_answer_is_trained(read, record):
    assert read(record).messages == PLAIN


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": [*EARLIER, ASK, ANSWER], "rejected": [*EARLIER, ASK, WORSE]},
        {"messages": [*EARLIER, ASK, ANSWER], "rejected_response": "No idea."},
        {"history": [["Hello.", "Good day."]], "question": Q, "chosen": A, "rejected": "No idea."},
        {
            "prompt": f"\n\nHuman: Hello.\n\nAssistant: Good day.\n\nHuman: {Q}\n\nAssistant:",
            "chosen": A,
            "rejected": "No.",
        },
        {
            key: f"[INST] Hello. [/INST] Good day.</s>[INST] {Q} [/INST] {said}"
            for key, said in [("chosen", A), ("rejected", "No.")]
        },
    ],
)
def test_the_prompt_of_a_pair_is_not_trained(read, record):
    assert read(record).steps == [Model("Good day.", trained=False), Model(A)]


def test_all_after_the_fork_of_a_pair_is_trained(read):
    assert read({"chosen": [*EARLIER, ASK, ANSWER], "rejected": [EARLIER[0], WORSE]}).steps == [
        Model("Good day."),
        Model(A),
    ]


@pytest.mark.parametrize(
    ("record", "code"),
    [
        ({"prompt": Q, "response_a": A, "response_b": "No idea."}, "several-answers"),
        ({"prompt": Q, "responses": [A, "No idea.", "Deep."], "ranking": [1, 2, 0]}, "several-answers"),
        ({"prompt": Q, "output": [A, "No idea."]}, "several-answers"),
        ({"messages": [[ASK, ANSWER], [ASK, WORSE]]}, "several-answers"),
        ({"prompt": Q, "response_a": A, "response_b": "No idea.", "winner": "tie (bothbad)"}, "no-winner"),
        ({"prompt": Q, "chosen": "", "rejected": "No idea."}, "empty-answer"),
        ({"prompt": Q, "response": None, "answer": "4"}, "empty-answer"),
        ({"prompt": Q, "rejected": "No idea."}, "not-a-conversation"),
    ],
)
def test_no_answer_is_guessed(codes, record, code):
    assert codes(record) == [code]


@pytest.mark.parametrize(
    ("record", "hint"),
    [
        ({"prompt": Q, "rejected_text": "No idea.", "gute": A}, "--map prompt=prompt --map response=gute"),
        ({"Antwort": A, "Frage": Q}, "--map prompt=Frage --map response=Antwort"),
        ({"text": "What a fine ferry.", "label": "good"}, "--map prompt=text --map response=label"),
        ({"log": [ASK, ANSWER], "rejected_log": [ASK, WORSE]}, "--map messages=log"),
        ({"eins": Q, "zwei": A, "drei": WHY}, None),
        ({Q: "And the pier?", A: "Two metres."}, None),
    ],
)
def test_a_mapping_is_offered_only_if_it_is_likely_right(outcome, record, hint):
    (finding,) = outcome(record)[1].findings
    assert hint in finding.message if hint else "--map" not in finding.message
