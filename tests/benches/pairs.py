"""Measures how much of two workers' summed speed they reach on one job, beside DDP."""

import os
import statistics
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from cluster import Cluster, on_core, running, times_of
from workload import Timing, Workload, timing_of, with_diffusers

# A shared machine's speed drifts within seconds, so a round alternates between the runs that it compares.
TURNS = 2
# The job in which the workers swap speeds has this many times the steps.
SWAP_LENGTH = 3


@contextmanager
def throttled(core: int, slowness: int) -> Iterator[Callable[[int], None]]:
    """Busy loops leave that fraction of the core to other programs. Yields a function that moves them."""
    loop = [*on_core(core), "sh", "-c", "while :; do :; done"]
    spinners = [subprocess.Popen(loop) for _ in range(slowness - 1)]

    def move(to: int) -> None:
        for spinner in spinners:
            os.sched_setaffinity(spinner.pid, [sorted(os.sched_getaffinity(0))[to]])

    try:
        yield move
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


@contextmanager
def after_commits(cluster: Cluster, commits: int, action: Callable[[], None]) -> Iterator[None]:
    """Runs `action` once the coordinator has logged that many more commits."""
    ended = threading.Event()

    def watch() -> None:
        seen = ""
        while not ended.wait(0.05):
            seen += log.read()
            if len(times_of(seen[: seen.rfind("\n")], "committed")) >= commits:
                return action()

    with (cluster.folder / "server.log").open() as log, ThreadPoolExecutor() as threads:
        log.seek(0, os.SEEK_END)
        watching = threads.submit(watch)
        try:
            yield
        finally:
            ended.set()
            watching.result()


def speeds(coord: Path, whole: Workload, slowness: int) -> dict[str, float]:
    """Samples a second. Separate jobs run at once, each with the share that its worker has in the pair."""
    shares = [whole.batch * slowness // (slowness + 1), whole.batch // (slowness + 1)]
    halves, seeds = [replace(whole, batch=share) for share in shares], count(1)
    # DDP has no shares to settle, so it needs fewer steps.
    shorter = replace(whole, steps=whole.steps // 2)
    turns: dict[str, list[float]] = {"separate": [], "coord": [], "swapped": []}

    def train(cluster: Cluster, work: Workload, workers: int = 1) -> Timing:
        return timing_of(cluster.submit(work.job(workers, next(seeds))), work)

    with ExitStack() as stack:
        *apart, pair = (
            stack.enter_context(running(coord, whole.agent_options(cores), cores))
            for cores in ([0], [1], [0, 1])
        )
        threads, move = stack.enter_context(ThreadPoolExecutor()), stack.enter_context(throttled(1, slowness))
        for _ in range(TURNS):
            alone = zip(shares, threads.map(train, apart, halves), strict=True)
            turns["separate"].append(sum(share / timing.step() for share, timing in alone))
            turns["coord"].append(whole.batch / train(pair, whole, 2).step())
        if slowness > 1:
            # That is halfway through the steps that are timed.
            longer = replace(whole, steps=SWAP_LENGTH * whole.steps)
            with after_commits(pair, longer.steps * 2 // 3, lambda: move(0)):
                times = train(pair, longer, 2).durations()
            turns["swapped"].append(whole.batch / statistics.mean(times))
            around = times[len(times) // 2 - 2 :][:8]
            turns["steps_lost"] = [sum(around) / statistics.median(times) - len(around)]
            move(1)
            turns["ddp_by_hand"] = [whole.batch / with_diffusers(shorter, [0, 1], shares).step()]
        turns["ddp"] = [whole.batch / with_diffusers(shorter, [0, 1]).step()]
    return {name: statistics.mean(own) for name, own in turns.items() if own}
