"""Save a flow-matching pipeline with seeded random bf16 weights.

A small one has the family's structure. A wide one has the published widths and two blocks of each kind.
A deep one has the whole published transformer.

    python random_flow_model.py z-image|klein|flux1|qwen-image|krea2|anima small|wide|deep OUT_DIR
"""

import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from clip_vocabulary import clip_tokenizer
from flow_tokenizers import small_qwen, small_t5
from torch import nn

Config = dict[str, Any]

# The names of the pipeline's class and of its transformer's.
CLASSES = {
    "z-image": ("ZImagePipeline", "ZImageTransformer2DModel"),
    "klein": ("Flux2KleinPipeline", "Flux2Transformer2DModel"),
    "flux1": ("FluxPipeline", "FluxTransformer2DModel"),
    "qwen-image": ("QwenImagePipeline", "QwenImageTransformer2DModel"),
    "krea2": ("Krea2Pipeline", "Krea2Transformer2DModel"),
    "anima": ("AnimaModularPipeline", "CosmosTransformer3DModel"),
}
FAMILIES = list(CLASSES)
VOCABULARY = 512

# Where a published transformer differs from the defaults of its class.
PUBLISHED: dict[str, Config] = {
    "z-image": {"axes_lens": [1536, 512, 512]},
    "klein": {
        "num_attention_heads": 24,
        "num_layers": 5,
        "num_single_layers": 20,
        "joint_attention_dim": 7680,
        "guidance_embeds": False,
    },
    "flux1": {"guidance_embeds": True},
    "qwen-image": {},
    "krea2": {},
    "anima": {"num_attention_heads": 16, "rope_scale": [1.0, 4.0, 4.0], "extra_pos_embed_type": None},
}
SHALLOW: dict[str, Config] = {family: {"num_layers": 2} for family in FAMILIES} | {
    "z-image": {"n_layers": 2, "n_refiner_layers": 1},
    "klein": {"num_layers": 2, "num_single_layers": 2},
    "flux1": {"num_layers": 2, "num_single_layers": 2},
}
HEADS = {"num_attention_heads": 2, "attention_head_dim": 32}
NARROW: dict[str, Config] = {
    "z-image": {"dim": 96, "n_heads": 3, "n_kv_heads": 3, "axes_dims": [8, 12, 12], "cap_feat_dim": 32},
    "klein": HEADS | {"axes_dims_rope": [8] * 4, "joint_attention_dim": 96},
    "flux1": HEADS | {"axes_dims_rope": [4, 14, 14], "joint_attention_dim": 32, "pooled_projection_dim": 64},
    "qwen-image": HEADS | {"axes_dims_rope": [4, 14, 14], "joint_attention_dim": 32},
    "krea2": {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "attention_head_dim": 32,
        "axes_dims_rope": [8, 12, 12],
        "intermediate_size": 96,
        "text_hidden_dim": 32,
        "text_num_attention_heads": 2,
        "text_num_key_value_heads": 2,
        "text_intermediate_size": 48,
        "num_layerwise_text_blocks": 1,
        "num_refiner_text_blocks": 1,
    },
    "anima": HEADS | {"text_embed_dim": 32, "adaln_lora_dim": 16},
}
DYNAMIC = {"use_dynamic_shifting": True}
SCHEDULERS: dict[str, Config] = {
    "z-image": {"shift": 6.0},
    "klein": DYNAMIC,
    "flux1": DYNAMIC,
    "qwen-image": DYNAMIC | {"max_image_seq_len": 8192, "max_shift": 0.9, "shift_terminal": 0.02},
    "krea2": DYNAMIC | {"max_image_seq_len": 6400},
    "anima": {"shift": 3.0},
}


def transformer(family: str, size: str) -> nn.Module:
    changes = {"small": SHALLOW[family] | NARROW[family], "wide": SHALLOW[family], "deep": {}}[size]
    network: nn.Module = getattr(diffusers, CLASSES[family][1])(**PUBLISHED[family] | changes)
    return network


def vae(family: str, is_small: bool) -> Any:
    if family in ("qwen-image", "krea2", "anima"):
        return diffusers.AutoencoderKLQwenImage(**({"base_dim": 8} if is_small else {}))
    config: Config = {
        "block_out_channels": [32, 32, 32, 64] if is_small else [128, 256, 512, 512],
        "layers_per_block": 1 if is_small else 2,
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
    }
    if family == "klein":
        network = diffusers.AutoencoderKLFlux2(**config)
        network.bn.running_mean.normal_(std=0.1)
        network.bn.running_var.uniform_(0.1, 0.5)
        return network
    config |= {"scaling_factor": 0.3611, "shift_factor": 0.1159, "latent_channels": 16}
    return diffusers.AutoencoderKL(**config, use_quant_conv=False, use_post_quant_conv=False)


