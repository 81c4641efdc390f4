"""Save a pipeline with Stable Diffusion 1.5's published sizes and seeded random fp16 weights.

It costs the real model's arithmetic and memory, and draws noise.

    python make_random_sd15.py OUT_DIR
"""

import json
import sys
from pathlib import Path

import torch
from clip_vocabulary import clip_tokenizer
from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

CONFIGS = Path(__file__).parents[2] / "models/sd15-configs"


def config(file: str) -> dict[str, object]:
    return dict(json.loads((CONFIGS / file).read_text()))


def main(out: str) -> None:
    torch.manual_seed(0)
    pipeline = StableDiffusionPipeline(
        vae=AutoencoderKL.from_config(config("vae/config.json")),
        text_encoder=CLIPTextModel(CLIPTextConfig(**config("text_encoder/config.json"))),
        tokenizer=clip_tokenizer(),
        unet=UNet2DConditionModel.from_config(config("unet/config.json")),
        scheduler=PNDMScheduler.from_config(config("scheduler/scheduler_config.json")),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.to(torch.float16).save_pretrained(out)


if __name__ == "__main__":
    main(sys.argv[1])
