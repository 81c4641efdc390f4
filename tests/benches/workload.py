"""A training workload that coord, its bare loop and diffusers can each run."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from cluster import events_of, job_head, libtorch_for, on_core, running, times_of

PEER = [sys.executable, str(Path(__file__).with_name("diffusers_step.py"))]


@dataclass(frozen=True)
class Workload:
    model: Path
    photos: Path
    device: str
    resolution: int
    rank: int
    batch: int
    steps: int
    targets: str = "attention"
    on_cards: str = "bf16"
    flow_family: str = ""

    def precision(self) -> str:
        return "fp32" if self.device == "cpu" else self.on_cards

    def job(self, workers: int = 1, seed: int = 1) -> str:
        train = {"steps": self.steps, "batch": self.batch, "resolution": self.resolution, "seed": seed}
        lines = [f"{key} = {value}" for key, value in train.items()]
        lora = f"[lora]\nrank = {self.rank}\ntargets = '{self.targets}'"
        lines = [lora, "[train]", *lines, f"precision = '{self.precision()}'", "[cluster]"]
        return job_head(self.model, self.photos) + "\n".join([*lines, f"workers = {workers}"])

    def agent_options(self, cores: Sequence[int | None]) -> list[str]:
        return ["--device", self.device, *([] if None in cores else ["--threads", "1"])]


@dataclass
class Timing:
    """When each step ended, and the seconds from launch to the first step."""

    ends: list[float]
    start_up: float = 0
    peak_bytes: int = 0
    slowest_computed: Sequence[float] = ()

    def durations(self) -> list[float]:
        """The step times in seconds, without the first third, which is warm-up."""
        return [end - start for start, end in pairwise(self.ends[(len(self.ends) - 1) // 3 :])]

    def step(self) -> float:
        return statistics.mean(self.durations())

    def computing(self) -> float:
        """The fraction of a step that its slowest worker spends on slots. The machine's drift cancels out."""
        return statistics.mean(self.slowest_computed[-len(self.durations()) :]) / self.step()


def timing_of(report: dict[str, Any], work: Workload) -> Timing:
    peak = report["workers"][0]["peak_bytes"] + (report["servers_bytes"] if work.device == "cpu" else 0)
    began = times_of(report["events"], "the steps begin")[0]
    busy = [event["busy_seconds"] for event in events_of(report["events"], "committed")]
    return Timing(times_of(report["events"], "committed"), began - report["submitted"], peak, busy)


def with_coord(coord: Path, work: Workload, cores: Sequence[int | None] = (None,)) -> Timing:
    with running(coord, work.agent_options(cores), cores) as cluster:
        return timing_of(cluster.submit(work.job(len(cores))), work)


def with_bare_loop(coord: Path, work: Workload, core: int | None = None) -> Timing:
    line = [*on_core(core), str(coord.with_name("examples") / "bare-loop")]
    arguments = json.dumps(asdict(work) | {"precision": work.precision()}, default=str)
    # The same library path that an agent gives a trainer.
    libtorch = libtorch_for(work.device)
    folders = [
        libtorch / "lib",
        *libtorch.glob("../nvidia/*/lib"),
        *filter(None, [os.getenv("LD_LIBRARY_PATH")]),
    ]
    environment = os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, folders))}
    return Timing(json.loads(subprocess.check_output([*line, arguments], env=environment)))


def with_diffusers(
    work: Workload, cores: Sequence[int | None] = (None,), shares: Sequence[int] = (), compiled: bool = False
) -> Timing:
    """Uses DDP if there are several cores, with even shares of the batch unless they are given."""
    device = "cpu" if work.device == "cpu" else "cuda"
    shares = shares or [work.batch // len(cores)] * len(cores)
    with tempfile.TemporaryDirectory() as rendezvous:
        common = {
            key: getattr(work, key)
            for key in ("model", "resolution", "steps", "rank", "targets", "flow_family")
        }
        common |= {"precision": work.precision(), "compiled": compiled}
        common |= {"device": device, "shares": shares, "rendezvous": f"{rendezvous}/store"}
        launched, processes = time.time(), []
        for number, core in enumerate(cores):
            arguments = json.dumps(common | {"number": number}, default=str)
            processes.append(subprocess.Popen([*on_core(core), *PEER, arguments], stdout=-1))
        outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("diffusers failed")
    printed = json.loads(outputs[0])
    return Timing(printed["ends"], printed["began"] - launched, printed["peak_bytes"])