def qwen(family: str, is_small: bool) -> nn.Module:
    """klein and Krea 2 read states from deep in the encoder, so their layers are always thin."""
    width, heads, key_heads, mlp, depth = {
        "z-image": (2560, 32, 8, 9728, 3),
        "klein": (2560, 4, 2, 256, 28),
        "qwen-image": (3584, 28, 4, 18944, 2),
        "krea2": (2560, 4, 2, 256, 36),
        "anima": (1024, 16, 8, 3072, 2),
    }[family]
    head = 16 if is_small else 128
    if is_small:
        width, heads, key_heads, mlp = 32, 2, 1, 48
    rope: Config = {"rope_type": "default", "rope_theta": 5e6 if family == "krea2" else 1e6}
    config: Config = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope,
        "initializer_range": width**-0.5,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": width,
    }
    sections = {"mrope_section": [head // 8, 3 * head // 16, 3 * head // 16]}
    network: nn.Module
    if family == "qwen-image":
        rope |= sections
        whole = transformers.Qwen2_5_VLConfig(text_config=config, vision_config=vision)
        network = transformers.Qwen2_5_VLForConditionalGeneration(whole)
    elif family == "krea2":
        rope |= sections | {"mrope_interleaved": True}
        whole = transformers.Qwen3VLConfig(text_config=config | {"head_dim": head}, vision_config=vision)
        network = transformers.Qwen3VLModel(whole)
    else:
        kind = transformers.Qwen3ForCausalLM if family == "klein" else transformers.Qwen3Model
        network = kind(transformers.Qwen3Config(**config, head_dim=head))
    return network


def text_parts(family: str, is_small: bool) -> dict[str, Any]:
    if family == "flux1":
        width, t5 = (64, (32, 2, 16, 48)) if is_small else (768, (4096, 64, 64, 10240))
        clip = transformers.CLIPTextConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=2,
            num_attention_heads=width // 64,
        )
        sizes = dict(zip(("d_model", "num_heads", "d_kv", "d_ff"), t5, strict=True))
        config = transformers.T5Config(
            **sizes, vocab_size=VOCABULARY, num_layers=2, feed_forward_proj="gated-gelu"
        )
        return {
            "text_encoder": transformers.CLIPTextModel(clip),
            "tokenizer": clip_tokenizer(),
            "text_encoder_2": transformers.T5EncoderModel(config),
            "tokenizer_2": small_t5(),
        }
    parts = {"text_encoder": qwen(family, is_small), "tokenizer": small_qwen()}
    if family == "anima":
        narrow = dict.fromkeys(("source_dim", "target_dim", "model_dim"), 32) | {"num_attention_heads": 2}
        conditioner = diffusers.AnimaTextConditioner(
            **(narrow if is_small else {}), num_layers=2, target_vocab_size=VOCABULARY
        )
        parts |= {"text_conditioner": conditioner, "t5_tokenizer": small_t5()}
    return parts


def save(family: str, size: str, out: Path, device: str = "cpu") -> None:
    """A card draws a deep model's weights in seconds, where a CPU takes minutes."""
    torch.manual_seed(0)
    is_small = size == "small"
    with torch.device(device):
        parts = {"transformer": transformer(family, size), "vae": vae(family, is_small)}
        parts |= text_parts(family, is_small)
    for network in (part for part in parts.values() if isinstance(part, nn.Module)):
        for name, tensor in network.named_parameters():
            # Norms, biases and tables start alike or at zero, and so could be confused unnoticed.
            if name.endswith("pad_token"):
                tensor.data.normal_()
            elif tensor.squeeze().dim() == 1 or not tensor.any():
                tensor.data += 0.1 * torch.randn_like(tensor)
        nn.Module.to(network, torch.bfloat16)
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(**SCHEDULERS[family])
    if family == "anima":
        for name, part in parts.items():
            part.save_pretrained(out / name)
        (out / "model_index.json").write_text('{"_class_name": "AnimaModularPipeline"}\n')
    else:
        getattr(diffusers, CLASSES[family][0])(**parts).save_pretrained(out, max_shard_size="3GB")


if __name__ == "__main__":
    save(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
