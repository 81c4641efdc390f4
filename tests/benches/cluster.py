"""Runs jobs through `coord submit` on a fresh coordinator, and reads their times from its log."""

import importlib.util
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

GIB = 2**30
LOGGING = {"COORD_LOG_FORMAT": "json", "COORD_LOG": "warn,coord=info,coord_coordinator::run=debug"}


def peak_resident_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def libtorch_for(device: str) -> Path:
    """The libtorch that the environment names for the device, or else this Python's."""
    named = os.getenv(f"COORD_LIBTORCH_{device.split(':')[0].upper()}") or os.getenv("COORD_LIBTORCH")
    if named:
        return Path(named)
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise SystemExit("this Python has no PyTorch; install torch==2.11.0 for your card")
    return Path(torch.origin).parent


def job_head(model: Path, photos: Path) -> str:
    data = f"[[data]]\nimages = '{photos.resolve()}'\nprompt = 'a photo of sks dog'\n"
    return f"[model]\nbase = '{model.resolve()}'\n{data}"


def on_core(core: int | None) -> list[str]:
    """A command prefix that pins it to a core. `core` indexes the cores that this process may use."""
    return [] if core is None else ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[core])]


def events_of(log: str, words: str) -> list[dict[str, Any]]:
    events = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    return [event for event in events if event["message"].startswith(words)]


def times_of(log: str, words: str) -> list[float]:
    return [datetime.fromisoformat(event["timestamp"]).timestamp() for event in events_of(log, words)]


class Cluster:
    def __init__(self, coord: Path, folder: Path) -> None:
        self.coord, self.folder = coord.resolve(), folder
        self.servers: list[subprocess.Popen[bytes]] = []

    def start(self, name: str, words: str, arguments: list[str], core: int | None = None) -> None:
        """Starts a server, and waits until it logs `words`."""
        line = [*on_core(core), str(self.coord), *arguments, "--data-dir", name]
        with (self.folder / f"{name}.log").open("w") as log:
            self.servers.append(subprocess.Popen(line, cwd=self.folder, stderr=log, env=os.environ | LOGGING))
        while words not in (printed := (self.folder / f"{name}.log").read_text()):
            if self.servers[-1].poll() is not None:
                raise SystemExit(printed)
            time.sleep(0.02)

    def ask(self, *arguments: str) -> str:
        line = [str(self.coord), *arguments, "--token-file", "server/admin.token"]
        done = subprocess.run(line, cwd=self.folder, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        return done.stdout

    def plan(self, job: str) -> Any:
        (self.folder / "job.toml").write_text(job)
        return json.loads(self.ask("plan", "job.toml", "--json"))

    def submit(self, job: str) -> dict[str, Any]:
        """The job's report, with its plan, the coordinator's log of it and the servers' peak memory."""
        plan = self.plan(job)
        if plan["obstacle"]:
            raise SystemExit(plan["obstacle"])
        log = self.folder / "server.log"
        known, submitted = log.stat().st_size, time.time()
        self.ask("submit", "job.toml", "--out", "out")
        report: dict[str, Any] = json.loads((self.folder / "out/report.json").read_text())
        added = {"plan": plan, "submitted": submitted, "events": log.read_bytes()[known:].decode()}
        return report | added | {"log": self.ask("logs", "job"), "servers_bytes": self.peak_bytes()}

    def peak_bytes(self) -> int:
        return sum(peak_resident_bytes(server.pid) for server in self.servers)


@contextmanager
def running(coord: Path, options: list[str], cores: Sequence[int | None] = (None,)) -> Iterator[Cluster]:
    """Runs a coordinator, and one agent for each of `cores`."""
    with tempfile.TemporaryDirectory() as name:
        cluster = Cluster(coord, Path(name))
        try:
            cluster.start("server", "listening on", ["serve", "--listen", "127.0.0.1:0"])
            for number, core in enumerate(cores):
                agent = ["agent", "--name", f"agent{number}", "--token-file", "server/agent.token", *options]
                cluster.start(f"agent{number}", "connected to", agent, core)
            yield cluster
        finally:
            for server in reversed(cluster.servers):
                server.terminate()
                server.wait()


def submit(coord: Path, job: str, agent_options: list[str]) -> dict[str, Any]:
    with running(coord, agent_options) as cluster:
        return cluster.submit(job)
