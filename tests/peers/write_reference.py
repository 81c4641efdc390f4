"""Write the values that diffusers, PEFT and PyTorch give, for trainer/tests/parity.rs to match.

python write_reference.py MODEL OUT.safetensors [--full-size]
"""

import argparse
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from diffusers import DDIMScheduler, DDPMScheduler
from peer_lora import TEXT_TARGETS, UNET_TARGETS, all_kohya_tensors, load_pipeline, lora_config
from safetensors.torch import save_file

PROMPTS = ["a photo of a sks circle", "A red square, on black!"]
STEPS = 10
RATES = (1e-3, 5e-4)
WEIGHT_DECAY, MAX_NORM, PRIOR_WEIGHT = 0.1, 0.02, 0.5
SAMPLE_STEPS, GUIDANCE = 4, 3.0


def main(model: Path, out: Path, full_size: bool) -> None:
    # The small case is not square and halves to an odd size; the full one has one picture, to fit in memory.
    rank, alpha, height, width, slots, classes = (
        (16, 16, 512, 512, 1, 0) if full_size else (4, 6, 56, 80, 2, 2)
    )
    torch.manual_seed(0)
    pipeline = load_pipeline(model)
    unet, vae, text_encoder = pipeline.unet, pipeline.vae, pipeline.text_encoder
    noising = DDPMScheduler.from_config(pipeline.scheduler.config)
    pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, set_alpha_to_one=False)
    unet.add_adapter(lora_config(rank, alpha, UNET_TARGETS["transformer"]))
    text_encoder.add_adapter(lora_config(rank, alpha, TEXT_TARGETS["transformer"]))
    groups = all_kohya_tensors(pipeline)
    parameters = groups[0] | groups[1]
    for name, parameter in parameters.items():
        if "lora_up" in name:
            # From zero, every gradient of lora_down would be zero too.
            torch.nn.init.normal_(parameter, std=0.02)

    values: dict[str, torch.Tensor] = {}

    def keep(name: str, tensor: torch.Tensor) -> None:
        values[name] = tensor.detach().clone().contiguous()

    def keep_parameters(prefix: str) -> None:
        for name, parameter in parameters.items():
            keep(f"{prefix}/{name}", parameter)

    count = slots + classes
    pixels = F.interpolate(torch.rand(count, 3, 6, 6) * 2 - 1, (height, width), mode="bicubic").clamp(-1, 1)
    pixels = ((pixels + 1) * 127.5).round().to(torch.uint8)
    posterior = vae.encode(pixels / 127.5 - 1).latent_dist
    latents = posterior.mean * vae.config.scaling_factor
    keep("pixels", pixels.permute(0, 2, 3, 1))
    keep("mean", latents)
    keep("deviation", posterior.std * vae.config.scaling_factor)
    keep_parameters("start")

    captions = [PROMPTS[0]] * slots + [PROMPTS[1]] * classes
    ids = pipeline.tokenizer(captions, padding="max_length", return_tensors="pt").input_ids
    keep("ids", ids)
    start = torch.randn_like(latents[:1])
    drawn = pipeline(
        PROMPTS[0],
        negative_prompt=PROMPTS[1],
        latents=start,
        height=height,
        width=width,
        num_inference_steps=SAMPLE_STEPS,
        guidance_scale=GUIDANCE,
        output_type="latent",
    ).images
    keep("sample_noise", start)
    keep("sample_latents", drawn)
    keep("sample_pixels", vae.decode(drawn / vae.config.scaling_factor).sample)

    optimizer = torch.optim.AdamW(
        [{"params": list(group.values()), "lr": rate} for group, rate in zip(groups, RATES, strict=True)],
        weight_decay=WEIGHT_DECAY,
    )
    clipped = 0
    for step in range(STEPS):
        noise, timesteps = torch.randn_like(latents), torch.randint(1000, (count,))
        states = text_encoder(ids)[0]
        predicted = unet(noising.add_noise(latents, noise, timesteps), timesteps, states).sample
        loss = F.mse_loss(predicted[:slots], noise[:slots])
        if classes:
            loss = loss + PRIOR_WEIGHT * F.mse_loss(predicted[slots:], noise[slots:])
        optimizer.zero_grad()
        loss.backward()
        keep(f"noise/{step}", noise)
        keep(f"timesteps/{step}", timesteps)
        if step == 0:
            keep("states", states)
            keep("predicted", predicted)
            keep("loss", loss)
            for name, parameter in parameters.items():
                assert parameter.grad is not None
                keep(f"gradient/{name}", parameter.grad)
        clipped += int(torch.nn.utils.clip_grad_norm_(parameters.values(), MAX_NORM) > MAX_NORM)
        optimizer.step()
    assert clipped > 0, "the clip never acted, so it would go untested"
    keep_parameters("end")

    train = {
        "batch": slots,
        "steps": STEPS,
        "learning_rate": RATES[0],
        "text_encoder_learning_rate": RATES[1],
        "weight_decay": WEIGHT_DECAY,
        "max_grad_norm": MAX_NORM,
    }
    samples = {
        "prompts": PROMPTS[:1],
        "negative_prompt": PROMPTS[1],
        "steps": SAMPLE_STEPS,
        "guidance": GUIDANCE,
    }
    case = {
        "settings": {"lora": {"rank": rank, "alpha": alpha}, "train": train, "samples": samples},
        "captions": captions,
        "weights": [1.0] * slots + [PRIOR_WEIGHT] * classes,
    }
    save_file(values, out, {"case": json.dumps(case)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--full-size", action="store_true")
    main(**vars(parser.parse_args()))
