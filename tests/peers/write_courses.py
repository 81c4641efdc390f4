"""Write where fifty steps of each optimizer, schedule and sampler lead, for the trainer's tests.

python write_courses.py OUT.safetensors
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
from bitsandbytes.optim import AdamW8bit
from diffusers.optimization import get_scheduler
from lion_pytorch import Lion
from prodigyopt import Prodigy
from safetensors.torch import save_file
from torch import Tensor
from transformers import Adafactor

STEPS, DECAY = 50, 0.1
Values = Iterator[tuple[str, Tensor]]

PRODIGY = {"lr": 1.0, "decouple": True, "use_bias_correction": True, "safeguard_warmup": True}
OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], dict[str, Any], int]] = {
    "adamw": (torch.optim.AdamW, {"lr": 1e-2}, 80),
    "adamw8bit": (AdamW8bit, {"lr": 1e-2, "min_8bit_size": 0}, 80),
    "adafactor": (Adafactor, {"lr": 1e-2, "scale_parameter": False, "relative_step": False}, 80),
    "lion": (Lion, {"lr": 1e-2}, 80),
    "prodigy": (Prodigy, PRODIGY, 80),
    "prodigy-sampled": (Prodigy, PRODIGY | {"slice_p": 11}, 17_000),
}


def optimizers() -> Values:
    for name, (kind, options, rows) in OPTIMIZERS.items():
        tensors = [
            torch.nn.Parameter(0.02 * torch.randn(shape)) for shape in [(rows, 64), (64,), (8, 6, 3, 3)]
        ]
        aims = [torch.randn_like(tensor) for tensor in tensors]
        yield from ((f"{name}/start/{at}", tensor.detach().clone()) for at, tensor in enumerate(tensors))
        yield from ((f"{name}/aim/{at}", aim) for at, aim in enumerate(aims))
        if kind is Prodigy:
            # Its first steps are near the rounding of fp32, and all later ones are found from them.
            tensors = [torch.nn.Parameter(tensor.double()) for tensor in tensors]
        optimizer = kind(tensors, weight_decay=DECAY, **options)
        for step in range(1, STEPS + 1):
            for tensor, aim in zip(tensors, aims, strict=True):
                tensor.grad = tensor.detach() - aim + (aim * step).sin()
            optimizer.step()
        yield from ((f"{name}/end/{at}", tensor.detach().float()) for at, tensor in enumerate(tensors))


def schedules() -> Values:
    for name in ("constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial"):
        optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1e-3), []
        schedule = get_scheduler(
            name, optimizer, num_warmup_steps=7, num_training_steps=STEPS, num_cycles=3, power=2
        )
        for _ in range(STEPS):
            rates.append(schedule.get_last_lr()[0])
            optimizer.step()
            schedule.step()
        yield name, torch.tensor(rates, dtype=torch.float64)


def samplers() -> Values:
    generator = torch.Generator().manual_seed(1)
    yield "noise", torch.stack([torch.randn(1, 4, 6, 6, generator=generator) for _ in range(STEPS + 1)])
    kinds = {
        "ddim": diffusers.DDIMScheduler,
        "euler": diffusers.EulerDiscreteScheduler,
        "euler_a": diffusers.EulerAncestralDiscreteScheduler,
        "dpm++2m": diffusers.DPMSolverMultistepScheduler,
    }
    common = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
    for name, kind in kinds.items():
        for prediction, zero_snr in (("epsilon", False), ("v_prediction", False), ("v_prediction", True)):
            own = {"prediction_type": prediction, "rescale_betas_zero_snr": zero_snr}
            own["timestep_spacing"] = "leading" if name == "ddim" and not zero_snr else "trailing"
            sampler = kind(
                **common,
                **own,
                **({"clip_sample": False, "set_alpha_to_one": False} if name == "ddim" else {}),
            )
            sampler.set_timesteps(STEPS)
            latents = torch.randn(1, 4, 6, 6, generator=generator.manual_seed(1)) * sampler.init_noise_sigma
            for timestep in sampler.timesteps:
                answer = (sampler.scale_model_input(latents, timestep) * (0.5 + timestep / 2000)).tanh()
                latents = sampler.step(answer, timestep, latents, generator=generator).prev_sample
            yield f"{name}/{prediction}/{str(zero_snr).lower()}", latents


if __name__ == "__main__":
    torch.manual_seed(0)
    save_file({**dict(optimizers()), **dict(schedules()), **dict(samplers())}, sys.argv[1])
