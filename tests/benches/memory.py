"""Compares the planner's memory prediction with the measured peak, for jobs that it has not seen run.

A prediction may not be below the peak, nor above it by more than 15% or 300 MiB.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from cluster import job_head, running, submit

MIB = 2**20
SHAPES_SD = Path(__file__).parents[2] / "tests/fixtures/shapes-sd"
SAMPLES = "\n[samples]\nprompts = ['a dog']\nsteps = 1\nat_start = false"

# Each case is a memory limit and the lines after [train]. The last two use shapes-sd.
CASES = [
    ("16GiB", "resolution = 512"),
    ("16GiB", "resolution = 512\ntext_encoder_learning_rate = 5e-5\n[lora]\nrank = 64"),
    ("16GiB", "resolution = [640, 384]\n[lora]\ntargets = 'attention'"),
    ("16GiB", "resolution = 256\nbatch = 4"),
    ("16GiB", "resolution = 384" + SAMPLES),
    ("5GiB", "resolution = 512"),
    ("3GiB", "resolution = 512"),
    ("3GiB", "resolution = 512" + SAMPLES),
    ("4GiB", "resolution = 768"),
    ("3500MiB", "resolution = 384\ntext_encoder_learning_rate = 5e-5"),
    ("3500MiB", "resolution = 256\noptimizer = 'adamw8bit'\n[lora]\nrank = 128"),
    ("2GiB", "resolution = 512\nfrozen_weights = 'int8'\ntiled_vae = true"),
    ("16GiB", "resolution = 128\nbatch = 2\n[lora]\nrank = 192"),
    ("16GiB", "resolution = 64\nbatch = 32"),
    ("16GiB", "resolution = 1024" + SAMPLES),
]


# The largest supported jobs, each with its family and method.
LARGE = [
    ("sdxl", "lora", "8GiB", "resolution = 1024"),
    ("sd15", "full", "11GiB", "optimizer = 'adamw8bit'\ntext_encoder_learning_rate = 1e-6"),
    ("sd15", "full", "6GiB", "optimizer = 'adamw8bit'\ntrained_weights = 'bf16'"),
    ("klein-4b", "lora", "6GiB", "resolution = 256"),
]

# The flow-matching families at their published widths. `least` is the smallest limit that the job accepts.
FLOW = [
    ("z-image", "lora", "16GiB", "resolution = 512"),
    ("z-image", "lora", "least", "resolution = 512" + SAMPLES),
    ("klein", "lora", "16GiB", "resolution = 256"),
    ("klein", "lora", "least", "resolution = 256\nfrozen_weights = 'int8'"),
    ("flux1", "lora", "least", "resolution = 256"),
    ("qwen-image", "lora", "16GiB", "resolution = 384\nbatch = 2" + SAMPLES),
    ("krea2", "lora", "16GiB", "resolution = 256"),
    ("krea2", "lora", "least", "resolution = 384"),
    ("anima", "lora", "16GiB", "resolution = 768"),
    ("anima", "full", "16GiB", "resolution = 512"),
]
SUITES = {"large": LARGE, "flow": FLOW}


def least_memory(coord: Path, job: str, device: str) -> str:
    """Reads it from the refusal, whose figure is rounded to a tenth of its unit."""
    with running(coord, ["--device", device, "--memory", "1MiB"]) as cluster:
        number, unit = cluster.plan(job)["obstacle"].split("it needs ")[1].split()[:2]
    return f"{float(number) * 1024 + 52 if unit == 'GiB' else float(number) + 1:.0f}MiB"


def main(coord: Path, model: Path, photos: Path, device: str, only: list[int], suite: str | None) -> None:
    bases = [model] * (len(CASES) - 2) + [SHAPES_SD] * 2
    cases = [(base, "lora", *case) for base, case in zip(bases, CASES, strict=True)]
    if suite:
        cases = [(model / family, method, limit, train) for family, method, limit, train in SUITES[suite]]
    missed = 0
    with tempfile.TemporaryDirectory() as one_photo:
        shutil.copy(min(photos.iterdir()), one_photo)
        for number in only or range(len(cases)):
            base, method, limit, train = cases[number]
            batch = "" if "batch" in train else "batch = 1\n"
            job = f"method = '{method}'\n{job_head(base, Path(one_photo))}"
            job += f"[checkpoint]\nevery = 1\n[train]\nsteps = 2\n{batch}{train}"
            limit = least_memory(coord, job, device) if limit == "least" else limit
            report = submit(coord, job, ["--device", device, "--memory", limit])
            predicted, peak = (report["workers"][0][key] / MIB for key in ("predicted_bytes", "peak_bytes"))
            holds = (
                peak <= predicted <= max(1.15 * peak, peak + 300) and "memory ran out" not in report["log"]
            )
            missed += not holds
            savers = report["log"].split(": ", 1)[1].split(";")[0]
            print(
                f"{number:2} {'ok  ' if holds else 'MISS'} predicted {predicted:5.0f} MiB, peak {peak:5.0f} "
                f"({predicted / peak - 1:+.1%}) | {base.name}, {limit}, {' '.join(train.split())} | {savers}",
                flush=True,
            )
    raise SystemExit(f"{missed} predictions missed" if missed else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("coord", "model", "photos"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", type=int, nargs="+", default=[], help="the numbers of the cases to run")
    parser.add_argument("--suite", choices=SUITES, help="MODEL is a folder with one model of each family")
    main(**vars(parser.parse_args()))
