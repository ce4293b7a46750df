"""Models on a stand-in for the Hub, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from gemma4_ft import Gemma4Error
from gemma4_ft.encode.checkpoint import Checkpoint

ANSWERS = {
    "is gated": (403, {"X-Error-Code": "GatedRepo"}),
    "neither a folder nor a model": (404, {"X-Error-Code": "RepoNotFound"}),
    "no longer has revision": (404, {"X-Error-Code": "RevisionNotFound"}),
    r"did not deliver it \(HTTP 400": (400, {}),
    "did not deliver it": (200, {}),  # a login page
}


@pytest.mark.parametrize("says", ANSWERS)
def test_each_refusal_of_the_hub_is_named_with_its_remedy(says, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers = ANSWERS[says]
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"<html>" if status == 200 else json.dumps({"error": "no"}).encode())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        try:
            with pytest.raises(Gemma4Error, match=says):
                Checkpoint("someone/model", "v1").with_weights()
        finally:
            hub.shutdown()
