"""Small models in real servers. `scripts/check-servers` installs those, and without it nothing here is collected."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from urllib.request import Request, urlopen

import psutil
import pytest

collect_ignore_glob = [] if os.environ.get("GEMMA4_FT_SERVERS") else ["test_*.py"]

PORTS = ("Perth", "Dover")
TOOLS = [
    {
        "name": name,
        "description": f"Get the {name}.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]},
    }
    for name in ("wind", "tide")
]
# One of each template: E2B's has no empty channel, 31B's has.
RUNS = {
    "thinking": ("E2B", {"thinking": "on"}),
    "plain": ("31B", {"thinking": "off", "system": "Be brief, s'il vous plaît."}),
}


def turn(tool, port):
    call = {"id": "a", "type": "function", "function": {"name": tool, "arguments": {"port": port}}}
    return [
        {"role": "user", "content": f"Check the {tool} at {port}"},
        {"role": "assistant", "reasoning_content": "Ask", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "high"},
        {"role": "assistant", "reasoning_content": "Tell", "content": "It is high"},
    ]


def write_records(path, conversations):
    path.write_text("".join(json.dumps({"messages": each, "tools": TOOLS}) + "\n" for each in conversations))
    return path


def opening_its_own_thoughts(data, base, folder):
    """Ollama 0.24 leaves the channel after a result to the model. Ours is not pretrained, so it must be taught that."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from gemma4_ft import FormatOptions, convert_data

    convert_data(data, folder, base, options=FormatOptions(thinking="on"))
    (part,) = folder.glob("*.parquet")
    table = pq.read_table(part)
    rows = table.to_pylist()
    for row in rows:
        ids, labels = row["input_ids"], row["labels"]
        channel = next(label for label in labels if label >= 0)
        last = len(ids) - 1 - ids[::-1].index(channel)
        labels[last:] = ids[last:]
    pq.write_table(pa.Table.from_pylist(rows, table.schema), part)
    return folder


@pytest.fixture(scope="session", autouse=True)
def converter(private_cache):
    Path(os.environ["GEMMA4_FT_CACHE"], "llama.cpp").symlink_to(Path(os.environ["GEMMA4_FT_SERVERS"], "llama.cpp"))


@pytest.fixture(scope="session", params=RUNS)
def tuned(request, checkpoint, tmp_path_factory):
    """A run, and its export for Ollama, which llama.cpp serves as well."""
    from safetensors.torch import load_file, save_file

    from gemma4_ft.export.exporting import export_run
    from gemma4_ft.recipe.schema import make_recipe
    from gemma4_ft.train.job import train_recipe

    (size, options), folder = RUNS[request.param], tmp_path_factory.mktemp(request.param)
    base = shutil.copytree(checkpoint(size, real_tokenizer=True), folder / "base")
    weights = load_file(base / "model.safetensors")
    weights["model.language_model.embed_tokens.weight"] *= 3  # lets a frozen head of 262,144 rows become confident
    save_file(weights, folder / "weights", {"format": "pt"})
    (folder / "weights").replace(base / "model.safetensors")

    turns = [turn(*choice) for choice in product(("wind", "tide"), PORTS)]
    data = write_records(folder / "data.jsonl", turns)
    longer = [[{"role": "system", "content": "You work at a harbour."}, *turns[0], *turns[3], *turns[1]]]
    trainer = {"learning_rate": 6e-3, "max_steps": 90, "warmup_steps": 5, "save_strategy": "no"}
    settings = {"batch_size": 4, "precision": "fp32", "eval_data": None, "format": options, "trainer": trainer}
    sources = [str(data)]
    if request.param == "thinking":
        sources.append(str(opening_its_own_thoughts(data, base, folder / "tokens")))
    run = train_recipe(make_recipe({"model": str(base), "data": sources, "output": str(folder / "run"), **settings}))
    return SimpleNamespace(
        run=run,
        thinking=request.param == "thinking",
        data=data,
        longer=write_records(folder / "longer.jsonl", turns + longer),
        export=export_run(run, folder / "harbour", "ollama").folder,
        request={"model": "harbour", "tools": [{"type": "function", "function": tool} for tool in TOOLS]},
        turn=turn("tide", "Dover"),
    )


@pytest.fixture(scope="session")
def llama(tuned):
    with serve_by_card(tuned.export) as server:
        yield server


@pytest.fixture(scope="session")
def ollama(tuned):
    address, home = f"127.0.0.1:{free_port()}", tuned.export.with_name("ollama")
    home.mkdir()
    settings = {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    environment = os.environ | settings | {"HOME": str(home)}
    with running(["ollama", "serve"], tuned.export, f"http://{address}", "/api/version", environment) as server:
        with (tuned.export / "Modelfile").open("a") as modelfile:
            modelfile.write("PARAMETER num_thread 1\nPARAMETER num_ctx 1024\n")
        create = card_command(tuned.export, "ollama")
        done = subprocess.run(create, cwd=tuned.export, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        yield server


@pytest.fixture(name="serve_by_card")
def serve_by_card_fixture():
    return serve_by_card


def card_command(export, program):
    (command,) = re.findall(rf"```sh\n({program} .*?)\n```", (export / "README.md").read_text(), re.DOTALL)
    return shlex.split(command.replace("\\\n", ""))


def serve_by_card(export, *flags):
    port = free_port()
    place = ["--host", "127.0.0.1", "--port", str(port), "--threads", "1", "--ctx-size", "4096", "--offline"]
    return running(
        [*card_command(export, "llama-server"), *place, *flags], export, f"http://127.0.0.1:{port}", "/health"
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, folder, url, health, environment=None):
    def post(path, **body):
        with urlopen(Request(url + path, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
            return json.load(response)

    log = folder.with_name(f"{command[0]}.log")
    with log.open("w") as output:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            with suppress(OSError), urlopen(url + health, timeout=10):
                break
            time.sleep(0.1)
        yield SimpleNamespace(url=url, post=post)
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [process, *process.children(recursive=True)]:
                each.kill()
        process.wait()
