"""Runs full-size jobs on small stand-in cards, and compares their peak memory with the planner's prediction.

The card skips the arithmetic. The jobs ask for bf16, which a real card would choose for its speed.
A prediction may not be below the peak, nor above it by more than 15%.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from cluster import job_head

MIB = 2**20
STAND_IN = Path(__file__).parents[1] / "stand-in/run"
DREAMBOOTH = "text_encoder_learning_rate = 1e-6\n"

# Each case is a model, a method, the GiB of the card and of the host, and the lines after [train].
CASES = [
    ("z-image", "lora", 6, 32, ""),
    ("klein-9b", "lora", 6, 32, ""),
    ("flux1", "lora", 6, 32, ""),
    ("qwen-image", "lora", 8, 32, "frozen_weights = 'fp8'"),
    ("sdxl", "lora", 4, 16, ""),
    ("sd15", "full", 6, 16, DREAMBOOTH + "optimizer = 'adamw8bit'\ntrained_weights = 'bf16'"),
    ("sd15", "full", 6, 16, DREAMBOOTH),
    (
        "z-image",
        "lora",
        8,
        16,
        "frozen_weights = 'nf4'\n[samples]\nprompts = ['a dog']\nsteps = 1\nat_start = false",
    ),
    ("sd15", "lora", 8, 16, "[lora]\nkind = 'lokr'\nfactor = 8\nfull_matrix = true\nconv_rank = 8"),
    ("sd15", "lora", 8, 16, "[lora]\nkind = 'loha'\nconv_rank = 8\nmax_norm = 1"),
    ("sd15", "lora", 8, 16, "[lora]\ndora = true\nconv_rank = 8"),
    ("klein-9b", "lora", 8, 32, "[lora]\nkind = 'lokr'\nfactor = 16\nfull_matrix = true"),
    ("klein-9b", "lora", 8, 32, "[lora]\nkind = 'loha'"),
    ("klein-9b", "lora", 8, 32, "[lora]\ndora = true"),
]


def training_peak(traces: Path) -> int:
    """The peak from the first backward pass on. A text encoder takes whatever room the prediction leaves."""
    peak, has_begun = 0, False
    for line in max(traces.iterdir(), key=lambda trace: trace.stat().st_size).read_text().splitlines():
        event, detail = line.split(" ", 1)
        has_begun |= "backward" in detail
        if event == "usage":
            peak = max(int(detail), peak if has_begun else 0)
    return peak


def run(coord: Path, job: str, folder: Path, card_gib: int, host_gib: int) -> tuple[dict[str, float], str]:
    """Returns the figures in MiB, and the log. The host's peak leaves out the page cache."""
    (folder / "job.toml").write_text(job)
    machine = {
        "MEMORY_MIB": card_gib << 10,
        "RAM_MIB": host_gib << 10,
        "SKIP_ARITHMETIC": 1,
        "TRACE": folder / "traces",
    }
    (folder / "traces").mkdir()
    environment = os.environ | {f"STAND_IN_{name}": str(value) for name, value in machine.items()}
    line = [str(STAND_IN), str(coord.resolve())]
    options = [str(folder / "job.toml"), "--device", "nvidia:0"]
    plan = json.loads(subprocess.check_output([*line, "plan", *options, "--json"], env=environment))
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*line, "run", *options, "--out", folder / "out"], env=environment, stderr=log, stdout=log
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit((folder / "log").read_text())
    worker = json.loads((folder / "out/report.json").read_text())["workers"][0]
    figures = {
        "predicted": worker["predicted_bytes"],
        "peak": worker["peak_bytes"],
        "training_peak": training_peak(folder / "traces"),
        "host_predicted": plan["devices"][0]["predicted_host_bytes"],
        "host_peak": usage.ru_maxrss * 1024,
    }
    savers = ", ".join(plan["devices"][0]["savers"])
    return {name: figure / MIB for name, figure in figures.items()}, savers + "\n" + (
        folder / "log"
    ).read_text()


def main(coord: Path, models: Path, photos: Path, only: list[int]) -> None:
    missed = 0
    for number in only or range(len(CASES)):
        model, method, card_gib, host_gib, train = CASES[number]
        # Quantised copies and checkpoints are gigabytes, and /tmp may be in memory.
        with tempfile.TemporaryDirectory(dir=models) as name:
            (Path(name) / "photos").mkdir()
            shutil.copy(min(photos.iterdir()), Path(name) / "photos")
            job = f"method = '{method}'\n{job_head(models / model, Path(name) / 'photos')}"
            own, log = run(
                coord,
                f"{job}[train]\nsteps = 2\nbatch = 1\nprecision = 'bf16'\n{train}",
                Path(name),
                card_gib,
                host_gib,
            )
        holds = (
            own["peak"] <= own["predicted"] <= 1.15 * own["training_peak"]
            and own["host_peak"] <= own["host_predicted"]
            and "warning" not in log
        )
        missed += not holds
        print(
            f"{number} {'ok  ' if holds else 'MISS'} {model}, {card_gib} GiB, {' '.join(train.split())}\n"
            f"  card: predicted {own['predicted']:.0f} MiB, peak {own['peak']:.0f} "
            f"({own['predicted'] / own['peak'] - 1:+.1%}), in training {own['training_peak']:.0f} "
            f"({own['predicted'] / own['training_peak'] - 1:+.1%})\n"
            f"  host: predicted {own['host_predicted']:.0f} MiB with streamed weights, "
            f"peak {own['host_peak']:.0f} without\n  {log.splitlines()[0]}",
            *(line for line in log.splitlines() if "warning" in line),
            flush=True,
        )
    raise SystemExit(f"{missed} predictions missed" if missed else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for path in ("coord", "models", "photos"):
        parser.add_argument(path, type=Path)
    parser.add_argument("--only", type=int, nargs="+", default=[], help="the numbers of the cases to run")
    main(**vars(parser.parse_args()))
