"""Load what coord's trainer exported for each flow-matching family with diffusers.

Each folder in EXPORTS has a LoRA on every layer with its prediction, the unchanged transformer as a
single file and as a diffusers folder, and the VAE under the names of a single file.

    python check_flow_outputs.py REFERENCES EXPORTS
"""

import json
import sys
from pathlib import Path
from typing import Any

import flow_peer
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint, convert_wan_vae_to_diffusers
from flow_lora import LoraLoader, Tensors, at_flux_width
from safetensors.torch import load_file, save_file
from write_flow_reference import CAPTIONS, GUIDANCE


def assert_same_tensors(loaded: Tensors, expected: Tensors) -> None:
    assert loaded.keys() == expected.keys(), loaded.keys() ^ expected.keys()
    for name, tensor in loaded.items():
        assert tensor.float().flatten().equal(expected[name].flatten()), name


def check_single_files(family: str, pipeline: Any, folder: Path) -> None:
    network, saved = pipeline.transformer, load_file(folder / "full/case.safetensors")
    # Anima's published file has this prefix, and ComfyUI saves the other.
    prefix = "net." if family == "anima" else "model.diffusion_model."
    save_file({prefix + name: one for name, one in saved.items()}, folder / "transformer.safetensors")
    if family == "anima":
        own = {
            name.removeprefix("llm_adapter."): saved.pop(name)
            for name in list(saved)
            if "llm_adapter" in name
        }
        assert_same_tensors(own, pipeline.text_conditioner.state_dict())
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(network).__name__]["checkpoint_mapping_fn"]
    convert = at_flux_width(convert, network.inner_dim) if family == "flux1" else convert
    assert_same_tensors(convert(saved), network.state_dict())

    vae, saved = pipeline.vae, load_file(folder / "vae.safetensors")
    if family == "klein":
        # diffusers has no converter for FLUX.2's VAE, which differs from FLUX.1's in these tensors.
        for name in [name for name in saved if "quant_conv" in name or name.startswith("bn.")]:
            del saved[name]
    is_qwen = "z_dim" in vae.config
    converted = (
        convert_wan_vae_to_diffusers(saved) if is_qwen else convert_ldm_vae_checkpoint(saved, vae.config)
    )
    unread = ("time_conv", "quant_conv", "bn.") if family == "klein" else ("time_conv",)
    assert_same_tensors(
        converted, {k: one for k, one in vae.state_dict().items() if not any(w in k for w in unread)}
    )


@torch.no_grad()
def main(references: Path, exports: Path) -> None:
    for folder in sorted(exports.iterdir()):
        family = folder.name
        pipeline, exported = (
            flow_peer.load(family, at) for at in (references / family, folder / "full/case")
        )
        for name, network in pipeline.components.items():
            if isinstance(network, torch.nn.Module):
                assert_same_tensors(exported.components[name].state_dict(), network.state_dict())
        check_single_files(family, pipeline, folder)

        LoraLoader(family, pipeline.transformer).load(pipeline, load_file(folder / "lora/case.safetensors"))
        ours, text = (
            load_file(folder / "predicted.safetensors"),
            flow_peer.encode_text(family, exported, CAPTIONS[0]),
        )
        theirs = flow_peer.velocity(
            family, pipeline.transformer, ours["input"], ours["sigma"], text, GUIDANCE
        )
        print(
            json.dumps(
                {"family": family, "error": float((theirs - ours["predicted"]).norm() / theirs.norm())}
            )
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
