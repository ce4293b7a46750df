"""Seeded random clean records that meet every rule of the format."""

import json
import os
import random

WORDS = [
    "tide",
    "the",
    "Oban",
    "é",
    "潮汐",
    "🙂",
    "14:05",
    "a{b}",
    "x,y",
    "> </",
    "  ",
    "\n",
    "\n\n",
    "\t",
    "▁",
    '"q"',
    "<b>",
    ".",
]
KEYS = ["port", "Zone", "alpha", "type", "description", "items", "b-2", "two words", "value"]


def text(rng, most=6):
    return (
        rng.choice(["", " ", "\n"])
        + "w"
        + "".join(rng.choice(WORDS) + rng.choice(["", " "]) for _ in range(rng.randint(0, most)))
    )


def value(rng, depth=0):
    simple = [text(rng), "", rng.randint(-5, 10**20), rng.choice([1.0, -2.5, 1e-7, 3e22]), True, False, None]
    if depth > 1 or rng.random() < 0.6:
        return rng.choice(simple)
    return rng.choice([fields(rng, depth + 1), [value(rng, depth + 1) for _ in range(rng.randint(0, 3))]])


def fields(rng, depth=0):
    return {key: value(rng, depth) for key in rng.sample(KEYS, rng.randint(0, 3))}


def schema(rng, depth=0):
    kind = rng.choice(["string", "integer", "boolean", "union", "anyOf"] + ["array", "object"] * (depth < 2))
    result = {"description": text(rng)} if rng.random() < 0.6 else {}
    if kind == "anyOf":
        return result | {"anyOf": [{"type": "string"}, {"type": "null"}]}
    result["type"] = ["string", "null"] if kind == "union" else kind
    if kind in ("string", "integer") and rng.random() < 0.4:
        result["enum"] = ["a", "B"] if kind == "string" else [1, 2]
    if kind == "array" and rng.random() < 0.8:
        result["items"] = schema(rng, depth + 1)
    if kind == "object":
        result |= parameters(rng, depth + 1) if rng.random() < 0.7 else {"additionalProperties": False}
    return result | ({"nullable": True} if rng.random() < 0.1 else {})


def parameters(rng, depth=0):
    properties = {key: schema(rng, depth) for key in rng.sample(KEYS, rng.randint(0, 3))}
    return {"type": "object", "properties": properties, "required": list(properties)[: rng.randint(0, 2)]}


def record(rng, turns=3):
    names = rng.sample(["tide", "get-wind", "ns.ferry"], rng.randint(0, 3))
    thinks = rng.random() < 0.5
    messages = [{"role": "system", "content": rng.choice([text(rng), ""])}] if rng.random() < 0.5 else []

    def model(content, **extra):
        thought = {"reasoning_content": text(rng)} if thinks and rng.random() < 0.7 else {}
        return {"role": "assistant", "content": content, **thought, **extra}

    for _ in range(rng.randint(1, turns)):
        messages += [{"role": "user", "content": text(rng)} for _ in range(rng.choice([1, 1, 1, 2]))]
        rounds = rng.choice([0, 1, 1, 2]) if names else 0
        answered = not rounds or rng.random() < 0.8
        for _ in range(rounds):
            calls = [
                {"id": f"c{n}", "type": "function", "function": {"name": rng.choice(names), "arguments": fields(rng)}}
                for n in range(rng.choice([1, 1, 2]))
            ]
            messages.append(model(text(rng) if rng.random() < 0.3 else "", tool_calls=calls))
            if answered and rng.random() < 0.3:
                results = [{"name": call["function"]["name"], "response": value(rng)} for call in calls]
                messages[-1]["tool_responses"] = results
            else:
                shuffled = rng.sample(calls, len(calls))
                messages += [{"role": "tool", "tool_call_id": call["id"], "content": text(rng)} for call in shuffled]
        if answered:
            messages.append(model(text(rng), **({"thought_summary": text(rng)} if rng.random() < 0.3 else {})))
        if rng.random() < 0.1:
            messages.append({"role": "system", "content": text(rng)})
    while messages[-1]["role"] == "system":
        messages.pop()
    for message in [message for message in messages if message["role"] == "assistant"][:-1]:
        if rng.random() < 0.15:
            message["weight"] = 0
    tools = [{"name": name, "description": text(rng), "parameters": parameters(rng)} for name in names]
    return {"messages": messages, **({"tools": [{"type": "function", "function": t} for t in tools]} if tools else {})}


def records(count, seed=0, turns=3):
    rng = random.Random(seed)
    return [record(rng, turns) for _ in range(count)]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def trees_of(rows, model, **options):
    from gemma4_ft import FormatOptions
    from gemma4_ft.encode.tree import build_tree
    from gemma4_ft.findings import Notes
    from gemma4_ft.pipeline.job import Job

    job, trees = Job(model, FormatOptions(**options)), []
    for row in rows:
        prepared = job.check(row, Notes())
        job.render(prepared, Notes())
        trees.append(build_tree(prepared.steps))
    return trees


def process_id(number, record, notes):
    """Work for `stream.process` that tells where it ran."""
    return os.getpid()


def chat_record(*texts):
    """User and model messages in turn."""
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def requests_of(*texts):
    """The log of one conversation: a record for each request."""
    return [chat_record(*texts[:end]) for end in range(2, len(texts) + 1, 2)]
