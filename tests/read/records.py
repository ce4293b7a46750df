"""Two small conversations, and pieces from which the tests spell them in other ways."""

import json

from gemma4_ft.conversation import Call, Model, Result, User

Q, A, WHY = "How deep is the dock?", "Four metres.", "The chart says so."
SCHEMA = {"type": "object", "properties": {"berth": {"type": "string"}}, "required": ["berth"]}
TOOLS = [{"name": "depth", "description": "Sound a berth.", "parameters": SCHEMA}]
ARGUMENTS = {"berth": "east"}
ARGS, CALL = json.dumps(ARGUMENTS), json.dumps({"name": "depth", "arguments": ARGUMENTS})

ASK, ANSWER = {"role": "user", "content": Q}, {"role": "assistant", "content": A}
PLAIN = [User(Q), Model(A)]
THINKING = [User(Q), Model(A, WHY)]
CALLING = [User(Q), Model(calls=[Call("depth", ARGUMENTS)])]
WITH_RESULT = [User(Q), Model(calls=[Call("depth", ARGUMENTS)], results=[Result("depth", "4 m")]), Model(A)]


def answered(text, *more, **columns):
    return {"messages": [ASK, {"role": "assistant", "content": text}, *more], **columns}
