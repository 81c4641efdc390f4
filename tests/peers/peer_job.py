"""What a job's settings mean, said with diffusers, PEFT and PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import DDPMScheduler, DiffusionPipeline
from diffusers.training_utils import compute_snr
from peer_lora import TEXT_TARGETS, UNET_TARGETS
from peft import LoraConfig
from torch import Tensor, nn

Settings = dict[str, Any]
# By the network's folder, a slash, and the path within the network.
Parameters = dict[str, nn.Parameter]

TOKEN = "my-subject"
WEIGHTED = "(a dog:1.5)"
CONVOLUTIONS = ["conv1", "conv2", "conv"]


def text_sides(pipeline: DiffusionPipeline) -> dict[str, tuple[Any, Any]]:
    suffixes = [suffix for suffix in ("", "_2") if hasattr(pipeline, f"tokenizer{suffix}")]
    return {
        f"text_encoder{suffix}": tuple(
            getattr(pipeline, part + suffix) for part in ("text_encoder", "tokenizer")
        )
        for suffix in suffixes
    }


def trained_networks(pipeline: DiffusionPipeline, settings: Settings) -> dict[str, Any]:
    texts = text_sides(pipeline) if "text_encoder_learning_rate" in settings["train"] else {}
    return {"unet": pipeline.unet} | {folder: encoder for folder, (encoder, _) in texts.items()}


def add_lora(pipeline: DiffusionPipeline, settings: Settings) -> Parameters:
    lora, parameters = settings["lora"], {}
    for folder, network in trained_networks(pipeline, settings).items():
        targets = (UNET_TARGETS if folder == "unet" else TEXT_TARGETS)["transformer"]
        config = LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], target_modules=targets)
        if "conv_rank" in lora and folder == "unet":
            config.target_modules |= {*CONVOLUTIONS, "time_emb_proj", "conv_shortcut"}
            config.rank_pattern = dict.fromkeys(CONVOLUTIONS, lora["conv_rank"])
            config.alpha_pattern = dict.fromkeys(CONVOLUTIONS, lora["conv_alpha"])
        network.add_adapter(config)
        for name, parameter in network.named_parameters():
            if ".lora_" in name:
                path = name.replace("lora_A.default.weight", "down").replace("lora_B.default.weight", "up")
                parameters[f"{folder}/{path.removeprefix('text_model.')}"] = parameter
                if path.endswith(".up"):
                    # From zero, every gradient of the other factor would be zero too.
                    nn.init.normal_(parameter, std=0.02)
    return parameters


def unfreeze(pipeline: DiffusionPipeline, settings: Settings) -> Parameters:
    return {
        f"{folder}/{name.removeprefix('text_model.')}": parameter.requires_grad_()
        for folder, network in trained_networks(pipeline, settings).items()
        for name, parameter in network.named_parameters()
    }


def add_embedding(pipeline: DiffusionPipeline, settings: Settings) -> Parameters:
    parameters = {}
    for folder, (encoder, tokenizer) in text_sides(pipeline).items():
        rows = nn.Parameter(0.02 * torch.randn(settings["embedding"]["vectors"], encoder.config.hidden_size))
        pipeline.load_textual_inversion({TOKEN: rows.data}, text_encoder=encoder, tokenizer=tokenizer)

        def look_up(table: nn.Embedding, ids: tuple[Tensor], _: Tensor, rows: Tensor = rows) -> Tensor:
            return F.embedding(ids[0], torch.cat([table.weight[: -len(rows)].detach(), rows]))

        encoder.get_input_embeddings().register_forward_hook(look_up)
        parameters[f"{folder}/embeddings.new"] = rows
    return parameters


def attach_hypernetwork(unet: nn.Module, shape: Settings) -> nn.ModuleDict:
    """A pair of networks for each width that is attended to, numbered as A1111 numbers them."""

    def network(width: int) -> nn.ModuleDict:
        widths, modules = [int(width * multiple) for multiple in shape["layers"]], nn.Sequential()
        for index in range(1, len(widths)):
            modules.append(nn.Linear(widths[index - 1], widths[index]))
            if shape["activation"] != "linear" and index + 1 < len(widths):
                modules.append({"relu": nn.ReLU, "swish": nn.Hardswish}[shape["activation"]]())
            if shape["layer_norm"]:
                modules.append(nn.LayerNorm(widths[index]))
        return nn.ModuleDict({"linear": modules})

    pairs = nn.ModuleDict()
    for name, layer in unet.named_modules():
        if name.endswith((".to_k", ".to_v")):
            width = str(layer.in_features)
            if width not in pairs:
                pairs[width] = nn.ModuleList(network(int(width)) for _ in range(2))
            own = pairs[width].get_submodule(f"{int(name.endswith('v'))}.linear")
            layer.register_forward_pre_hook(lambda _, inputs, own=own: inputs[0] + own(inputs[0]))
    return pairs


def add_hypernetwork(pipeline: DiffusionPipeline, settings: Settings) -> Parameters:
    pairs = attach_hypernetwork(pipeline.unet, settings["hypernetwork"])
    return {f"unet/{name}": parameter for name, parameter in pairs.named_parameters()}


METHODS: dict[str, Callable[[DiffusionPipeline, Settings], Parameters]] = {
    "lora": add_lora,
    "full": unfreeze,
    "embedding": add_embedding,
    "hypernetwork": add_hypernetwork,
}


def encode(
    pipeline: DiffusionPipeline, settings: Settings, prompts: list[str]
) -> tuple[Tensor, Tensor | None]:
    """The context and SDXL's pooled vector. Beyond what diffusers can do, kohya's way."""
    chunks, skip = settings["train"].get("max_tokens", 75) // 75, settings["train"].get("clip_skip", 1)
    sides = text_sides(pipeline)
    if settings["train"].get("weighted_captions"):
        return encode_weighted(pipeline, settings, prompts)
    if chunks == skip == 1:
        encoded = pipeline.encode_prompt(
            prompts, device="cpu", num_images_per_prompt=1, do_classifier_free_guidance=False
        )
        return encoded[0], encoded[2] if len(sides) == 2 else None
    contexts, pooled = [], None
    for encoder, tokenizer in sides.values():
        rows = []
        for words in tokenizer(prompts, add_special_tokens=False).input_ids:
            for own in (words[75 * chunk :][:75] for chunk in range(chunks)):
                rows.append(
                    [tokenizer.bos_token_id, *own, tokenizer.eos_token_id]
                    + [tokenizer.pad_token_id] * (75 - len(own))
                )
        output = encoder(torch.tensor(rows), output_hidden_states=True)
        if len(sides) == 2:
            states, pooled = output.hidden_states[-2], output[0][::chunks]
        else:
            states = encoder.final_layer_norm(output.hidden_states[-skip])
        states = states.unflatten(0, (-1, chunks))
        contexts.append(
            torch.cat([states[:, 0, :1], states[:, :, 1:-1].flatten(1, 2), states[:, -1, -1:]], 1)
        )
    return torch.cat(contexts, -1), pooled


def encode_weighted(
    pipeline: DiffusionPipeline, settings: Settings, prompts: list[str]
) -> tuple[Tensor, Tensor | None]:
    """For prompts whose only weight is that of WEIGHTED, at their start."""
    plain = {"train": settings["train"] | {"weighted_captions": False}}
    context, pooled = encode(pipeline, plain, [prompt.replace(WEIGHTED, "a dog") for prompt in prompts])
    weights, tokens = torch.ones(*context.shape[:2], 1), len(pipeline.tokenizer.tokenize("a dog"))
    weights[[prompt.startswith(WEIGHTED) for prompt in prompts], 1 : 1 + tokens] = 1.5
    return context * weights, pooled


def predict(pipeline: DiffusionPipeline, case: Settings, inputs: Tensor, timesteps: Tensor) -> Tensor:
    context, pooled = encode(pipeline, case["settings"], case["captions"])
    added = {"text_embeds": pooled, "time_ids": torch.tensor([case["extent"]] * len(inputs))}
    predicted: Tensor = pipeline.unet(inputs, timesteps, context, added_cond_kwargs=added).sample
    return predicted


def vary_noise(loss: Settings, latents: Tensor, noise: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The noise of the target, and the random values that went into it and into the input's."""
    count, channels, height, width = latents.shape
    draws = {"offset": torch.randn(count, channels, 1, 1)}
    adaptive = loss.get("adaptive_noise_scale", 0) * latents.mean((2, 3), keepdim=True).abs()
    noise = noise + (loss.get("noise_offset", 0) + adaptive).relu() * draws["offset"]
    for level in range(loss.get("multires_noise_iterations", 0)):
        layer = draws[f"pyramid/{level}"] = torch.randn(count, channels, height >> level, width >> level)
        noise += (
            F.interpolate(layer, (height, width), mode="bilinear") * loss["multires_noise_discount"] ** level
        )
    if "multires_noise_iterations" in loss:
        noise /= noise.std((1, 2, 3), keepdim=True)
    if "ip_noise_gamma" in loss:
        draws["perturbation"] = loss["ip_noise_gamma"] * torch.randn_like(noise)
    return noise, draws


def losses(
    loss: Settings, noising: DDPMScheduler, errors: Tensor, timesteps: Tensor, masks: Tensor
) -> Tensor:
    """One for each image."""
    snr, kind, each = compute_snr(noising, timesteps), loss.get("kind", "l2"), errors.square()
    if kind != "l2":
        knee = torch.full_like(snr, loss["huber_c"])
        if loss["huber_schedule"] == "snr":
            knee = (1 - knee) / (1 + snr.rsqrt()) ** 2 + knee
        knee = knee.view(-1, 1, 1, 1)
        each = 2 * ((each + knee**2).sqrt() - knee) * (knee if kind == "huber" else 1)
    means = (each * masks).mean((1, 2, 3))
    if loss.get("debiased_estimation"):
        capped = snr.clamp(max=1000)
        means = means / (capped.sqrt() if noising.config.prediction_type == "epsilon" else capped + 1)
    if "min_snr_gamma" in loss:
        means = (
            means
            * snr.clamp(max=loss["min_snr_gamma"])
            / (snr + (noising.config.prediction_type != "epsilon"))
        )
    return means
