"""Write the values that diffusers gives for the flow-matching families, for trainer/tests/numerics.

python write_flow_reference.py FOLDER           every family's small model, and its values
python write_flow_reference.py FOLDER FAMILY    the values for the model in FOLDER/FAMILY
"""

import json
import sys
from pathlib import Path
from typing import Any

import flow_peer
import random_flow_model
import torch
import torch.nn.functional as F
from flow_lora import LoraLoader, Tensors
from safetensors.torch import save_file
from torch import Tensor

# The first two have equally many tokens, so they can share a pass.
CAPTIONS = ["a photo of a red circle", "a photo of a green square", "", "A red square, on black! " * 4]
RANK, ALPHA, GUIDANCE = 4, 6, 1.5
# The rows and the columns of tokens differ, and one of them is odd.
HEIGHT, WIDTH = 48, 96


def describe(family: str) -> dict[str, Any]:
    # klein's pipeline always has an empty negative prompt.
    negative = "" if family in ("klein", "anima") else CAPTIONS[3]
    samples = {
        "prompts": CAPTIONS[:1],
        "negative_prompt": negative,
        "steps": 3,
        "guidance": 2.5,
        "sampler": "euler",
    }
    loss = {"guidance": GUIDANCE} if family == "flux1" else {}
    return {"lora": {"rank": RANK, "alpha": ALPHA}, "samples": samples, "loss": loss}


def write(family: str, folder: Path, with_full_gradients: bool) -> None:
    torch.manual_seed(0)
    pipeline, settings, count = flow_peer.load(family, folder / family), describe(family), len(CAPTIONS)
    network, values = pipeline.transformer, {}

    def keep(prefix: str = "", **tensors: Any) -> None:
        values.update({prefix + name: one.detach().clone().contiguous() for name, one in tensors.items()})

    pixels = F.interpolate(torch.rand(count, 3, 6, 6) * 2 - 1, (HEIGHT, WIDTH), mode="bicubic").clamp(-1, 1)
    latents, deviation = flow_peer.encode_images(family, pipeline, pixels)
    noise, sigmas = torch.randn_like(latents), torch.tensor([0.9, 0.5, 0.25, 0.0625])
    keep(pixels=pixels, mean=latents, deviation=deviation, noise=noise, sigmas=sigmas)
    texts = [flow_peer.encode_text(family, pipeline, caption) for caption in CAPTIONS]
    for number, text in enumerate(texts):
        states = text["states"][text["mask"]] if "mask" in text else text["states"][0]
        keep(
            f"text/{number}/",
            states=states.flatten(1),
            **{"pooled": text["pooled"]} if "pooled" in text else {},
        )

    def backward(prefix: str) -> None:
        predictions, total = [], torch.zeros(())
        for own, own_noise, sigma, text in zip(latents, noise, sigmas, texts, strict=True):
            noisy = ((1 - sigma) * own + sigma * own_noise)[None]
            predictions.append(flow_peer.velocity(family, network, noisy, sigma[None], text, GUIDANCE))
            loss = F.mse_loss(predictions[-1][0], own_noise - own)
            loss.backward()
            total += loss.detach()
        keep(prefix, predicted=torch.cat(predictions), loss=total)

    def gradient(tensor: Tensor) -> Tensor:
        """The last block's text is never read, so some layers get no gradient."""
        return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad

    if with_full_gradients:
        network.requires_grad_(True)
        backward("full/")
        keep("full/gradient/", **{name: gradient(one) for name, one in network.named_parameters()})
        network.requires_grad_(False)

    loader = LoraLoader(family, network)
    factors: Tensors = {name: one.requires_grad_() for name, one in loader.random_factors(RANK).items()}
    file = loader.as_file(factors, ALPHA, RANK)
    save_file({name: one.detach() for name, one in file.items()}, folder / f"{family}-lora.safetensors")
    loaded, converted = loader.load(pipeline, file), loader.convert(file)
    for parameter in loaded.values():
        parameter.requires_grad_()
    backward("lora/")
    torch.autograd.backward([converted[name] for name in loaded], [gradient(one) for one in loaded.values()])
    keep("lora/gradient/", **{name: gradient(one) for name, one in factors.items()})
    as_diffusers = {f"transformer.{name}": one.detach().clone() for name, one in loaded.items()}
    save_file(as_diffusers, folder / f"{family}-diffusers-lora.safetensors")

    keep(image=flow_peer.generate(family, pipeline, settings["samples"], noise[:1]))
    case = {"model": str((folder / family).resolve()), "settings": settings, "captions": CAPTIONS}
    save_file(values, folder / f"{family}.safetensors", {"case": json.dumps(case)})


def main(folder: Path, wide_family: str | None = None) -> None:
    for family in [wide_family] if wide_family else random_flow_model.FAMILIES:
        if not wide_family:
            random_flow_model.save(family, "small", folder / family)
        write(family, folder, with_full_gradients=not wide_family)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
