"""A LoRA step of SD 1.5 at 512 px: `coord submit` beside diffusers, turn and turn about."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster import GIB, job_head, submit

# A report's seconds_per_step is the plain mean of up to 20 steps, and then follows the latest 20.
# A card runs long enough for its warm-up to be forgotten.
CPU_STEPS, CARD_STEPS, TIMED_STEPS = 5, 150, 40


def peer(action: str, **arguments: object) -> str:
    script = Path(__file__).with_name("diffusers_step.py")
    line = [sys.executable, str(script), action, json.dumps(arguments, default=str)]
    return subprocess.check_output(line, text=True)


def spread(ratios: list[float]) -> str:
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main(coord: Path, model: Path, photos: Path, rounds: int, targets: str, device: str, batch: int) -> None:
    on_card = device != "cpu"
    steps, precision = (CARD_STEPS, "bf16") if on_card else (CPU_STEPS, "fp32")
    job = job_head(model, photos) + f"[lora]\nrank = 16\ntargets = '{targets}'\n"
    job += f"[train]\nsteps = {steps}\nbatch = {batch}\nresolution = 512\nprecision = '{precision}'\n"
    times, memories = [], []
    with tempfile.NamedTemporaryFile() as cache:
        both = {"model": model, "cache": cache.name, "device": "cuda" if on_card else "cpu"}
        peer("encode", photos=photos, **both)
        for number in range(1, rounds + 1):
            timed = min(steps, TIMED_STEPS)
            theirs = json.loads(peer("train", steps=steps, timed=timed, batch=batch, targets=targets, **both))
            ours = submit(coord, job, ["--device", device])
            our_bytes = ours["workers"][0]["peak_bytes"] + (0 if on_card else ours["servers_bytes"])
            times.append(ours["seconds_per_step"] / theirs["seconds_per_step"])
            memories.append(our_bytes / theirs["peak_bytes"])
            print(
                f"round {number}: coord {ours['seconds_per_step']:.3f} s a step, {our_bytes / GIB:.2f} GiB; "
                f"diffusers {theirs['seconds_per_step']:.3f} s, {theirs['peak_bytes'] / GIB:.2f} GiB",
                flush=True,
            )
    print(f"coord / diffusers: time {spread(times)}, memory {spread(memories)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coord", "model", "photos"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--targets", choices=["attention", "transformer"], default="attention")
    parser.add_argument("--device", default="cpu", help="cpu, or the machine's first card")
    parser.add_argument("--batch", type=int, default=1)
    main(**vars(parser.parse_args()))
