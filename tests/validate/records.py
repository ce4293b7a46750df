"""Small records for the tests of the validator and of inspect."""

import json

from gemma4_ft import FormatOptions, validate_data


def user(text, **fields):
    return {"role": "user", "content": text, **fields}


def model(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def chat(question="Is the kiln hot?", answer="Yes.", **columns):
    return {"messages": [user(question), model(answer)], **columns}


def call(arguments, name="kiln", text="", **fields):
    return model(text, tool_calls=[{"function": {"name": name, "arguments": arguments}}], **fields)


def tool(properties=None, name="kiln", **keywords):
    properties = {"probe": {"type": "string"}} if properties is None else properties
    parameters = {"type": "object", "properties": properties, **keywords}
    return {"name": name, "description": "Read the kiln.", "parameters": parameters}


def episode(arguments=None, declared=None, result="240", name="kiln", text=""):
    """A question, a call, its result and the answer."""
    step = call({"probe": "top"} if arguments is None else arguments, name, text)
    messages = [user("Is the kiln hot?"), step, {"role": "tool", "content": result}, model("Yes.")]
    return {"messages": messages, "tools": [declared or tool(name=name)]}


def findings(record, **options):
    return validate_data([record], options=FormatOptions(**options)).findings


def codes(record, **options):
    return [finding.code for finding in findings(record, **options)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
