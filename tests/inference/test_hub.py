"""The real `huggingface_hub`, against a server on this machine that fails in each way that the hub can."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

from lightning_vocal.inference import Embedder
from lightning_vocal.inference.weights import locate

WEIGHTS = b"weights" * 1000
MISSING = 404, "EntryNotFound"


class Hub(BaseHTTPRequestHandler):
    """`server.answers` has, by file, a status and the hub's error code, or "whole", "cut" or "hang up"."""

    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        answer = self.server.answers.get(name, self.server.answers.get("*", MISSING))
        if answer == "hang up":
            return None
        status, code = (200, None) if isinstance(answer, str) else answer
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(WEIGHTS).hexdigest())
        self.send_header("Content-Length", str(len(WEIGHTS) if status == 200 else 0))
        self.end_headers()
        return answer

    def do_GET(self):
        self.wfile.write({"whole": WEIGHTS, "cut": WEIGHTS[:100]}.get(self.do_HEAD(), b""))

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the library's retries
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answers", "message"),
    [
        ({"pytorch_model.bin": (403, None)}, r"pytorch_model\.bin of pyannote/wespeaker.* 403 Forbidden"),
        ({"*": (403, "GatedRepo")}, "403 Forbidden. Accept the model's terms"),
        ({"*": (401, "RepoNotFound")}, "401 Unauthorized. There is no such folder or model"),
        ({"*": (404, "RepoNotFound")}, "404 Not Found. There is no such folder or model"),
        ({"pytorch_model.bin": (503, None)}, r"pytorch_model\.bin .* 503 Service Unavailable. Try again"),
        ({"pytorch_model.bin": "cut"}, r"pytorch_model\.bin .* the transfer failed"),
        ({"*": "hang up"}, r"onnx/model\.onnx .* the transfer failed"),
        ({}, r"has none of onnx/model\.onnx, pytorch_model\.bin"),
    ],
)
def test_a_failure_names_its_file_and_cause(hub, answers, message):
    hub.answers = answers
    with pytest.raises(OSError, match=message) as raised:
        Embedder.from_pretrained()
    assert len(str(raised.value).splitlines()) <= 2


def test_a_cut_download_is_not_kept_and_a_whole_one_is(hub):
    hub.answers = {"onnx/model.onnx": (403, None), "model.safetensors": "cut"}
    with pytest.raises(OSError, match=r"model\.safetensors .* the transfer failed"):
        locate("someone/model")
    hub.answers["model.safetensors"] = "whole"
    assert locate("someone/model").read_bytes() == WEIGHTS
    hub.answers = {"*": "hang up"}
    assert locate("someone/model").read_bytes() == WEIGHTS
