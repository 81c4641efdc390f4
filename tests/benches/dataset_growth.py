"""Time and memory as a dataset grows, and what submitting it a second time costs."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cluster import job_head, running
from PIL import Image

SHAPES_SD = Path(__file__).parents[2] / "tests/fixtures/shapes-sd"


def measure(coord: Path, count: int) -> None:
    with running(coord, ["--device", "cpu"]) as cluster, tempfile.TemporaryDirectory() as name:
        for number in range(count):
            noise = Image.frombytes("RGB", (12, 9), random.randbytes(324))
            noise.resize((320, 240)).save(f"{name}/{number}.jpg")
            Path(f"{name}/{number}.txt").write_text(f"an image, number {number}")
        (cluster.folder / "job.toml").write_text(job_head(SHAPES_SD, Path(name)) + "[train]\nsteps = 2")
        for turn in ("first", "second"):
            line = [str(coord.resolve()), "submit", "job.toml", "--token-file", "server/admin.token"]
            blobs = cluster.folder / "server/blobs"
            before, started = {path.stat().st_ino for path in blobs.iterdir()}, time.monotonic()
            _, status, usage = os.wait4(
                subprocess.Popen(line, cwd=cluster.folder, stderr=subprocess.DEVNULL).pid, 0
            )
            seconds, new = (
                time.monotonic() - started,
                {path.stat().st_ino for path in blobs.iterdir()} - before,
            )
            assert status == 0
            trainer = json.loads(cluster.ask("status", "job", "--json"))["workers"][0]["peak_bytes"]
            print(
                f"{count} images, {turn} time: {seconds:.1f} s, {len(new)} new blobs, "
                f"{'some' if 'encoding' in cluster.ask('logs', 'job') else 'none'} encoded; "
                f"MiB: command line {usage.ru_maxrss >> 10}, servers {cluster.peak_bytes() >> 20}, "
                f"trainer {trainer >> 20}",
                flush=True,
            )


if __name__ == "__main__":
    for images in (1000, 10_000):
        measure(Path(sys.argv[1]), images)
