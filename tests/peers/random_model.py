"""Save a pipeline of one family with seeded random fp16 weights, which draws noise.

At its published size it costs the real model's arithmetic and memory. A small one has the same structure.

    python random_model.py sd15|sd21|sdxl|sdxl-v|inpainting OUT_DIR
"""

import json
import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
from clip_vocabulary import clip_tokenizer
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

Configs = dict[str, dict[str, Any]]

SD15 = Path(__file__).parents[2] / "tests/fixtures/sd15-configs"


def text(width: int, layers: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    return sizes | {"num_hidden_layers": layers, "num_attention_heads": width // 64} | more


def levels(widths: list[int], attends: list[bool], **more: Any) -> dict[str, Any]:
    kinds = ["CrossAttn" if has else "" for has in attends]
    return more | {
        "block_out_channels": widths,
        "down_block_types": [f"{kind}DownBlock2D" for kind in kinds],
        "up_block_types": [f"{kind}UpBlock2D" for kind in reversed(kinds)],
    }


def configs(family: str, small: bool) -> Configs:
    """SD 1.5's, with what the family changes."""
    own = {path.parent.name: json.loads(path.read_text()) for path in SD15.glob("*/*.json")}
    unet, noise = own["unet"], own["scheduler"]
    # transformers takes an id of 2 to mean the highest token, which an embedding's would then be.
    own["text_encoder"] |= {"eos_token_id": 49407} | (text(64, 3) if small else {})
    if small:
        own["vae"] |= {"block_out_channels": [32, 32, 64, 64], "layers_per_block": 1}
        unet |= levels([64, 64, 128], [True, True, False], cross_attention_dim=64)
    if family == "inpainting":
        unet["in_channels"] = 9
    if family == "sd21":
        own["text_encoder"] |= text(64 if small else 1024, 23, hidden_act="gelu")
        unet |= {"cross_attention_dim": own["text_encoder"]["hidden_size"], "sample_size": 96}
    if family.startswith("sdxl"):
        width, layers, features = (128, 4, 8) if small else (1280, 32, 256)
        own["text_encoder_2"] = own["text_encoder"] | text(width, layers, hidden_act="gelu")
        own["vae"]["scaling_factor"] = 0.13025
        unet |= levels(
            [64, 64, 128] if small else [320, 640, 1280],
            [False, True, True],
            transformer_layers_per_block=[1, 1, 2] if small else [1, 2, 10],
            cross_attention_dim=own["text_encoder"]["hidden_size"] + width,
            addition_embed_type="text_time",
            addition_time_embed_dim=features,
            projection_class_embeddings_input_dim=6 * features + width,
            sample_size=128,
        )
    if family not in ("sd15", "inpainting"):
        unet |= {
            "use_linear_projection": True,
            "attention_head_dim": [w // 64 for w in unet["block_out_channels"]],
        }
    if family in ("sd21", "sdxl-v"):
        noise |= {"prediction_type": "v_prediction", "rescale_betas_zero_snr": family == "sdxl-v"}
    return own


def save(family: str, out: Path, small: bool) -> None:
    torch.manual_seed(0)
    own = configs(family, small)
    parts = {
        "vae": diffusers.AutoencoderKL.from_config(own["vae"]).half(),
        "text_encoder": CLIPTextModel(CLIPTextConfig(**own["text_encoder"])).half(),
        "unet": diffusers.UNet2DConditionModel.from_config(own["unet"]).half(),
    }
    if "text_encoder_2" in own:
        parts["text_encoder_2"] = CLIPTextModelWithProjection(CLIPTextConfig(**own["text_encoder_2"])).half()
    if small:
        # Norms all start alike, and so could be confused unnoticed.
        for vector in (p for network in parts.values() for p in network.parameters() if p.dim() == 1):
            vector.data += 0.1 * torch.randn_like(vector)
    parts["scheduler"] = diffusers.DDIMScheduler.from_config(own["scheduler"])
    parts["tokenizer"] = clip_tokenizer("!" if family == "sd21" else "<|endoftext|>")
    if "text_encoder_2" in own:
        pipeline = diffusers.StableDiffusionXLPipeline(**parts, tokenizer_2=clip_tokenizer("!"))
    else:
        kind = getattr(diffusers, f"StableDiffusion{'Inpaint' if family == 'inpainting' else ''}Pipeline")
        pipeline = kind(**parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False)
    pipeline.save_pretrained(out, max_shard_size="3GB")


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]), small=False)
