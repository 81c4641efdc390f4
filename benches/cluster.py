"""Runs a job through `coord submit` on a fresh coordinator with one agent."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

GIB = 2**30


def peak_resident_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def job_head(model: Path, photos: Path) -> str:
    data = f"[[data]]\nimages = '{photos.resolve()}'\nprompt = 'a photo of sks dog'\n"
    return f"[model]\nbase = '{model.resolve()}'\n{data}"


def submit(coord: Path, job: str, agent_options: list[str]) -> dict[str, Any]:
    """The job's report, with its log and the peak memory of the two servers added."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.toml").write_text(job)
        admin, agent = (["--token-file", f"server/{role}.token"] for role in ("admin", "agent"))
        servers: list[subprocess.Popen[bytes]] = []

        def start(*arguments: str) -> None:
            with (folder / "servers.log").open("a") as log:
                servers.append(subprocess.Popen([coord.resolve(), *arguments], cwd=folder, stderr=log))

        def await_words(words: str) -> None:
            while words not in (said := (folder / "servers.log").read_text()):
                if any(server.poll() is not None for server in servers):
                    raise SystemExit(said)
                time.sleep(0.1)

        def ask(*arguments: str) -> str:
            done = subprocess.run(
                [coord.resolve(), *arguments, *admin], cwd=folder, capture_output=True, text=True
            )
            if done.returncode != 0:
                raise SystemExit(done.stderr)
            return done.stdout

        try:
            start("serve", "--listen", "127.0.0.1:0", "--data-dir", "server")
            await_words("listening on")
            start("agent", "--data-dir", "agent", *agent, *agent_options)
            await_words("connected to")
            if obstacle := json.loads(ask("plan", "job.toml", "--json"))["obstacle"]:
                raise SystemExit(obstacle)
            ask("submit", "job.toml", "--out", "out")
            report: dict[str, Any] = json.loads((folder / "out/report.json").read_text())
            report["log"] = ask("logs", "job")
            report["servers_bytes"] = sum(peak_resident_bytes(server.pid) for server in servers)
            return report
        finally:
            for server in servers:
                server.terminate()
                server.wait()
