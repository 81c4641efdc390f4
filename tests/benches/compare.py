"""Compares coord with diffusers and DDP in alternating runs, and prints each ratio's median and range."""

import argparse
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from cluster import GIB, LOGGING, job_head, running, submit, times_of
from pairs import speeds
from PIL import Image
from workload import Workload, timing_of, with_bare_loop, with_coord, with_diffusers

SHAPES_SD = Path(__file__).parents[2] / "tests/fixtures/shapes-sd"
FLOW_FAMILIES = ["z-image", "klein", "flux1", "qwen-image", "krea2", "anima"]
Ratios = dict[str, float]


def show(**figures: float) -> None:
    print("  " + ", ".join(f"{name} {figure:.4g}" for name, figure in figures.items()), flush=True)


class Bench:
    def __init__(self, coord: Path, model: Path, photos: Path, device: str, batch: int, targets: str) -> None:
        self.coord, on_cpu = coord.resolve(), device == "cpu"
        self.full_size = Workload(model, photos, device, 512, 16, batch, 5 if on_cpu else 120, targets)
        self.tiny = Workload(SHAPES_SD, photos, device, 64, 8, 1, 450, targets)
        self.shared = {
            "short": replace(self.tiny, batch=48, steps=72),
            "long": replace(self.tiny, resolution=128, batch=80, steps=16),
        }
        self.one_thread = 0 if on_cpu else None

    def small(self) -> Ratios:
        theirs = with_diffusers(self.tiny, [self.one_thread]).step()
        ours = with_coord(self.coord, self.tiny, [self.one_thread]).step()
        bare = with_bare_loop(self.coord, self.tiny, self.one_thread).step()
        show(diffusers_ms=theirs * 1e3, coord_ms=ours * 1e3, bare_loop_ms=bare * 1e3)
        return {"shapes-sd at batch 1, speed / diffusers'": theirs / ours}

    def full(self) -> Ratios:
        theirs, ours = with_diffusers(self.full_size), with_coord(self.coord, self.full_size)
        bare = with_bare_loop(self.coord, self.full_size).step()
        show(diffusers_s=theirs.step(), coord_s=ours.step(), bare_loop_s=bare)
        show(diffusers_gib=theirs.peak_bytes / GIB, coord_gib=ours.peak_bytes / GIB)
        return {
            "full size, speed / diffusers'": theirs.step() / ours.step(),
            "full size, memory / diffusers'": ours.peak_bytes / theirs.peak_bytes,
            "full size, time of a step / the bare loop's": ours.step() / bare,
            "full size, computing / the step": ours.computing(),
        }

    def start(self) -> Ratios:
        ratios = {}
        for name, work in (("shapes-sd", self.tiny), ("full size", self.full_size)):
            work = replace(work, steps=1, resolution=64)
            theirs = with_diffusers(work).start_up
            with running(self.coord, ["--device", work.device]) as cluster:
                # The first job fills the caches, and the second differs from it in its seed.
                queued = [timing_of(cluster.submit(work.job(seed=seed)), work).start_up for seed in (1, 2)][1]
            with tempfile.TemporaryDirectory() as folder:
                run = [self.start_of_run(work, seed, Path(folder)) for seed in (1, 2)][1]
            show(diffusers_s=theirs, submit_s=queued, run_s=run)
            ratios[f"{name}, `coord submit` to the first step / diffusers'"] = queued / theirs
            ratios[f"{name}, `coord run` to the first step / diffusers'"] = run / theirs
        return ratios

    def start_of_run(self, work: Workload, seed: int, folder: Path) -> float:
        (folder / "job.toml").write_text(work.job(seed=seed))
        line, launched = [str(self.coord), "run", "job.toml", "--device", work.device], time.time()
        done = subprocess.run(line, cwd=folder, env=os.environ | LOGGING, capture_output=True, check=True)
        return times_of(done.stderr.decode(), "the steps begin")[0] - launched

    def pair(self, slowness: int) -> Ratios:
        ratios = {}
        for length, work in self.shared.items():
            own = speeds(self.coord, work, slowness)
            show(step_s=work.batch / own["coord"], **own)
            compared = [(name, "separate") for name in ("coord", "swapped", "ddp")]
            for a, b in [*compared, ("coord", "ddp"), ("coord", "ddp_by_hand")]:
                if a in own and b in own:
                    ratios[f"{slowness} to 1, {length} steps, {a} / {b}"] = own[a] / own[b]
            if "steps_lost" in own:
                ratios[f"{slowness} to 1, {length} steps, steps that a swap costs"] = own["steps_lost"]
        return ratios

    def equal(self) -> Ratios:
        return self.pair(1)

    def unequal(self) -> Ratios:
        return self.pair(3)

    def preparing(self) -> Ratios:
        with tempfile.TemporaryDirectory() as folder:
            for number in range(60):
                noise = Image.frombytes("RGB", (12, 9), random.randbytes(324))
                noise.resize((1024, 768)).save(f"{folder}/{number}.jpg")
            head, spans = job_head(SHAPES_SD, Path(folder)), []
            jobs = {
                "encoding": "[train]\nresolution = 384",
                "generating": "[prior]\nprompt = 'a circle'\ncount = 24\n[train]",
            }
            for cores in ([0], [0, 1]):
                with running(self.coord, self.tiny.agent_options(cores), cores) as cluster:
                    for verb, more in jobs.items():
                        job = f"{head}{more}\nsteps = 1\nbatch = 2\n[cluster]\nworkers = {len(cores)}"
                        events = cluster.submit(job)["events"]
                        spans.append(times_of(events, f"finished {verb}")[0] - times_of(events, verb)[0])
        show(
            encoding_one_s=spans[0],
            encoding_two_s=spans[2],
            generating_one_s=spans[1],
            generating_two_s=spans[3],
        )
        return {f"{verb}, two workers / one": spans[at] / spans[at + 2] for at, verb in enumerate(jobs)}


