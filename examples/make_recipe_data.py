"""Write the example data of the bundled recipes: requests to a harbour office, made from templates.

python examples/make_recipe_data.py recipes/data
"""

import json
import random
import sys
from itertools import product
from pathlib import Path

PORTS = ["Oban", "Leith", "Wick", "Troon", "Largs", "Mallaig", "Ullapool", "Stromness"]
ISLANDS = ["Mull", "Skye", "Arran", "Islay", "Barra", "Coll"]
TIDE_ASKS = [
    "When is high tide in {}?",
    "What time is the next tide at {}?",
    "Check the tide for {}, please.",
    "I need the tide at {}.",
    "Tell me when the tide is high in {}.",
    "Can you get the tide time for {}?",
    "Give me the next high tide at {}.",
]
WIND_ASKS = [
    "What is the wind at {}?",
    "How is the wind in {} today?",
    "Check the wind for {}, please.",
    "I need the wind forecast at {}.",
    "Will there be any wind in {}?",
    "Can you get the wind for {}?",
    "Give me the wind at {}.",
]
FERRY_ASKS = ["Book {1} seats to {0}.", "I need {1} seats on the ferry to {0}.", "Can you book the {0} ferry for {1}?"]


def tool(name, description, **properties):
    fields = {key: {"type": kind} for key, kind in properties.items()}
    schema = {"type": "object", "properties": fields, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


TOOLS = [
    tool("tide", "Get the next high tide.", port="string"),
    tool("wind", "Get the wind in knots.", port="string"),
    tool("ferry", "Book seats on a ferry.", island="string", seats="integer"),
]


def user(text):
    return {"role": "user", "content": text}


def model(text, thought=None, **extra):
    return {"role": "assistant", "content": text, **({"reasoning_content": thought} if thought else {}), **extra}


def use(name, result, thought=None, **arguments):
    call = {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [model("", thought, tool_calls=[call]), {"role": "tool", "tool_call_id": name, "content": result}]


def tool_calls(rng):
    for ask, port in product(TIDE_ASKS, PORTS):
        time = f"{rng.randint(10, 19)}:{rng.choice(['00', '15', '30', '45'])}"
        yield [user(ask.format(port)), *use("tide", time, port=port), model(f"The next high tide is at {time}.")]
    for ask, port in product(WIND_ASKS, PORTS):
        knots = str(rng.randint(2, 9))
        yield [user(ask.format(port)), *use("wind", knots, port=port), model(f"The wind is {knots} knots.")]
    for ask, island, seats in product(FERRY_ASKS, ISLANDS, (2, 3, 4, 5)):
        booking = use("ferry", "booked", island=island, seats=seats)
        yield [user(ask.format(island, seats)), *booking, model(f"You have {seats} seats.")]


def chats(rng):
    for island, adults in product(ISLANDS, range(2, 8)):
        fare, bikes = 4 + len(island), rng.randint(1, adults)
        yield [
            {"role": "system", "content": "You work at a ferry desk. Answer in one sentence."},
            user(f"How much is a single to {island}?"),
            model(f"A single to {island} is {fare} pounds."),
            user(f"And for {adults} of us, with {bikes} on bikes?"),
            model(f"Bikes travel free, so that comes to {fare * adults} pounds."),
        ]


def sailing_turn(rng, port):
    knots = rng.randint(5, 35)
    safe = knots <= 20
    thought = f"{knots} knots is {'within' if safe else 'over'} the limit of 20."
    summary = f"I checked the wind at {port}: {knots} knots."
    turn = [user(f"Can a dinghy leave {port} today?")]
    turn += use("wind", str(knots), "That depends on the wind, so I will look it up first.", port=port)
    if not safe:
        return [*turn, model(f"No. It is blowing {knots} knots at {port}.", thought)], summary
    time = f"{rng.randint(6, 18):02}:30"
    turn += use("tide", time, f"{thought} Now the tide.", port=port)
    return [*turn, model(f"Yes. Leave {port} at {time}, on the high tide.", "Both are fine.")], summary


def reasoning(rng):
    for port in PORTS * 4:
        yield sailing_turn(rng, port)[0]


def concise(rng):
    for miles, knots in product((12, 24, 36, 48, 60, 72, 84, 96), (2, 3, 4, 6)):
        question = f"How long does a passage of {miles} nautical miles take at {knots} knots?"
        yield [user(question), model(f"{miles // knots} hours.", f"{miles} / {knots} = {miles // knots}.")]


def agent_runs(rng):
    for _ in range(16):
        messages = [{"role": "system", "content": "You plan dinghy trips. The wind limit is 20 knots."}]
        for port in rng.sample(PORTS, 5):
            turn, summary = sailing_turn(rng, port)
            turn[-1]["thought_summary"] = summary
            messages += turn
        turn[-1].pop("thought_summary")
        yield messages


def main(folder):
    (folder / "harbour-tools.json").write_text(json.dumps(TOOLS, indent=2) + "\n")
    makers = {"tools": tool_calls, "chat": chats, "reasoning": reasoning, "concise": concise, "agent": agent_runs}
    for name, make in makers.items():
        rng = random.Random(name)
        lines = list(dict.fromkeys(json.dumps({"messages": messages}) + "\n" for messages in make(rng)))
        rng.shuffle(lines)
        (folder / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
