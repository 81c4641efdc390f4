"""The peer's side of step.py: diffusers and PEFT at their best, with only the UNet in memory.

python diffusers_step.py encode MODEL PHOTOS CACHE
python diffusers_step.py train MODEL CACHE STEPS TARGETS
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from cluster import peak_resident_bytes
from diffusers import DDPMScheduler, UNet2DConditionModel
from PIL import Image, ImageOps

sys.path.append(str(Path(__file__).parents[1] / "tests/peers"))
from peer_lora import UNET_TARGETS, load_pipeline, lora_config


def encode(model: str, photos: str, cache: str) -> None:
    pipeline = load_pipeline(Path(model))
    latents = []
    for path in sorted(Path(photos).iterdir()):
        picture = ImageOps.fit(Image.open(path).convert("RGB"), (512, 512), Image.Resampling.LANCZOS)
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 127.5 - 1
        latents.append(pipeline.vae.encode(pixels).latent_dist.sample() * pipeline.vae.config.scaling_factor)
    states, _ = pipeline.encode_prompt("a photo of sks dog", "cpu", 1, False)
    torch.save({"latents": torch.cat(latents).contiguous(), "states": states}, cache)


def train(model: str, cache: str, steps: str, targets: str) -> None:
    cached = torch.load(cache)
    noising = DDPMScheduler.from_pretrained(model, subfolder="scheduler")
    unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet", dtype=torch.float32).requires_grad_(
        False
    )
    unet.add_adapter(lora_config(16, 16, UNET_TARGETS[targets]))
    parameters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)

    started = time.perf_counter()
    for step in range(int(steps)):
        latents = cached["latents"][step % len(cached["latents"])][None]
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (1,))
        predicted = unet(noising.add_noise(latents, noise, timesteps), timesteps, cached["states"]).sample
        F.mse_loss(predicted, noise).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    seconds = (time.perf_counter() - started) / int(steps)
    print(json.dumps({"seconds_per_step": seconds, "peak_bytes": peak_resident_bytes(os.getpid())}))


if __name__ == "__main__":
    if sys.argv[1] == "encode":
        encode(*sys.argv[2:])
    else:
        train(*sys.argv[2:])
