"""A mock of the Hugging Face Hub and of a vision model's server, on one port."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler

from support import REPOSITORY

MODEL = REPOSITORY / "tests/fixtures/shapes-sd"
FILES = {str(path.relative_to(MODEL)): path.read_bytes() for path in MODEL.rglob("*") if path.is_file()}


class HubAndVisionModel(BaseHTTPRequestHandler):
    """The hub has `acme/shapes`, and the model sees a circle in every image."""

    def answer(self, status, body=b""):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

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

    def log_message(self, *_):
        pass
