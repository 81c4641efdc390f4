"""Runs a job through `coord submit` on a fresh coordinator with one agent."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

GIB = 2**30


def peak_resident_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def job_head(model: Path, photos: Path) -> str:
    data = f"[[data]]\nimages = '{photos.resolve()}'\nprompt = 'a photo of sks dog'\n"
    return f"[model]\nbase = '{model.resolve()}'\n{data}"


class Cluster:
    def __init__(self, coord: Path, folder: Path) -> None:
        self.coord, self.folder = coord.resolve(), folder
        self.servers: list[subprocess.Popen[bytes]] = []

    def start(self, words: str, *arguments: str) -> None:
        """Returns when the server has said the words."""
        with (self.folder / "servers.log").open("a") as log:
            self.servers.append(subprocess.Popen([self.coord, *arguments], cwd=self.folder, stderr=log))
        while words not in (said := (self.folder / "servers.log").read_text()):
            if any(server.poll() is not None for server in self.servers):
                raise SystemExit(said)
            time.sleep(0.1)

    def ask(self, *arguments: str) -> str:
        line = [str(self.coord), *arguments, "--token-file", "server/admin.token"]
        done = subprocess.run(line, cwd=self.folder, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(done.stderr)
        return done.stdout

    def peak_bytes(self) -> int:
        return sum(peak_resident_bytes(server.pid) for server in self.servers)


@contextmanager
def running(coord: Path, agent_options: list[str]) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory() as name:
        cluster = Cluster(coord, Path(name))
        try:
            cluster.start("listening on", "serve", "--listen", "127.0.0.1:0", "--data-dir", "server")
            agent = ["--data-dir", "agent", "--token-file", "server/agent.token", *agent_options]
            cluster.start("connected to", "agent", *agent)
            yield cluster
        finally:
            for server in cluster.servers:
                server.terminate()
                server.wait()


def submit(coord: Path, job: str, agent_options: list[str]) -> dict[str, Any]:
    """The job's report, with its log and the peak memory of the two servers added."""
    with running(coord, agent_options) as cluster:
        (cluster.folder / "job.toml").write_text(job)
        if obstacle := json.loads(cluster.ask("plan", "job.toml", "--json"))["obstacle"]:
            raise SystemExit(obstacle)
        cluster.ask("submit", "job.toml", "--out", "out")
        report: dict[str, Any] = json.loads((cluster.folder / "out/report.json").read_text())
        return report | {"log": cluster.ask("logs", "job"), "servers_bytes": cluster.peak_bytes()}
