"""How diffusers' pipelines run each flow-matching family. Latents are [batch, channels, height, width]."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from peer_lora import load_pipeline
from torch import Tensor

# A prompt's `states`, with a `mask` or a `pooled` vector in the families that have one.
Text = dict[str, Tensor]

ANIMA_NETWORKS = {
    "transformer": "CosmosTransformer3DModel",
    "text_conditioner": "AnimaTextConditioner",
    "vae": "AutoencoderKLQwenImage",
}


def load(family: str, model: Path) -> Any:
    if family != "anima":
        return load_pipeline(model)
    classes = {name: getattr(diffusers, kind) for name, kind in ANIMA_NETWORKS.items()}
    classes["text_encoder"] = transformers.Qwen3Model
    pipeline = diffusers.AnimaAutoBlocks().init_pipeline()
    pipeline.update_components(
        **{
            name: kind.from_pretrained(model / name, dtype=torch.float32).requires_grad_(False)
            for name, kind in classes.items()
        },
        tokenizer=transformers.Qwen2Tokenizer.from_pretrained(model / "tokenizer"),
        t5_tokenizer=transformers.T5Tokenizer.from_pretrained(model / "t5_tokenizer"),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler.from_pretrained(model / "scheduler"),
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@torch.no_grad()
def encode_text(family: str, pipeline: Any, prompt: str) -> Text:
    if family == "anima":
        step = pipeline.blocks.sub_blocks["text_encoder"]
        own = step.encode_prompt(pipeline, prompt, prepare_unconditional_embeds=False)
        states = pipeline.text_conditioner(
            source_hidden_states=own["qwen_prompt_embeds"],
            source_attention_mask=own["qwen_attention_mask"],
            target_input_ids=own["t5_input_ids"],
            target_attention_mask=own["t5_attention_mask"],
        )
        return {"states": states}
    # Qwen-Image's `encode_prompt` has a longer default than the pipeline that calls it.
    states, second, *_ = pipeline.encode_prompt(prompt=prompt, max_sequence_length=512)
    if family == "z-image":
        return {"states": torch.stack(states)}
    return {"states": states} | {"flux1": {"pooled": second}, "krea2": {"mask": second}}.get(family, {})


@torch.no_grad()
def encode_images(family: str, pipeline: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of the latents that the transformer is trained on."""
    vae = pipeline.vae
    if family == "klein":
        mode = pipeline._unpatchify_latents(pipeline._encode_vae_image(pixels, None))
        return mode, torch.zeros_like(mode)
    if family in ("z-image", "flux1"):
        posterior, scale = vae.encode(pixels).latent_dist, vae.config.scaling_factor
        return (posterior.mean - vae.config.shift_factor) * scale, posterior.std * scale
    posterior = vae.encode(pixels.unsqueeze(2)).latent_dist
    mean, std = (torch.tensor(vae.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
    return (posterior.mean[:, :, 0] - mean) / std, posterior.std[:, :, 0] / std


def pack(latents: Tensor) -> Tensor:
    return F.pixel_unshuffle(latents, 2).flatten(2).mT


def velocity(
    family: str, network: Any, noisy: Tensor, sigmas: Tensor, text: Text, guidance: float = 1
) -> Tensor:
    """The transformer's estimate of the noise minus the latents."""
    states, (batch, _, height, width) = text["states"], noisy.shape
    rows, columns, tokens = height // 2, width // 2, states.shape[1]
    if family == "z-image":
        return -torch.stack(
            network(list(noisy.unsqueeze(2)), 1 - sigmas, list(states), return_dict=False)[0]
        )[:, :, 0]
    given: dict[str, Any] = {"timestep": sigmas, "encoder_hidden_states": states, "return_dict": False}
    if family == "anima":
        mask = noisy.new_zeros(1, 1, 8 * height, 8 * width)
        frames: Tensor = network(noisy.unsqueeze(2), padding_mask=mask, **given)[0]
        return frames[:, :, 0]
    if family == "klein":
        image_ids = diffusers.Flux2KleinPipeline._prepare_latent_ids(F.pixel_unshuffle(noisy, 2))
        text_ids = diffusers.Flux2KleinPipeline._prepare_text_ids(states)
        given |= {"img_ids": image_ids.to(noisy.device), "txt_ids": text_ids.to(noisy.device)}
    elif family == "flux1":
        image_ids = diffusers.FluxPipeline._prepare_latent_image_ids(
            batch, rows, columns, noisy.device, torch.float32
        )
        given |= {"img_ids": image_ids, "txt_ids": image_ids.new_zeros(tokens, 3)}
        given |= {"pooled_projections": text["pooled"], "guidance": torch.full_like(sigmas, guidance)}
    elif family == "qwen-image":
        given["img_shapes"] = [[(1, rows, columns)]] * batch
    else:
        given["position_ids"] = diffusers.Krea2Pipeline.prepare_position_ids(
            tokens, rows, columns, noisy.device
        )
        given["encoder_attention_mask"] = text.get("mask")
    return F.pixel_shuffle(network(pack(noisy), **given)[0].mT.unflatten(2, (rows, columns)), 2)


def errors(family: str, network: Any, latents: Tensor, noise: Tensor, sigmas: Tensor, text: Text) -> Tensor:
    """The prediction minus the target, as in diffusers' training examples."""
    levels = sigmas.view(-1, 1, 1, 1)
    noisy = ((1 - levels) * latents + levels * noise).to(text["states"].dtype)
    return velocity(family, network, noisy, sigmas, text).float() - (noise - latents)


@torch.no_grad()
def generate(family: str, pipeline: Any, samples: dict[str, Any], noise: Tensor) -> Tensor:
    """An image with values in [0, 1]. Z-Image and Krea 2 count guidance from 0, and the others from 1."""
    scale, negative = samples["guidance"], {"negative_prompt": samples["negative_prompt"]}
    given = {
        "z-image": negative | {"guidance_scale": scale - 1, "latents": noise},
        "klein": {"guidance_scale": scale, "latents": F.pixel_unshuffle(noise, 2)},
        "flux1": {"guidance_scale": scale, "latents": pack(noise)},
        "qwen-image": negative | {"true_cfg_scale": scale, "latents": pack(noise)},
        "krea2": negative | {"guidance_scale": scale - 1, "latents": pack(noise)},
        "anima": negative | {"latents": noise.unsqueeze(2)},
    }[family]
    if family == "anima":
        pipeline.update_components(guider=diffusers.ClassifierFreeGuidance(scale))
    height, width = (8 * side for side in noise.shape[2:])
    sizes = {"height": height, "width": width, "num_inference_steps": samples["steps"]}
    images: Tensor = pipeline(prompt=samples["prompts"][0], output_type="pt", **sizes, **given).images
    return images
