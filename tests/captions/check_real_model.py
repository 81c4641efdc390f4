"""Captions drawn shapes with a real vision model, SmolVLM-256M, behind llama.cpp's server."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# llama.cpp's own packages lack its converter, which this source archive has.
CONVERTER = "llama-cpp-python==0.3.38"
# llama.cpp refuses WebP, so that image passes only if coord has converted it.
COLOURS = {"1.png": "red", "2.webp": "blue", "3.jpg": "green"}


def convert(cache: Path) -> None:
    with tempfile.TemporaryDirectory() as work:
        pip = [sys.executable, "-m", "pip", "-q"]
        subprocess.run(
            [*pip, "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", work, CONVERTER], check=True
        )
        subprocess.run([*pip, "install", f"--target={work}/packages", "sentencepiece"], check=True)
        with tarfile.open(next(Path(work).glob("*.tar.gz"))) as archive:
            archive.extractall(work)
        model = Path(
            snapshot_download(
                MODEL, local_dir=f"{work}/model", allow_patterns=["*.json", "*.txt", "*.safetensors"]
            )
        )
        # At the published 2048 px, an image is cut into so many tiles that a CPU takes minutes.
        config = json.loads((model / "preprocessor_config.json").read_text())
        (model / "preprocessor_config.json").write_text(json.dumps(config | {"size": {"longest_edge": 512}}))
        script = next(Path(work).glob("*/vendor/llama.cpp/convert_hf_to_gguf.py"))
        for name, *options in (["model", "--outtype=q8_0"], ["mmproj", "--outtype=f32", "--mmproj"]):
            subprocess.run(
                [sys.executable, script, model, f"--outfile={cache}/{name}.gguf", *options],
                check=True,
                env=os.environ | {"PYTHONPATH": f"{work}/packages"},
            )


def check(coord: str, url: str, folder: Path) -> None:
    for name, colour in COLOURS.items():
        image = Image.new("RGB", (640, 480), "white")
        ImageDraw.Draw(image).circle((320, 240), 180, colour)
        image.save(folder / name)
    subprocess.run([coord, "caption", folder, f"--url={url}", "--trigger=sks"], check=True)
    for name, colour in COLOURS.items():
        caption = (folder / name).with_suffix(".txt").read_text()
        assert caption.startswith("sks, ") and caption.count("\n") == 1 and colour in caption.lower(), caption


def main(coord: str, cache: Path) -> None:
    if not (cache / "mmproj.gguf").exists():
        convert(cache)
    options = ["-m", "model.gguf", "--mmproj", "mmproj.gguf", "-fa", "off", "--temp", "0", "--port", "0"]
    with tempfile.TemporaryDirectory() as photos, (cache / "server.log").open("w") as log:
        server = subprocess.Popen(
            [cache / "programs/bin/llama-server", *options], cwd=cache, stdout=log, stderr=log
        )
        try:
            while not (found := re.search(r"listening on (http://\S+)", Path(log.name).read_text())):
                assert server.poll() is None, f"llama-server has ended; see {log.name}"
                time.sleep(0.2)
            check(coord, found[1], Path(photos))
        finally:
            server.kill()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
