"""The baseline for compare.py: tuned diffusers and PEFT, with only the UNet in memory.

python diffusers_step.py ARGUMENTS_AS_JSON
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from cluster import peak_resident_bytes
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import cast_training_params
from torch.nn.parallel import DistributedDataParallel

sys.path.append(str(Path(__file__).parents[2] / "tests/peers"))
from peer_lora import UNET_TARGETS, lora_config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def conditioning(unet: UNet2DConditionModel, batch: int, device: str) -> dict[str, object]:
    """Random values in place of a cached prompt's, since they do not change the time."""
    config = unet.config
    given: dict[str, object] = {
        "encoder_hidden_states": torch.randn(batch, 77, config.cross_attention_dim, device=device)
    }
    if config.addition_embed_type == "text_time":
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        sizes = {"text_embeds": pooled, "time_ids": 6}
        given["added_cond_kwargs"] = {key: torch.rand(batch, n, device=device) for key, n in sizes.items()}
    return given


def train(
    model: str,
    resolution: int,
    steps: int,
    rank: int,
    targets: str,
    device: str,
    precision: str,
    compiled: bool,
    shares: list[int],
    number: int,
    rendezvous: str,
) -> None:
    """Trains as rank `number`. `shares` holds each rank's batch size."""
    on_card, batch = device != "cpu", shares[number]
    torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    if on_card:
        torch.cuda.set_device(number)
    noising = DDPMScheduler.from_pretrained(model, subfolder="scheduler")
    frozen = DTYPES[precision]
    unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet", dtype=frozen).requires_grad_(False)
    unet.to(device).add_adapter(lora_config(rank, rank, UNET_TARGETS[targets]))
    cast_training_params(unet, torch.float32)
    parameters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    latents = torch.randn(batch, 4, resolution // 8, resolution // 8, device=device)
    given = conditioning(unet, batch, device)
    if len(shares) > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        backend = "nccl" if on_card else "gloo"
        torch.distributed.init_process_group(
            backend, f"file://{rendezvous}", world_size=len(shares), rank=number
        )
        unet = DistributedDataParallel(unet, broadcast_buffers=False, gradient_as_bucket_view=True)
    if compiled:
        unet = torch.compile(unet, mode="reduce-overhead")

    began, ends = time.time(), []
    for _ in range(steps):
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (batch,), device=device)
        with torch.autocast(device, frozen, enabled=precision != "fp32"):
            predicted = unet(noising.add_noise(latents, noise, timesteps), timesteps, **given).sample
        loss = F.mse_loss(predicted.float(), noise)
        # DDP averages the ranks, whatever their shares.
        scaler.scale(loss * (batch * len(shares) / sum(shares))).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()
        ends.append(time.time())
    peak_bytes = torch.cuda.max_memory_reserved() if on_card else peak_resident_bytes(os.getpid())
    print(json.dumps({"began": began, "ends": ends, "peak_bytes": peak_bytes}))


if __name__ == "__main__":
    train(**json.loads(sys.argv[1]))
