"""Runs `coord` in a folder, and reads what it has trained. It needs only Python, on any system."""

import array
import json
import math
import os
import shutil
import subprocess
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
NATIVE = Path(os.environ["COORD_TEST_BIN"]) / "coord"
ON_CPU = ["--device=cpu", "--threads=1"]
PHOTOS = "Zoë's 犬"


def wait_for(what, attempt):
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 180
    while not (outcome := attempt()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.1)
    return outcome


class Coord:
    def __init__(self, line, folder, variables=()):
        self.line, self.folder, self.variables, self.started = line, folder, os.environ | dict(variables), []

    def start(self, *arguments, **variables):
        # A pipe would stay open for as long as Wine's own background processes run.
        log = self.folder / f"{time.monotonic_ns()}-{len(self.started)}.log"
        with log.open("w") as errors, log.with_suffix(".out").open("w") as output:
            options = {"cwd": self.folder, "env": self.variables | variables, "stdin": subprocess.DEVNULL}
            process = subprocess.Popen([*self.line, *arguments], stdout=output, stderr=errors, **options)
        process.errors = lambda: log.read_text(encoding="utf-8", errors="replace")
        process.output = lambda: log.with_suffix(".out").read_text(encoding="utf-8")
        self.started.append(process)
        return process

    def __call__(self, *arguments, status=0, **variables):
        process = self.start(*arguments, **variables)
        assert process.wait(timeout=300) == status, process.output() + process.errors()
        return process.output() + (process.errors() if status else "")

    def daemon(self, words, *arguments, **variables):
        process = self.start(*arguments, **variables)
        wait_for(words, lambda: words in process.errors() or process.poll() is not None)
        assert process.poll() is None, process.errors()
        return process

    def serve(self):
        """Starts a coordinator, and returns it with the options of its admin."""
        process = self.daemon("listening on", "serve", "--listen=127.0.0.1:0", "--data-dir=server")
        return process, "--token-file=server/admin.token"

    def agent(self, name, *options, **variables):
        line = ["agent", f"--name={name}", f"--data-dir={name}", "--token-file=server/agent.token"]
        return self.daemon("connected to", *line, *options, **variables)

    def status(self, job):
        return json.loads(self("status", job, "--json", "--token-file=server/admin.token"))

    def close(self):
        for process in self.started:
            if process.poll() is None:
                print(process.args, process.errors())
                process.kill()
                process.wait()


def write_job(folder, name, train):
    """The job's paths are relative, so that both systems can read it."""
    if not (folder / "model").exists():
        shutil.copytree(REPOSITORY / "tests/fixtures/shapes-sd", folder / "model")
        shutil.copytree(REPOSITORY / "docs/examples/demo/images", folder / PHOTOS)
    head = f'[model]\nbase = "model"\n[[data]]\nimages = "{PHOTOS}"\nprompt = "a sks circle"\n'
    text = f'{head}[output]\nprecision = "fp32"\n[train]\nprecision = "fp32"\nbatch = 4\n{train}\n'
    (folder / f"{name}.toml").write_text(text, encoding="utf-8")


def disagreement(*files):
    """The relative difference of two LoRAs' up matrices, which start as zero."""

    def values(file):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        header = json.loads(data[8:start])
        spans = [header[key]["data_offsets"] for key in sorted(header) if "lora_up" in key]
        return array.array("f", b"".join(data[start + first : start + last] for first, last in spans))

    ours, theirs = map(values, files)
    return math.dist(ours, theirs) / math.hypot(*theirs)
