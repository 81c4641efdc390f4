"""Load each model that coord's trainer exported, and compare the prediction with the trainer's own.

Each is then saved again as other tools would have it: a LoRA in diffusers' dialects, and a single file
without coord's metadata and as a .ckpt.

    python check_outputs.py REFERENCES EXPORTS
"""

import json
import logging
import sys
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from diffusers.utils import convert_state_dict_to_diffusers
from peer_job import TOKEN, Settings, attach_hypernetwork, predict, text_sides
from peer_lora import Complaints, load_pipeline
from peft import get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file


def load_lora(pipeline: DiffusionPipeline, file: Path) -> None:
    pipeline.load_lora_weights(file)
    networks = [pipeline.unet, *(encoder for encoder, _ in text_sides(pipeline).values())]
    factors = [name for network in networks for name, _ in network.named_parameters() if ".lora_" in name]
    assert len(factors) == sum(not name.endswith(".alpha") for name in load_file(file))
    save_in_diffusers_dialects(pipeline, file.parent)


def save_in_diffusers_dialects(pipeline: DiffusionPipeline, folder: Path) -> None:
    """They have no alpha, so each layer's scale goes into its second factor."""
    networks = {"unet": pipeline.unet} | {
        name: encoder for name, (encoder, _) in text_sides(pipeline).items()
    }
    states = {}
    for name, network in networks.items():
        (adapter,) = network.peft_config
        for layer in (layer for layer in network.modules() if hasattr(layer, "lora_B")):
            layer.lora_B[adapter].weight *= layer.scaling[adapter]
            layer.scaling[adapter] = 1
        states[f"{name}_lora_layers"] = get_peft_model_state_dict(network, adapter_name=adapter)
    pipeline.save_lora_weights(folder, weight_name="peft.safetensors", **states)
    older = {name: convert_state_dict_to_diffusers(state) for name, state in states.items()}
    pipeline.save_lora_weights(folder, weight_name="scripts.safetensors", **older)


def load_embedding(pipeline: DiffusionPipeline, file: Path) -> None:
    sides = text_sides(pipeline).values()
    if len(sides) == 1:
        pipeline.load_textual_inversion(str(file), token=TOKEN)
        return
    saved = load_file(file)
    for name, (encoder, tokenizer) in zip(("clip_l", "clip_g"), sides, strict=True):
        pipeline.load_textual_inversion(
            saved.pop(name), token=TOKEN, text_encoder=encoder, tokenizer=tokenizer
        )
    assert not saved


def load_hypernetwork(pipeline: DiffusionPipeline, file: Path) -> None:
    saved = torch.load(file, weights_only=True)
    assert saved["activate_output"] is False and saved["use_dropout"] is False
    shape = {
        "layers": saved["layer_structure"],
        "activation": saved["activation_func"],
        "layer_norm": saved["is_layer_norm"],
    }
    pairs = attach_hypernetwork(pipeline.unet, shape)
    assert {key for key in saved if isinstance(key, int)} == set(map(int, pairs))
    for width in pairs:
        for side, state in enumerate(saved[int(width)]):
            pairs.get_submodule(f"{width}.{side}").load_state_dict(state)


def load(case: Settings, result: Path) -> DiffusionPipeline:
    if result.is_dir():
        return load_pipeline(result)
    pipeline, method = load_pipeline(Path(case["model"])), case["settings"]["method"]
    if method != "full":
        {"lora": load_lora, "embedding": load_embedding, "hypernetwork": load_hypernetwork}[method](
            pipeline, result
        )
        return pipeline
    single = type(pipeline).from_single_file(
        str(result), config=case["model"], local_files_only=True, dtype=torch.float32
    )
    for ours, theirs in zip(single.vae.parameters(), pipeline.vae.parameters(), strict=True):
        assert ours.equal(theirs)
    tensors = load_file(result)
    save_file(tensors, result.with_name("foreign.safetensors"))
    torch.save({"state_dict": tensors, "global_step": 1}, result.with_name("foreign.ckpt"))
    return single


@torch.no_grad()
def main(references: Path, exports: Path) -> None:
    complaints = Complaints()
    for library in ("diffusers", "peft", "transformers"):
        logging.getLogger(library).addHandler(complaints)
    for folder in sorted(exports.iterdir()):
        with safe_open(references / f"{folder.name}.safetensors", "pt") as reference:
            case = json.loads(reference.metadata()["case"])
            inputs, timesteps = reference.get_tensor("inputs"), reference.get_tensor("0/timesteps")
        ours = load_file(folder / "predicted.safetensors")["predicted"]
        for result in sorted(folder.glob("case*")):
            pipeline = load(case, result)
            assert not [words for words in complaints.heard if "key" in words or "weights" in words], (
                complaints.heard
            )
            error = (predict(pipeline, case, inputs, timesteps) - ours).norm() / ours.norm()
            print(f"{folder.name}/{result.name}: {error:.1e}")
            assert error < 1e-5


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
