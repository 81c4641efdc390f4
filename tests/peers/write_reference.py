"""Write the values that diffusers, PEFT and PyTorch give, for trainer/tests/numerics to match.

python write_reference.py FOLDER           every small case, with its model
python write_reference.py FOLDER FAMILY    a LoRA on the model of full size in FOLDER/FAMILY
"""

import json
import sys
from pathlib import Path
from typing import Any

import random_model
import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler, DiffusionPipeline
from peer_job import (
    METHODS,
    TOKEN,
    WEIGHTED,
    Parameters,
    Settings,
    encode,
    losses,
    predict,
    trained_networks,
    vary_noise,
)
from peer_lora import load_pipeline
from peer_lycoris import Lycoris
from safetensors.torch import save_file
from torch import Tensor

SHAPES_SD = Path(__file__).resolve().parents[2] / "tests/fixtures/shapes-sd"
PROMPTS = [f"a photo of a {TOKEN} circle", "A red square, on black!"]
LONG = ", and then a green triangle" * 14
TEXT = {"text_encoder_learning_rate": 5e-4}
LOCON = {"rank": 4, "alpha": 6, "conv_rank": 2, "conv_alpha": 1}
NOISE = {
    "noise_offset": 0.05,
    "adaptive_noise_scale": -0.5,
    "multires_noise_iterations": 3,
    "multires_noise_discount": 0.4,
    "ip_noise_gamma": 0.1,
    "debiased_estimation": True,
}

# Between them they have every family, method and kind of loss.
CASES: dict[str, tuple[str, Settings]] = {
    "shapes-lora": ("shapes-sd", {"lora": {"rank": 4, "alpha": 6}, "train": TEXT}),
    "sd15-locon": (
        "sd15",
        {
            "lora": LOCON | {"plus_ratio": 4},
            "train": TEXT | {"clip_skip": 2, "max_tokens": 150},
            "loss": {"min_snr_gamma": 0.5, "noise_offset": 0.1},
        },
    ),
    "sd15-embedding": ("sd15", {"method": "embedding", "embedding": {"token": TOKEN, "vectors": 2}}),
    "sd21-lora": ("sd21", {"lora": {"rank": 4, "alpha": 4}, "train": TEXT, "loss": NOISE}),
    "sd21-full": (
        "sd21",
        {
            "method": "full",
            "train": TEXT,
            "loss": {"kind": "huber", "huber_c": 0.2, "huber_schedule": "snr", "min_snr_gamma": 0.5},
        },
    ),
    "sdxl-locon": (
        "sdxl",
        {"lora": LOCON, "train": TEXT | {"max_tokens": 225, "weighted_captions": True}, "loss": NOISE},
    ),
    "sdxl-embedding": ("sdxl", {"method": "embedding", "embedding": {"token": TOKEN, "vectors": 3}}),
    "sdxl-v-full": (
        "sdxl-v",
        {"method": "full", "loss": {"kind": "smooth_l1", "huber_c": 0.3, "huber_schedule": "constant"}},
    ),
    "inpainting-full": ("inpainting", {"method": "full", "train": TEXT}),
    "inpainting-hypernetwork": (
        "inpainting",
        {
            "method": "hypernetwork",
            "hypernetwork": {"layers": [1, 1.5, 0.5, 1], "activation": "swish", "layer_norm": True},
        },
    ),
}
WHOLE = {"targets": "all", "rank": 3, "alpha": 2, "conv_rank": 2, "conv_alpha": 3}
RATES = {"layers": [{"match": "up_blocks", "rate": 0.5}, {"match": "to_k", "rate": 2}]}
# The cases that LyCORIS trains, by their `[lora]` tables.
ADAPTERS: dict[str, Settings] = {
    "lokr": WHOLE | RATES | {"kind": "lokr", "max_norm": 0.3},
    "lokr-full": WHOLE | {"kind": "lokr", "full_matrix": True, "factor": 6, "norms": True},
    "lokr-dora": WHOLE
    | {"kind": "lokr", "rank": 1, "factor": 4, "decompose_both": True, "tucker": True, "dora": True},
    "loha": WHOLE | {"kind": "loha", "max_norm": 0.3},
    "loha-dora": WHOLE | {"kind": "loha", "tucker": True, "dora": True},
    "dora": WHOLE | RATES | {"kind": "lora", "tucker": True, "dora": True},
}
CASES |= {f"sd15-{name}": ("sd15", {"lora": lora, "train": TEXT}) for name, lora in ADAPTERS.items()}


