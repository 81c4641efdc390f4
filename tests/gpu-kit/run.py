#!/usr/bin/env python3
"""Check coord on this machine's card, and add the results to summary.txt. See docs/gpu-checks.md.

Part 1 checks that training is right. Part 2 times it beside diffusers, and part 3 beside torch.compile.
Part 4 times the flow-matching families beside diffusers, and part 5 each kind of memory plan.
A part stops within ten minutes. Run it again to do the stages that have not passed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

KIT = Path(__file__).resolve().parents[2]
sys.path.append(str(KIT / "tests/benches"))
from cluster import libtorch_for  # noqa: E402

SUMMARY, WORK, COORD = KIT / "summary.txt", KIT / "work", KIT / "bin/coord"
MACHINE = [sys.executable, str(KIT / "tests/gpu-kit/machine.py")]
ON_CARD = [sys.executable, str(KIT / "tests/benches/on_card.py"), str(COORD)]
PART_SECONDS = 590
FAMILIES = ["sd15", "sd21", "sdxl", "sdxl-v", "inpainting"]
FLOW_FAMILIES = ["z-image", "klein", "flux1", "qwen-image", "krea2", "anima"]
RESOLUTIONS = {"sd15": 512, "sdxl": 1024}
# The summary keeps this many of each stage's last lines.
KEPT_LINES = 400


@dataclass
class Stage:
    name: str
    seconds: int
    command: list[object]


def checks(device: str) -> list[Stage]:
    """Any test that is added under `gpu::` becomes part of the kit."""
    threads = min(4, len(os.sched_getaffinity(0)))
    tests = [KIT / "bin/end_to_end", "--ignored", "--show-output", f"--test-threads={threads}"]
    return [
        Stage("the machine", 20, [*MACHINE, "describe", device]),
        Stage("coord doctor", 300, [*MACHINE, "doctor", COORD, device]),
        Stage(
            "small models", 90, [*MACHINE, "models", WORK / "references", "small", *FAMILIES, *FLOW_FAMILIES]
        ),
        Stage("families, methods, optimizers, precisions and savers", 300, [*tests, "gpu::matrix::"]),
        Stage("memory", 300, [*tests, "gpu::memory::"]),
        Stage("whole jobs", 400, [*tests, "gpu::", "--skip=gpu::matrix::", "--skip=gpu::memory::"]),
    ]


def benchmarks(device: str, precision: str, compiled: bool, small: bool) -> list[Stage]:
    size, stages = "small" if small else "full", []
    for family, resolution in RESOLUTIONS.items():
        stages.append(Stage(f"{size} {family} weights", 200, [*MACHINE, "models", WORK / size, size, family]))
        for batch in [1] if compiled else [1, 4]:
            side, steps = (64, 8) if small else (resolution, 60)
            bench = [*ON_CARD, WORK / size / family, device, precision]
            name = f"{size} {family} at {side} px, {precision}, batch {batch}{', compiled' * compiled}"
            stages.append(
                Stage(
                    name,
                    PART_SECONDS if compiled else 300,
                    [*bench, side, batch, steps, *["--compiled"] * compiled],
                )
            )
    return stages


def flow_benchmarks(device: str, precision: str, small: bool, deep: list[str]) -> list[Stage]:
    size = "small" if small else "deep" if deep else "wide"
    (side, steps), stages = (64, 8) if small else (1024, 12 if deep else 40), []
    for family in deep or FLOW_FAMILIES:
        bench = [*ON_CARD, WORK / size / family, device, precision]
        stages += [
            Stage(f"{size} {family} weights", 200, [*MACHINE, "models", WORK / size, size, family]),
            Stage(
                f"{size} {family} at {side} px, {precision}",
                400,
                [*bench, side, 1, steps, "--flow-family", family],
            ),
        ]
    return stages


def plan_benchmarks(device: str, precision: str, small: bool, deep: list[str]) -> list[Stage]:
    size, stages = "small" if small else "deep" if deep else "wide", []
    for family in deep or ["flux1"]:
        bench = [
            sys.executable,
            KIT / "tests/benches/plans.py",
            COORD,
            WORK / size / family,
            device,
            precision,
        ]
        stages += [
            Stage(f"{size} {family} weights", 200, [*MACHINE, "models", WORK / size, size, family]),
            Stage(
                f"{size} {family} under each plan, {precision}",
                PART_SECONDS,
                [*bench, 64 if small else 1024, 8],
            ),
        ]
    return stages


def environment(device: str) -> dict[str, str]:
    """The kit's own diffusers comes first. A container's driver may be outside the linker's path."""
    driver = [*filter(None, [os.getenv("LD_LIBRARY_PATH")]), "/usr/local/nvidia/lib64"]
    return os.environ | {
        "PYTHONPATH": ":".join(str(KIT / folder) for folder in ("python", "tests/benches", "tests/peers")),
        "LD_LIBRARY_PATH": ":".join(driver),
        "COORD_LIBTORCH": os.getenv("COORD_LIBTORCH") or str(libtorch_for("cpu")),
        "COORD_TEST_BIN": str(KIT / "bin"),
        "COORD_TEST_CACHE": str(WORK),
        "COORD_TEST_DEVICE": device,
        "COORD_TEST_DRIVER_PATH": ":".join(driver),
        "COORD_TEST_REPOSITORY": str(KIT),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_OFFLINE": "1",
    }


