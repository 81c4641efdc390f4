"""Times one job on one card under each kind of memory plan, as a ratio to the plan that saves nothing."""

import argparse
from pathlib import Path

from cluster import GIB, submit
from memory import least_memory
from on_card import PHOTOS, median_step
from workload import Workload, timing_of

ROUNDINGS = ["saved", "int8", "fp8", "nf4"]


def main(coord: Path, work: Workload) -> None:
    first, ample, exceeded = 0.0, 0, 0
    for rounding in ROUNDINGS:
        job = work.job().replace("[train]", f"[train]\nfrozen_weights = '{rounding}'")
        least = int(least_memory(coord, job, work.device).removesuffix("MiB")) << 20
        # Each limit is a fraction of the way from the least that fits to what the first job took.
        for fraction in [1, 0.6, 0.3, 0] if rounding == "saved" else [0.5, 0]:
            limit = [] if fraction == 1 else ["--memory", f"{least + int(fraction * max(ample - least, 0))}B"]
            report = submit(coord, job, ["--device", work.device, *limit])
            step, plan, worker = median_step(timing_of(report, work)), report["plan"], report["workers"][0]
            if fraction == 1:
                first, ample = step, worker["predicted_bytes"]
            exceeded += worker["peak_bytes"] > worker["predicted_bytes"] or "memory ran out" in report["log"]
            savers = ", ".join(plan["devices"][0]["savers"]) or "none"
            print(
                f"{rounding}: {step * 1e3:.1f} ms a step (predicted {plan['seconds_per_step'] * 1e3:.1f}), "
                f"{step / first:.2f} of the first; {worker['peak_bytes'] / GIB:.2f} GiB (predicted "
                f"{worker['predicted_bytes'] / GIB:.2f}); savers: {savers}",
                flush=True,
            )
    if exceeded:
        raise SystemExit(f"{exceeded} of the jobs took more memory than was predicted")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"coord": Path, "model": Path, "device": str, "precision": str}.items():
        parser.add_argument(name, type=kind)
    for name in ("resolution", "steps"):
        parser.add_argument(name, type=int)
    given = parser.parse_args()
    main(
        given.coord,
        Workload(
            given.model,
            PHOTOS,
            given.device,
            given.resolution,
            16,
            1,
            given.steps,
            "transformer",
            given.precision,
        ),
    )
