"""Write where fifty steps of each optimizer, schedule and sampler lead, for the trainer's tests.

python write_courses.py OUT.safetensors
"""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import torch
from bitsandbytes.optim import AdamW8bit
from came_pytorch import CAME
from dadaptation import DAdaptAdam
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from lion_pytorch import Lion
from prodigyopt import Prodigy
from pytorch_optimizer import REXScheduler
from safetensors.torch import save_file
from schedulefree import AdamWScheduleFree
from torch import Tensor
from transformers import Adafactor
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

STEPS, DECAY = 50, 0.1
Values = Iterator[tuple[str, Tensor]]

# coord's defaults, where they are not the package's.
CLASSES: dict[str, tuple[Callable[..., Any], dict[str, Any]]] = {
    "adamw": (torch.optim.AdamW, {}),
    "adamw8bit": (AdamW8bit, {"min_8bit_size": 0}),
    "adafactor": (Adafactor, {"scale_parameter": False, "relative_step": False}),
    "lion": (Lion, {}),
    "prodigy": (Prodigy, {"decouple": True, "use_bias_correction": True, "safeguard_warmup": True}),
    "came": (CAME, {}),
    "dadaptadam": (DAdaptAdam, {"decouple": True}),
    "adamwschedulefree": (AdamWScheduleFree, {}),
}
BETAS = {"betas": [0.8, 0.95], "eps": 1e-2}
PLAIN = {"decouple": False, "use_bias_correction": False, "safeguard_warmup": False}
RELATIVE = {"relative_step": True, "scale_parameter": True}
# Each case's `[optimizer]` table. Its name starts with the optimizer's.
OPTIONS: dict[str, dict[str, Any]] = {name: {} for name in [*CLASSES, "prodigy-sampled"]} | {
    "adamw-betas": BETAS,
    "adamw8bit-betas": BETAS,
    "lion-betas": {"betas": [0.8, 0.95]},
    "adafactor-relative": RELATIVE,
    "adafactor-warmup": {"relative_step": True, "warmup_init": True},
    "prodigy-plain": PLAIN | {"d0": 1e-4, "d_coef": 0.5},
    "prodigy-growth": BETAS | {"growth_rate": 1.2},
    "came-betas": {"betas": [0.8, 0.95, 0.99]},
    "dadaptadam-coupled": {"decouple": False, "use_bias_correction": True, "d0": 1e-4},
    "dadaptadam-growth": BETAS | {"growth_rate": 1.2},
    "adamwschedulefree-betas": BETAS,
}
WARMUP, EMA_DECAY = 7, 0.8


def optimizers() -> Values:
    for name, options in OPTIONS.items():
        kind, defaults = CLASSES[name.split("-")[0]]
        estimates, is_sampled = kind in (Prodigy, DAdaptAdam), name.endswith("-sampled")
        shapes = [(17_000 if is_sampled else 80, 64), (64,), (8, 6, 3, 3)]
        tensors = [torch.nn.Parameter(0.02 * torch.randn(shape)) for shape in shapes]
        aims = [torch.randn_like(tensor) for tensor in tensors]
        yield from ((f"{name}/start/{at}", tensor.detach().clone()) for at, tensor in enumerate(tensors))
        yield from ((f"{name}/aim/{at}", aim) for at, aim in enumerate(aims))
        if estimates:
            # The first steps are near the rounding of fp32, and all later ones are found from them.
            tensors = [torch.nn.Parameter(tensor.double()) for tensor in tensors]
        own: dict[str, Any] = {"lr": None if "relative_step" in options else 1.0 if estimates else 1e-2}
        own |= (
            {"slice_p": 11} if is_sampled else {"warmup_steps": WARMUP} if kind is AdamWScheduleFree else {}
        )
        optimizer = kind(tensors, weight_decay=DECAY, **defaults | options | own)
        average = EMAModel(tensors, decay=EMA_DECAY)
        if kind is AdamWScheduleFree:
            optimizer.train()
        for step in range(1, STEPS + 1):
            for tensor, aim in zip(tensors, aims, strict=True):
                tensor.grad = tensor.detach() - aim + (aim * step).sin()
            optimizer.step()
            average.step(tensors)
        if kind is AdamWScheduleFree:
            optimizer.eval()
        yield from ((f"{name}/end/{at}", tensor.detach().float()) for at, tensor in enumerate(tensors))
        if name == "adamw":
            yield from ((f"{name}/ema/{at}", tensor) for at, tensor in enumerate(average.shadow_params))


def of_diffusers(name: str) -> tuple[dict[str, Any], Callable[..., Any]]:
    arguments = {"num_warmup_steps": WARMUP, "num_training_steps": STEPS, "num_cycles": 3, "power": 2}
    train = {"schedule": name, "warmup": WARMUP, "cycles": 3, "power": 2}
    return train, lambda optimizer: get_scheduler(name, optimizer, **arguments)


# The keys under `[train]`, and the scheduler that they stand for.
SCHEDULES: list[tuple[dict[str, Any], Callable[..., Any]]] = [
    *map(of_diffusers, ("constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial")),
    (
        {"schedule": "cosine", "period": 15, "min_learning_rate": 1e-4},
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=15, eta_min=1e-4),
    ),
    (
        {"schedule": "restarts", "period": 16, "min_learning_rate": 1e-4},
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 16, eta_min=1e-4),
    ),
    (
        {"schedule": "cosine", "warmup": WARMUP, "min_learning_rate": "20%"},
        lambda optimizer: get_cosine_with_min_lr_schedule_with_warmup(
            optimizer, WARMUP, STEPS, min_lr_rate=0.2
        ),
    ),
    (
        {"schedule": "rex", "rex_d": 0.5, "min_learning_rate": 1e-4},
        lambda optimizer: REXScheduler(optimizer, STEPS, max_lr=1e-3, min_lr=1e-4),
    ),
]


def schedules() -> Values:
    for number, (_, make) in enumerate(SCHEDULES):
        optimizer, rates = torch.optim.SGD([torch.zeros(1)], lr=1e-3), []
        schedule = make(optimizer)
        # REXScheduler computes the first rate, and then leaves the optimizer at `min_lr`.
        optimizer.param_groups[0]["lr"] = getattr(schedule, "last_lr", [optimizer.param_groups[0]["lr"]])[0]
        for _ in range(STEPS):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step()
        yield f"schedule/{number}", torch.tensor(rates, dtype=torch.float64)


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
    cases = {"optimizers": json.dumps(OPTIONS), "schedules": json.dumps([train for train, _ in SCHEDULES])}
    save_file({**dict(optimizers()), **dict(schedules()), **dict(samplers())}, sys.argv[1], cases)
