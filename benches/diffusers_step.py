"""The peer's side of compare.py: diffusers and PEFT at their best, with only the UNet in memory.

python diffusers_step.py encode|train ARGUMENTS_AS_JSON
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
from diffusers.training_utils import cast_training_params
from PIL import Image, ImageOps
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(Path(__file__).parents[1] / "tests/peers"))
from peer_lora import UNET_TARGETS, load_pipeline, lora_config


def encode(model: str, photos: str, resolution: int, cache: str, device: str) -> None:
    pipeline = load_pipeline(Path(model)).to(device)
    latents = []
    for path in sorted(Path(photos).iterdir()):
        picture = ImageOps.fit(Image.open(path).convert("RGB"), (resolution,) * 2, Image.Resampling.LANCZOS)
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None].to(device) / 127.5 - 1
        latents.append(pipeline.vae.encode(pixels).latent_dist.sample() * pipeline.vae.config.scaling_factor)
    states, _ = pipeline.encode_prompt("a photo of sks dog", device, 1, False)
    torch.save({"latents": torch.cat(latents).contiguous(), "states": states}, cache)


def train(
    model: str,
    cache: str,
    steps: int,
    rank: int,
    targets: str,
    device: str,
    shares: list[int],
    number: int,
    meeting: str,
) -> None:
    """As rank `number` of as many as there are shares of the batch."""
    on_card, batch = device != "cpu", shares[number]
    torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    cached = torch.load(cache)
    noising = DDPMScheduler.from_pretrained(model, subfolder="scheduler")
    frozen = torch.bfloat16 if on_card else torch.float32
    unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet", dtype=frozen).requires_grad_(False)
    unet.to(device).add_adapter(lora_config(rank, rank, UNET_TARGETS[targets]))
    cast_training_params(unet, torch.float32)
    parameters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    if len(shares) > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{meeting}", world_size=len(shares), rank=number)
        unet = DistributedDataParallel(unet, broadcast_buffers=False, gradient_as_bucket_view=True)

    began, ends = time.time(), []
    for _ in range(steps):
        latents = cached["latents"][torch.randint(len(cached["latents"]), (batch,))]
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (batch,), device=device)
        noisy, states = noising.add_noise(latents, noise, timesteps), cached["states"].expand(batch, -1, -1)
        with torch.autocast(device, torch.bfloat16, enabled=on_card):
            predicted = unet(noisy, timesteps, states).sample
        loss = F.mse_loss(predicted.float(), noise)
        # DDP averages the ranks, whatever their shares.
        (loss * (batch * len(shares) / sum(shares))).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.time())
    peak_bytes = torch.cuda.max_memory_reserved() if on_card else peak_resident_bytes(os.getpid())
    print(json.dumps({"began": began, "ends": ends, "peak_bytes": peak_bytes}))


if __name__ == "__main__":
    arguments = json.loads(sys.argv[2])
    if sys.argv[1] == "encode":
        encode(**arguments)
    else:
        train(**arguments)