def describe(model: Path, settings: Settings, slots: int, classes: int, steps: int) -> Settings:
    train = {
        "batch": slots,
        "steps": steps,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "max_grad_norm": 1e-3,
    }
    train |= settings.get("train", {})
    if settings.get("method") == "full":
        train |= {rate: train[rate] / 10 for rate in train if rate.endswith("learning_rate")}
    caption = PROMPTS[0] + (LONG if "max_tokens" in train else "")
    caption = f"{WEIGHTED} {caption}" if "weighted_captions" in train else caption
    samples = {"prompts": PROMPTS[:1], "negative_prompt": PROMPTS[1], "steps": 4, "guidance": 3.0}
    return {
        "model": str(model.resolve()),
        "settings": {"method": "lora", "loss": {}} | settings | {"train": train, "samples": samples},
        "captions": [caption] * slots + [PROMPTS[1]] * classes,
        "weights": [1.0] * slots + [0.5] * classes,
        "extent": [300.0, 500.0, 0.0, 7.0, 56.0, 80.0],
    }


@torch.no_grad()
def draw(pipeline: DiffusionPipeline, settings: Settings, noise: Tensor, blank: Tensor | None) -> Tensor:
    height, width = (8 * side for side in noise.shape[2:])
    (prompt, pooled), (negative, negative_pooled) = (encode(pipeline, settings, [one]) for one in PROMPTS)
    given: dict[str, Any] = {"prompt_embeds": prompt, "negative_prompt_embeds": negative}
    if pooled is not None:
        given |= {"pooled_prompt_embeds": pooled, "negative_pooled_prompt_embeds": negative_pooled}
    if blank is not None:
        whole = torch.ones(1, 1, height, width)
        given |= {"image": whole.repeat(1, 3, 1, 1), "mask_image": whole, "masked_image_latents": blank}
    config = pipeline.scheduler.config
    spacing = "trailing" if config.get("rescale_betas_zero_snr") else "leading"
    pipeline.scheduler = DDIMScheduler.from_config(config, set_alpha_to_one=False, timestep_spacing=spacing)
    drawn: Tensor = pipeline(
        **given,
        latents=noise,
        height=height,
        width=width,
        num_inference_steps=settings["samples"]["steps"],
        guidance_scale=settings["samples"]["guidance"],
        output_type="latent",
    ).images
    return drawn


def adamw(parameters: Parameters, settings: Settings) -> torch.optim.AdamW:
    train = settings["train"]

    def rate(name: str) -> float:
        own = (
            train["learning_rate"]
            if name.startswith("unet")
            else train.get("text_encoder_learning_rate", train["learning_rate"])
        )
        lora = settings.get("lora", {})
        factors = [1] + [layers["rate"] for layers in lora.get("layers", []) if layers["match"] in name]
        return float(own * factors[-1] * (lora.get("plus_ratio", 1) if name.endswith(".up") else 1))

    groups = [
        {"params": [parameter], "lr": rate(name)}
        for name, parameter in parameters.items()
        if parameter.requires_grad
    ]
    return torch.optim.AdamW(groups, weight_decay=train["weight_decay"])


