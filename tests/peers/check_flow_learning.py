"""Train a LoRA with coord on two workers and one with diffusers, and compare their held-out losses.

LoRAs from fp8 and NF4 weights are compared with coord's own. All are measured on the unquantised model.

python check_flow_learning.py COORD REFERENCES FAMILY...
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import flow_peer
import numpy as np
import torch
from flow_lora import LoraLoader
from peer_lora import lora_config
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor

PHOTOS = sorted((Path(__file__).parents[2] / "docs/examples/demo/images").glob("*.png"))
TRAINED, HELD_OUT = PHOTOS[:-3], PHOTOS[-3:]
PROMPT, RANK, STEPS, BATCH, RATE, SHIFT = "a photo of a sks circle", 8, 80, 4, 3e-3, 2
JOB = f"""
data = [{{images = "images", prompt = "{PROMPT}"}}]
lora.rank = {RANK}
loss.shift = {SHIFT}
cluster.workers = 2
[train]
steps = {STEPS}
batch = {BATCH}
learning_rate = {RATE}
resolution = 64
"""


class Peer:
    def __init__(self, family: str, model: Path) -> None:
        self.family, self.pipeline = family, flow_peer.load(family, model)
        self.lora = LoraLoader(family, self.pipeline.transformer)
        self.text = flow_peer.encode_text(family, self.pipeline, PROMPT)
        if "mask" in self.text:
            self.text = {"states": self.text["states"][self.text["mask"]][None]}

    def encode(self, photos: list[Path]) -> tuple[Tensor, Tensor]:
        pixels = torch.tensor(np.stack([np.asarray(Image.open(photo).convert("RGB")) for photo in photos]))
        return flow_peer.encode_images(self.family, self.pipeline, pixels.permute(0, 3, 1, 2) / 127.5 - 1)

    def loss(self, mean: Tensor, deviation: Tensor, sigmas: Tensor) -> Any:
        text = {name: torch.cat([one] * len(mean)) for name, one in self.text.items()}
        latents, noise = mean + deviation * torch.randn_like(mean), torch.randn_like(mean)
        return (
            flow_peer.errors(self.family, self.pipeline.transformer, latents, noise, sigmas, text)
            .square()
            .mean()
        )

    @torch.no_grad()
    def held_out_loss(self) -> float:
        torch.manual_seed(0)
        latents, levels = self.encode(HELD_OUT), torch.linspace(0.1, 0.9, 9)
        return float(sum(self.loss(*latents, level.repeat(len(HELD_OUT))) for level in levels) / len(levels))

    def train(self) -> None:
        torch.manual_seed(1)
        network, (mean, deviation) = self.pipeline.transformer, self.encode(TRAINED)
        network.add_adapter(
            lora_config(RANK, RANK, [path for paths in self.lora.layers().values() for path in paths])
        )
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, RATE)
        for _ in range(STEPS):
            chosen, levels = torch.randperm(len(mean))[:BATCH], torch.randn(BATCH).sigmoid()
            optimizer.zero_grad()
            self.loss(mean[chosen], deviation[chosen], SHIFT * levels / (1 + (SHIFT - 1) * levels)).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()


def train_with_coord(coord: str, model: Path, rounding: str) -> dict[str, Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "images").mkdir()
        for photo in TRAINED:
            shutil.copy(photo, Path(folder, "images"))
        Path(folder, "sks.toml").write_text(
            f"model.base = '{model.resolve()}'{JOB}frozen_weights = '{rounding}'"
        )
        devices = ["--device", "cpu", "--device", "cpu", "--threads", "1"]
        subprocess.run([coord, "run", f"{folder}/sks.toml", "--out", folder, *devices], check=True)
        return load_file(Path(folder, "sks.safetensors"))


def loss_with_coord(coord: str, family: str, model: Path, rounding: str) -> float:
    peer, lora = Peer(family, model), train_with_coord(coord, model, rounding)
    peer.lora.load(peer.pipeline, {name: one.float() for name, one in lora.items()})
    return peer.held_out_loss()


def main(coord: str, references: str, *families: str) -> None:
    shares = []
    for family in families:
        model = Path(references, family)
        peer = Peer(family, model)
        before = peer.held_out_loss()
        peer.train()
        theirs = before - peer.held_out_loss()
        assert theirs > 0.05 * before, f"{family}: diffusers learns too little for a comparison"
        ours, fp8, nf4 = (
            before - loss_with_coord(coord, family, model, kind) for kind in ("saved", "fp8", "nf4")
        )
        shares += [ours / theirs, fp8 / ours, nf4 / ours]
        print(
            f"{family}: {before:.3f} to {before - ours:.3f}, {ours / theirs:.0%} of diffusers' fall; "
            f"fp8 keeps {fp8 / ours:.1%} of it, and NF4 {nf4 / ours:.1%}",
            flush=True,
        )
    assert min(shares) >= 0.9


if __name__ == "__main__":
    main(*sys.argv[1:])
