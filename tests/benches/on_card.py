"""Runs one job on one card, and compares coord with diffusers and with its own predictions."""

import argparse
import statistics
from itertools import pairwise
from pathlib import Path

from cluster import GIB, submit
from workload import Timing, Workload, timing_of, with_bare_loop, with_diffusers

PHOTOS = Path(__file__).parents[2] / "docs/examples/demo/images"


def median_step(timing: Timing) -> float:
    """Skips the first quarter of the steps, in which libraries choose and compile their kernels."""
    return statistics.median(end - start for start, end in pairwise(timing.ends[len(timing.ends) // 4 :]))


def main(coord: Path, work: Workload, compiled: bool) -> None:
    report = submit(coord, work.job(), ["--device", work.device])
    ours, plan, worker = median_step(timing_of(report, work)), report["plan"], report["workers"][0]
    savers, is_plain_sd = plan["devices"][0]["savers"], work.batch == 1 and not (compiled or work.flow_family)
    print(
        f"coord: {ours * 1e3:.1f} ms a step (predicted {plan['seconds_per_step'] * 1e3:.1f}), "
        f"{worker['peak_bytes'] / GIB:.2f} GiB (predicted {worker['predicted_bytes'] / GIB:.2f}), "
        f"savers: {', '.join(savers) or 'none'}",
        flush=True,
    )
    # The bare loop and diffusers use no savers, so they do not fit where coord needs any.
    if savers or plan["devices"][0]["micro_batch"] < work.batch:
        print("diffusers: not run, since the job does not fit this card without savers")
    else:
        if is_plain_sd:
            bare = median_step(with_bare_loop(coord, work))
            print(f"coord without its servers: {bare * 1e3:.1f} ms a step", flush=True)
        peer = with_diffusers(work, compiled=compiled)
        theirs, aim = median_step(peer), " (the aim is 2)" if is_plain_sd else ""
        print(
            f"diffusers, {'compiled' if compiled else 'eager'}: {theirs * 1e3:.1f} ms a step, "
            f"{peer.peak_bytes / GIB:.2f} GiB; coord is {theirs / ours:.2f} times as fast{aim}"
        )
    if worker["peak_bytes"] > worker["predicted_bytes"] or "memory ran out" in report["log"]:
        raise SystemExit(f"the job took more memory than was predicted\n{report['log']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"coord": Path, "model": Path, "device": str, "precision": str}.items():
        parser.add_argument(name, type=kind)
    for name in ("resolution", "batch", "steps"):
        parser.add_argument(name, type=int)
    parser.add_argument("--compiled", action="store_true")
    parser.add_argument("--flow-family", default="")
    given = parser.parse_args()
    sizes = {"resolution": given.resolution, "rank": 16, "batch": given.batch, "steps": given.steps}
    sizes |= {"flow_family": given.flow_family, "targets": "transformer"} if given.flow_family else {}
    main(
        given.coord,
        Workload(given.model, PHOTOS, given.device, on_cards=given.precision, **sizes),
        given.compiled,
    )
