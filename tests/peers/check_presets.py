"""Count the presets of kohya's GUI that import, plan and run with their training unchanged.

    python check_presets.py COORD REFERENCES PRESETS

PRESETS is the `presets` folder of bmaltais/kohya_ss. A preset counts if its import lists nothing as not
carried over, and the job then plans at its own size and trains two steps at 64 pixels. The model is a small
random one of the preset's family, and the images are the demo's.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tomlkit

IMAGES = Path(__file__).resolve().parents[2] / "docs/examples/demo/images"
ON_CPU = ("--device", "cpu", "--threads", "1")
NEEDED = 32


class Refused(Exception):
    pass


def check(coord: Path, references: Path, preset: Path, folder: Path) -> None:
    def run(*arguments: str | Path) -> str:
        done = subprocess.run([coord, *arguments], cwd=folder, capture_output=True, text=True)
        if done.returncode or "It cannot start" in done.stdout:
            raise Refused(f"{arguments[0]} failed: {done.stdout[-300:]}{done.stderr[-300:]}")
        return done.stdout

    def run_job(command: str, job: dict[str, Any]) -> None:
        (folder / "job.toml").write_text(tomlkit.dumps(job))
        run(command, "job.toml", *ON_CPU)

    fields = json.loads(preset.read_text(encoding="utf-8"))
    is_xl = fields.get("sdxl") or fields.get("sdxl_checkbox")
    base = references / ("flux1" if fields.get("flux1_checkbox") else "sdxl" if is_xl else "sd15")
    shutil.copytree(IMAGES, folder / "images/1_sks circle")
    for image in (folder / "images/1_sks circle").iterdir():
        image.with_suffix(".txt").write_text("sks, circle, blue, yellow")

    text = run("import", preset, "--out", "-")
    job: dict[str, Any] = tomlkit.parse(text).unwrap()
    has_start = "start" in job["model"]
    job["name"], job["model"], job["data"][0]["images"] = "job", {"base": str(base)}, "images"
    short = job | {"train": {key: value for key, value in job["train"].items() if key != "epochs"}}
    short["train"] |= {"steps": 2, "resolution": 64, "batch": 2}
    short.pop("samples", None)
    if "buckets" in job:
        short["buckets"] = job["buckets"] | {"min": 32, "max": 128}
    if has_start:
        run_job("run", short | {"name": "start"})
        job["model"]["start"] = "out/start/start.safetensors"
    run_job("plan", job)
    run_job("run", short)

    lost = text.partition("# Not carried over:\n")[2].partition("# To check:")[0].partition("\n\n")[0]
    if lost:
        raise Refused("not carried over: " + "; ".join(line.lstrip("# ") for line in lost.splitlines()))


def main(coord: Path, references: Path, presets: Path) -> None:
    files, unchanged = sorted([*presets.glob("lora/*.json"), *presets.glob("finetune/*.json")]), 0
    for preset in files:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(coord, references, preset, Path(folder))
                unchanged += 1
                print(f"unchanged: {preset.stem}", flush=True)
            except Refused as cause:
                print(f"changed:   {preset.stem}: {cause}", flush=True)
    print(f"{unchanged} of {len(files)} presets keep their training")
    sys.exit(unchanged < NEEDED)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