def write(case: Settings, height: int, width: int, out: Path) -> None:
    torch.manual_seed(0)
    pipeline, settings, count = load_pipeline(Path(case["model"])), case["settings"], len(case["captions"])
    vae, noising = pipeline.vae, DDPMScheduler.from_config(pipeline.scheduler.config)
    lycoris = (
        Lycoris(settings["lora"], trained_networks(pipeline, settings))
        if "kind" in settings.get("lora", {})
        else None
    )
    parameters = (
        lycoris.randomized_parameters() if lycoris else METHODS[settings["method"]](pipeline, settings)
    )
    scaling = vae.config.scaling_factor
    values: dict[str, Tensor] = {}

    def keep(prefix: str = "", **tensors: Tensor) -> None:
        values.update({prefix + name: one.detach().clone().contiguous() for name, one in tensors.items()})

    pixels = F.interpolate(torch.rand(count, 3, 6, 6) * 2 - 1, (height, width), mode="bicubic").clamp(-1, 1)
    pixels = ((pixels + 1) * 127.5).round().to(torch.uint8)
    posterior = vae.encode(pixels / 127.5 - 1).latent_dist
    latents = posterior.mean * scaling
    masks = torch.rand_like(latents[:, :1]) if "kind" in settings["loss"] else torch.ones_like(latents[:, :1])
    keep(pixels=pixels.permute(0, 2, 3, 1), mean=latents, deviation=posterior.std * scaling, masks=masks)
    keep("start/", **parameters)

    beside, blank = [], None
    if pipeline.unet.config.in_channels == 9:
        holes = (F.interpolate(torch.rand(count, 1, 5, 5), (height, width)) > 0.5).float()
        left = vae.encode((pixels / 127.5 - 1) * (holes < 0.5)).latent_dist.mean * scaling
        beside = [F.interpolate(holes, latents.shape[2:]), left]
        blank = vae.encode(torch.zeros(1, 3, height, width)).latent_dist.mean * scaling
        keep(
            holes=holes, beside=torch.cat(beside, 1), blank=torch.cat([torch.ones_like(masks[:1]), blank], 1)
        )
    start = torch.randn_like(latents[:1])
    drawn = draw(pipeline, settings, start, blank)
    keep(sample_noise=start, sample_latents=drawn, sample_pixels=vae.decode(drawn / scaling).sample)

    train, optimizer, clipped = settings["train"], adamw(parameters, settings), 0
    for step in range(train["steps"]):
        drawn_noise, timesteps = torch.randn_like(latents), torch.randint(1000, (count,))
        noise, draws = vary_noise(settings["loss"], latents, drawn_noise)
        keep(f"{step}/", noise=drawn_noise, timesteps=timesteps, **draws)
        inputs = torch.cat(
            [noising.add_noise(latents, noise + draws.get("perturbation", 0), timesteps), *beside], 1
        )
        predicted = predict(pipeline, case, inputs, timesteps)
        is_epsilon = noising.config.prediction_type == "epsilon"
        target = noise if is_epsilon else noising.get_velocity(latents, noise, timesteps)
        each = losses(settings["loss"], noising, predicted - target, timesteps, masks)
        loss = each.dot(torch.tensor(case["weights"])) / train["batch"]
        optimizer.zero_grad()
        loss.backward()
        for parameter in parameters.values():
            # SDXL never reads its first text encoder's last layer.
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        if step == 0:
            keep(inputs=inputs, predicted=predicted, loss=loss)
            keep("gradient/", **{name: one.grad for name, one in parameters.items() if one.grad is not None})
        clipped += int(
            torch.nn.utils.clip_grad_norm_(parameters.values(), train["max_grad_norm"])
            > train["max_grad_norm"]
        )
        optimizer.step()
        if lycoris:
            lycoris.limit_norms()
    if lycoris:
        save_file(lycoris.file(), out.with_stem(f"{out.stem}-file"))
    assert clipped > 0, "the clip never acted, so it would go untested"
    keep("end/", **parameters)
    save_file(values, out, {"case": json.dumps(case)})


def main(folder: Path, full_size: str | None = None) -> None:
    if full_size:
        # One image, to fit in memory.
        side, steps = (256, 3) if full_size == "sdxl" else (512, 10 if full_size == "sd15" else 3)
        case = describe(folder / full_size, {"lora": {"rank": 16, "alpha": 16}, "train": TEXT}, 1, 0, steps)
        write(case, side, side, folder / f"{full_size}.safetensors")
        return
    for family in {family for family, _ in CASES.values()} - {"shapes-sd"}:
        random_model.save(family, folder / family, small=True)
    for name, (family, settings) in CASES.items():
        model, steps = (SHAPES_SD, 10) if family == "shapes-sd" else (folder / family, 3)
        # It is not square, and halves to an odd size.
        write(describe(model, settings, 2, 2, steps), 56, 80, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