def flow(coord: Path, work: Workload) -> Ratios:
    """The memory is the trainer's peak in any phase, without the servers'."""
    theirs = with_diffusers(work)
    report = submit(coord, work.job(), ["--device", work.device])
    ours, worker, name = timing_of(report, work).step(), report["workers"][0], work.flow_family
    show(diffusers_s=theirs.step(), coord_s=ours, diffusers_gib=theirs.peak_bytes / GIB)
    show(coord_gib=worker["peak_bytes"] / GIB)
    return {
        f"{name}, speed / diffusers'": theirs.step() / ours,
        f"{name}, memory / diffusers'": worker["peak_bytes"] / theirs.peak_bytes,
        f"{name}, predicted time / measured": report["plan"]["seconds_per_step"] / ours,
        f"{name}, predicted memory / measured": worker["predicted_bytes"] / worker["peak_bytes"],
    }


def repeat(title: str, comparison: Callable[[], Ratios], rounds: int) -> None:
    print(f"{title}:", flush=True)
    ratios = defaultdict(list)
    for _ in range(rounds):
        for name, ratio in comparison().items():
            ratios[name].append(ratio)
    for name, own in ratios.items():
        print(f"{name}: {statistics.median(own):.3f} ({min(own):.3f} to {max(own):.3f})", flush=True)


if __name__ == "__main__":
    anywhere, on_cores = ["small", "full", "start"], ["equal", "unequal", "preparing"]
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("coord", "model", "photos"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--only", nargs="*", choices=anywhere + on_cores + FLOW_FAMILIES)
    parser.add_argument(
        "--wide", type=Path, help="the folder of flow-matching models at their published widths"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--targets", choices=["attention", "transformer"], default="attention")
    parser.add_argument("--device", default="cpu", help="cpu, or the machine's first card")
    parser.add_argument("--batch", type=int, default=1, help="at full size")
    given = parser.parse_args()
    bench = Bench(given.coord, given.model, given.photos, given.device, given.batch, given.targets)
    for chosen in given.only or anywhere + on_cores * (given.device == "cpu") + FLOW_FAMILIES:
        if chosen in FLOW_FAMILIES:
            side, steps = (256, 5) if given.device == "cpu" else (1024, 60)
            work = replace(
                bench.full_size, model=given.wide / chosen, flow_family=chosen, targets="transformer"
            )
            repeat(
                chosen, partial(flow, given.coord, replace(work, resolution=side, steps=steps)), given.rounds
            )
        else:
            repeat(chosen, getattr(bench, chosen), given.rounds)
