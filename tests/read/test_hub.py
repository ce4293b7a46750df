"""The real `datasets` and `huggingface_hub`, in one process of their own, against a small Hub on loopback."""

import json
import os
import subprocess
import sys
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

COMMIT = "a" * 40
# Arrow would make 2.0 of the first, and give each call the other's key.
ARGUMENTS = [{"n": 2}, {"n": 1.5, "day": "2026-05-20T10:00:00"}, {}]
ROWS = "".join(json.dumps({"query": "?", "tool_name": "f", "arguments": each}) + "\n" for each in ARGUMENTS)
FILES = {"train.jsonl": ROWS.encode()}
SOURCES = ["me/open:train", "me/open:train[1:]", "me/open:tset", "me/gated:train", "me/gone:train", "me/down:train"]
READER = """
import json, sys, time
time.sleep = lambda seconds: None  # The libraries wait between their retries.
from gemma4_ft import read_conversations
from gemma4_ft.errors import Gemma4Error

def read(source):
    try:
        return repr([each.steps[0].calls[0].arguments for each in read_conversations(source)])
    except Gemma4Error as error:
        return str(error)

print(json.dumps({source: read(source) for source in sys.argv[1:]}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        listed = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in FILES.items()]
        if "me/down" in path:
            self.close_connection = True
        elif "me/gone" in path:
            self.send(401, {}, "RepoNotFound")
        elif "me/gated" in path and ("/resolve/" in path or path.endswith("auth-check")):
            self.send(403, {}, "GatedRepo")
        elif "/resolve/" in path:
            name = path.rpartition("/")[2]
            self.send(200, FILES[name]) if name in FILES else self.send(404, {}, "EntryNotFound")
        elif "/paths-info/" in path:
            self.send(200, [each for each in listed if each["path"] in parse_qs(body).get("paths", [body])])
        elif "/tree/" in path:
            self.send(200, listed) if path.endswith((COMMIT, "main")) else self.send(404, {}, "EntryNotFound")
        else:
            self.send(200, {"id": "me/open", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]})

    do_HEAD = do_POST = do_GET

    def send(self, status, content, error=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        headers = {"Content-Length": len(body), "X-Repo-Commit": COMMIT, "ETag": sha1(body).hexdigest()}
        for name, value in (headers | ({"X-Error-Code": error} if error else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        # As the proxy too, so that no request of the libraries can leave this machine.
        settings = dict.fromkeys(("HF_ENDPOINT", "https_proxy", "HTTPS_PROXY"), address)
        settings |= {"no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        settings |= {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path_factory.mktemp("hub")), "HF_TOKEN": ""}
        command = [sys.executable, "-c", READER, *SOURCES]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=120)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_hub_datasets_own_files_keep_their_values(results):
    assert results["me/open:train"] == repr(ARGUMENTS)
    assert results["me/open:train[1:]"] == repr(ARGUMENTS[1:])


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("me/open:tset", "no split 'tset'"),
        ("me/gated:train", "is gated. Accept its terms"),
        ("me/gone:train", "has no dataset me/gone"),
        ("me/down:train", "cannot be reached"),
    ],
)
def test_a_dataset_that_the_hub_does_not_give_says_why(results, source, cause):
    assert cause in results[source]
