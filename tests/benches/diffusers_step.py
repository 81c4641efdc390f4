"""The baseline for compare.py: tuned diffusers and PEFT, with only the denoiser in memory.

python diffusers_step.py ARGUMENTS_AS_JSON
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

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


# A network, the layers to adapt, and a function that computes a random batch's loss with it.
Denoiser = tuple[Any, list[str], Callable[[Any], torch.Tensor]]


def stable_diffusion(
    model: str, targets: str, side: int, batch: int, device: str, dtype: torch.dtype
) -> Denoiser:
    noising = DDPMScheduler.from_pretrained(model, subfolder="scheduler")
    unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet", dtype=dtype)
    latents, given = torch.randn(batch, 4, side, side, device=device), conditioning(unet, batch, device)

    def loss(network: Any) -> torch.Tensor:
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (batch,), device=device)
        predicted = network(noising.add_noise(latents, noise, timesteps), timesteps, **given).sample
        return F.mse_loss(predicted.float(), noise)

    return unet, UNET_TARGETS[targets], loss


def flow_matching(
    model: str, family: str, side: int, batch: int, device: str, dtype: torch.dtype
) -> Denoiser:
    """Krea 2's pipeline pads a prompt to 512 tokens. Here it does not, so both sides do equal work."""
    import diffusers
    from flow_lora import LoraLoader
    from flow_peer import errors
    from random_flow_model import CLASSES

    kind = getattr(diffusers, CLASSES[family][1])
    transformer = kind.from_pretrained(model, subfolder="transformer", dtype=dtype, device_map=device)
    config, tokens = transformer.config, 512 if family in ("klein", "flux1", "anima") else 12
    keys = {
        "z-image": ["cap_feat_dim"],
        "krea2": ["num_text_layers", "text_hidden_dim"],
        "anima": ["text_embed_dim"],
    }
    shapes = {"states": [tokens, *(config[key] for key in keys.get(family, ["joint_attention_dim"]))]}
    shapes["pooled"] = [config.get("pooled_projection_dim", 1)]
    text = {name: torch.randn(batch, *shape, device=device, dtype=dtype) for name, shape in shapes.items()}
    latents = torch.randn(batch, 32 if family == "klein" else 16, side, side, device=device)

    def loss(network: Any) -> torch.Tensor:
        sigmas = torch.rand(batch, device=device)
        return errors(family, network, latents, torch.randn_like(latents), sigmas, text).square().mean()

    return (
        transformer,
        [path for paths in LoraLoader(family, transformer).layers().values() for path in paths],
        loss,
    )


def train(
    model: str,
    resolution: int,
    steps: int,
    rank: int,
    targets: str,
    flow_family: str,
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
    frozen, load = DTYPES[precision], flow_matching if flow_family else stable_diffusion
    network, layers, loss_of = load(model, flow_family or targets, resolution // 8, batch, device, frozen)
    network.requires_grad_(False).to(device).add_adapter(lora_config(rank, rank, layers))
    cast_training_params(network, torch.float32)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=precision == "fp16")
    if len(shares) > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        backend = "nccl" if on_card else "gloo"
        torch.distributed.init_process_group(
            backend, f"file://{rendezvous}", world_size=len(shares), rank=number
        )
        network = DistributedDataParallel(network, broadcast_buffers=False, gradient_as_bucket_view=True)
    if compiled:
        network = torch.compile(network, mode="reduce-overhead")

    began, ends = time.time(), []
    for _ in range(steps):
        with torch.autocast(device, frozen, enabled=precision != "fp32"):
            loss = loss_of(network)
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
