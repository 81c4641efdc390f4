"""Mocks of the Hugging Face Hub, of a vision model's server and of RunPod."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler
from typing import ClassVar

from support import MARKUP, REPOSITORY

MODEL = REPOSITORY / "tests/fixtures/shapes-sd"
FILES = {str(path.relative_to(MODEL)): path.read_bytes() for path in MODEL.rglob("*") if path.is_file()}


class Mock(BaseHTTPRequestHandler):
    def answer(self, status, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class HubAndVisionModel(Mock):
    """The hub has `acme/shapes`, and the model sees a circle in every image."""

    def do_GET(self):
        file = FILES.get(self.path.removeprefix("/acme/shapes/resolve/c0ffee/"))
        if self.path.startswith("/api/models/acme/shapes/"):
            siblings = [
                {"rfilename": name, "lfs": {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}}
                if name.endswith(".safetensors")
                else {"rfilename": name}
                for name, data in FILES.items()
            ]
            self.answer(200, {"sha": "c0ffee", "siblings": siblings})
        elif file and "Range" in self.headers:
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            self.answer(206, file[int(first) : int(last or len(file)) + 1])
        else:
            self.answer(200 if file else 404, file or b"")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200, {"choices": [{"message": {"content": "a blue circle"}, "finish_reason": "stop"}]})


class RunPod(Mock):
    """Its pods never start."""

    pods: ClassVar = []

    def do_GET(self):
        prices = {"RTX 3090": 0.25, "RTX 4090": 0.6, MARKUP: 0.9}
        gpus = [
            {"id": name, "memory": 24, "price": {"secure": price}, "maxCount": {"secure": 1}}
            for name, price in prices.items()
        ]
        self.answer(200, {"pods": self.pods} if self.path == "/v2/pods" else {"gpus": gpus})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.pods.append({"id": "pod", "name": body["name"], "status": "PROVISIONING"})
        self.answer(201, self.pods[-1])

    def do_DELETE(self):
        self.pods.clear()
        self.answer(204)
