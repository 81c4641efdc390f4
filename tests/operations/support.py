import json
import os
import socket
import subprocess
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
COORD = f"{os.environ['COORD_TEST_BIN']}/coord"
MARKUP = "<img src=x onerror=document.title='run'>"


def wait_for(what, attempt, pause=0.1):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 180
    while not (outcome := attempt()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(pause)
    return outcome


def run(*line, cwd=None, input=None, **variables):
    done = subprocess.run(
        line, cwd=cwd, input=input, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def wait_for_message(log, words):
    """Waits for `words` in a log of JSON lines, and returns the rest of that message."""

    def look():
        messages = [json.loads(line)["message"] for line in log.read_text().split("\n")[:-1]]
        return next((message.split(words)[1] for message in messages if words in message), None)

    return wait_for(words, look)


def free_port():
    """For programs that cannot be given port 0."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def demo_job(root=REPOSITORY):
    """The demo's job.toml with absolute paths, so that it works in any folder."""
    text = (root / "docs/examples/demo/job.toml").read_text().replace("../../..", str(root))
    return text.replace('"images"', f'"{root}/docs/examples/demo/images"')