def perform(stage: Stage, seconds: float, variables: dict[str, str]) -> tuple[str, str]:
    """Returns the verdict and what the stage printed. Any servers that it started end with it."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        line = [str(word) for word in stage.command]
        process = subprocess.Popen(line, env=variables, stdout=output, stderr=output, start_new_session=True)
        try:
            verdict = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "OUT OF TIME"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return verdict, output.read()


def record(text: str) -> None:
    with SUMMARY.open("a", encoding="utf-8") as summary:
        print(text, file=summary)


def main(part: int, device: str, precision: str, small: bool, deep: list[str], patience: float) -> None:
    deadline, variables = time.monotonic() + patience * PART_SECONDS, environment(device)
    earlier = SUMMARY.read_text(encoding="utf-8") if SUMMARY.exists() else ""
    record(f"== Part {part} on {device}, coord {(KIT / 'COMMIT').read_text().strip()}, {time.strftime('%F')}")
    unfinished = 0
    others = {
        1: checks(device),
        4: flow_benchmarks(device, precision, small, deep),
        5: plan_benchmarks(device, precision, small, deep),
    }
    for stage in others.get(part) or benchmarks(device, precision, part == 3, small):
        title, started = f"{device}, {stage.name}", time.monotonic()
        if f"\npassed: {title} (" in earlier:
            print(f"passed before: {title}")
            continue
        verdict, printed = "NOT RUN", ""
        if started < deadline:
            verdict, printed = perform(stage, min(patience * stage.seconds, deadline - started), variables)
        line = f"{verdict}: {title} ({time.monotonic() - started:.0f} s)"
        print(line, flush=True)
        kept = [f"    {one}" for one in printed.splitlines() if one.strip()][-KEPT_LINES:]
        record("\n".join([line, *kept]))
        unfinished += verdict != "passed"
    print(f"The results are in {SUMMARY}.")
    if unfinished:
        raise SystemExit(
            f"{unfinished} of the stages did not pass. Running part {part} again does only those."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", type=int, choices=[1, 2, 3, 4, 5])
    parser.add_argument(
        "--device", default="nvidia:0", help="as `bin/coord doctor` names it (default: nvidia:0)"
    )
    parser.add_argument("--precision", choices=["bf16", "fp16"], default="bf16", help="for parts 2 to 5")
    parser.add_argument("--small", action="store_true", help="rehearse one of parts 2 to 5 with small models")
    parser.add_argument(
        "--deep", nargs="+", default=[], choices=FLOW_FAMILIES, help="part 4 or 5 with all of their blocks"
    )
    parser.add_argument("--patience", type=float, default=1, help="multiplies every time limit")
    main(**vars(parser.parse_args()))
