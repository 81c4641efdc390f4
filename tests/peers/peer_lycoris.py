"""A job's `[lora]` table as a network of LyCORIS, made as kohya's trainer makes it."""

import logging
from typing import Any

import torch
from lycoris import kohya
from lycoris.config import PRESET
from torch import Tensor, nn

logging.getLogger("LyCORIS").setLevel(logging.ERROR)

# The preset lists this class for another family. A UNet has it too, whose layers would then be adapted twice.
PRESET["full"]["unet_target_module"].remove("TimestepEmbedding")

ARGUMENTS = {
    "kind": "algo",
    "factor": "factor",
    "conv_rank": "conv_dim",
    "conv_alpha": "conv_alpha",
    "dora": "dora_wd",
    "tucker": "use_tucker",
    "norms": "train_norm",
    "decompose_both": "decompose_both",
    "full_matrix": "full_matrix",
}
PRESETS = {"all": "full", "transformer": "attn-mlp"}
OWN_NAMES = {"lora_down.weight": "down", "lora_up.weight": "up"}


class Lycoris:
    def __init__(self, lora: dict[str, Any], networks: dict[str, Any]) -> None:
        """`networks` are the UNet and any text encoder, by their folders."""
        arguments = {ARGUMENTS[key]: value for key, value in lora.items() if key in ARGUMENTS}
        unet, text = networks["unet"], networks.get("text_encoder")
        preset = PRESETS[lora.get("targets", "transformer")]
        self.network = kohya.create_network(
            1.0,
            lora["rank"],
            lora["alpha"],
            None,
            text,
            unet,
            warn_on_unmatched=False,
            preset=preset,
            **arguments,
        )
        self.network.apply_to(text, unet, text is not None, True)
        self.max_norm, self.scaled = lora.get("max_norm"), 0
        self.paths = {
            layer: f"{folder}/{path.removeprefix('text_model.')}"
            for folder, network in networks.items()
            for path, layer in network.named_modules()
        }

    def randomized_parameters(self) -> dict[str, Any]:
        """From its initial values, most of an adapter would have no gradient."""
        parameters: dict[str, Tensor] = {}
        for module in self.network.loras:
            path = self.paths[module.org_module[0]]
            for name, parameter in module.named_parameters():
                if name == "dora_scale":
                    parameter.data *= 1 + 0.1 * torch.randn_like(parameter)
                elif not parameter.any():
                    nn.init.normal_(parameter, std=0.02)
                parameters[f"{path}.{OWN_NAMES.get(name, name)}"] = parameter
            if self.max_norm and hasattr(module, "hada_w1_a"):
                parameters[f"{path}.scalar"] = module.scalar.view(1)
        return parameters

    def limit_norms(self) -> None:
        if self.max_norm:
            scaled, *_ = self.network.apply_max_norm_regularization(self.max_norm, "cpu")
            self.scaled = max(self.scaled, int(scaled))
            assert 0 < self.scaled < len(self.network.loras), f"the limit acts on {self.scaled} layers"

    def file(self) -> dict[str, Tensor]:
        """kohya's version of transformers has `text_model` in its names."""
        return {
            name.replace("lora_te_encoder", "lora_te_text_model_encoder"): tensor.detach().contiguous()
            for name, tensor in self.network.state_dict().items()
        }
