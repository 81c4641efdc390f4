"""Count the operations that diffusers with PEFT or LyCORIS dispatches for one step in bf16.

As the stand-in card does, it leaves out views and allocations, which launch no kernel.

    python write_operations.py MODEL OUT.json
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DConditionModel
from diffusers.training_utils import cast_training_params
from peer_lora import UNET_TARGETS, lora_config
from peer_lycoris import Lycoris
from torch.utils._python_dispatch import TorchDispatchMode

FREE = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "lift_fresh",
    "_record_function",
    "scalar_tensor",
    "_local_scalar_dense",
)
ADAPTERS: dict[str, dict[str, Any]] = {
    "lokr": {"kind": "lokr"},
    "loha": {"kind": "loha"},
    "dora": {"dora": True},
}


class Counter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (func.is_view or func.__name__.startswith(FREE))
        return func(*args, **(kwargs or {}))


def count(model: Path, name: str) -> int:
    """The step of tests/benches/diffusers_step.py, with the batched kernels that PyTorch picks on a card."""
    noising = DDPMScheduler.from_pretrained(model, subfolder="scheduler")
    unet = UNet2DConditionModel.from_pretrained(model, subfolder="unet", dtype=torch.bfloat16)
    unet.requires_grad_(False)
    if name in ADAPTERS:
        parameters = list(
            Lycoris({"rank": 8, "alpha": 8} | ADAPTERS[name], {"unet": unet}).network.parameters()
        )
    else:
        unet.add_adapter(lora_config(8, 8, UNET_TARGETS[name]))
        cast_training_params(unet, torch.float32)
        parameters = [parameter for parameter in unet.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    latents, states = torch.randn(1, 4, 8, 8), torch.randn(1, 77, unet.config.cross_attention_dim)

    def step() -> None:
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (1,))
        with torch.autocast("cpu", torch.bfloat16):
            predicted = unet(noising.add_noise(latents, noise, timesteps), timesteps, states).sample
        F.mse_loss(predicted.float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    step()
    with Counter() as counter:
        step()
    return counter.count


if __name__ == "__main__":
    counts = {name: count(Path(sys.argv[1]), name) for name in [*UNET_TARGETS, *ADAPTERS]}
    Path(sys.argv[2]).write_text(json.dumps(counts))
