"""A LoRA step of SD 1.5 at 512 px on the CPU: `coord submit` beside diffusers, turn and turn about."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster import GIB, job_head, submit

# Up to 20 steps, a report's seconds_per_step is their plain mean, as the peer's is.
STEPS = 5


def peer(*arguments: object) -> str:
    script = Path(__file__).with_name("diffusers_step.py")
    return subprocess.check_output([sys.executable, script, *map(str, arguments)], text=True)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main(coord: Path, model: Path, photos: Path, rounds: int, targets: str) -> None:
    job = job_head(model, photos) + f"[lora]\nrank = 16\ntargets = '{targets}'\n"
    job += f"[train]\nsteps = {STEPS}\nbatch = 1\nresolution = 512\nprecision = 'fp32'\n"
    times, memories = [], []
    with tempfile.NamedTemporaryFile() as cache:
        peer("encode", model, photos, cache.name)
        for number in range(1, rounds + 1):
            theirs = json.loads(peer("train", model, cache.name, STEPS, targets))
            ours = submit(coord, job, ["--device", "cpu"])
            our_bytes = ours["workers"][0]["peak_bytes"] + ours["servers_bytes"]
            times.append(ours["seconds_per_step"] / theirs["seconds_per_step"])
            memories.append(our_bytes / theirs["peak_bytes"])
            print(
                f"round {number}: coord {ours['seconds_per_step']:.2f} s a step, {our_bytes / GIB:.2f} GiB; "
                f"diffusers {theirs['seconds_per_step']:.2f} s, {theirs['peak_bytes'] / GIB:.2f} GiB",
                flush=True,
            )
    print(f"coord / diffusers: time {spread(times)}, memory {spread(memories)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coord", "model", "photos"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--targets", choices=["attention", "transformer"], default="attention")
    main(**vars(parser.parse_args()))
