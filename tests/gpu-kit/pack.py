"""Pack the GPU kit: the programs, their tests and benchmarks, and diffusers.

python pack.py BIN OUT.tar.xz
"""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests/peers"))
from clip_vocabulary import merges_file  # noqa: E402

LIMIT_BYTES = 55 << 20
SOURCES = [
    "LICENSE",
    "tests/benches/*.py",
    "docs/gpu-checks.md",
    "docs/examples/demo",
    "tests/fixtures/sd15-configs",
    "tests/fixtures/shapes-sd",
    "tests/gpu-kit",
    "tests/peers",
]
# A machine with PyTorch, transformers and PEFT has all else that diffusers needs.
PACKAGES = ["diffusers", "importlib_metadata", "zipp"]


def output_of(*command: str) -> str:
    return subprocess.check_output(command, cwd=ROOT, text=True)


def test_program() -> Path:
    """Asks cargo for the test binary's path, since its name includes a hash."""
    options = ["--release", "--locked", "--workspace", "--test", "end_to_end", "--no-run"]
    messages = map(json.loads, output_of("cargo", "test", *options, "--message-format=json").splitlines())
    return next(Path(m["executable"]) for m in messages if m.get("target", {}).get("name") == "end_to_end")


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def fill(kit: Path, programs: Path) -> None:
    for name in output_of(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", *SOURCES
    ).splitlines():
        copy(ROOT / name, kit / name)
    copy(merges_file(), kit / "tests/peers" / merges_file().name)
    for package in PACKAGES:
        for file in importlib.metadata.files(package) or []:
            if ".." not in file.parts and file.suffix != ".pyc":
                copy(Path(file.locate()), kit / "python" / file)
    names = ["coord", "coord-trainer", "examples/bare-loop", "examples/fill-card"]
    for name, path in ({name: programs / name for name in names} | {"end_to_end": test_program()}).items():
        copy(path, kit / "bin" / name)
        subprocess.run(["strip", kit / "bin" / name], check=True)
    (kit / "COMMIT").write_text(output_of("git", "describe", "--always", "--dirty"))
    (kit / "run").symlink_to("tests/gpu-kit/run.py")


def main(programs: Path, archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder, "coord-gpu-kit"), programs)
        tar: list[str | Path] = [
            "tar",
            "cJf",
            archive,
            "--owner=0",
            "--group=0",
            "-C",
            folder,
            "coord-gpu-kit",
        ]
        subprocess.run(tar, env=os.environ | {"XZ_OPT": "-3 -T0"}, check=True)
    size = archive.stat().st_size
    print(f"{archive}: {size / 2**20:.1f} MiB")
    if size >= LIMIT_BYTES:
        raise SystemExit(f"the kit must stay under {LIMIT_BYTES >> 20} MiB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
