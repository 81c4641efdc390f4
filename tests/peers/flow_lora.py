"""LoRA files of the flow-matching families under the names that ComfyUI reads, and their loading."""

import inspect
import itertools
import logging
import re
from collections.abc import Callable
from typing import Any
from unittest import mock

import diffusers
import torch
from diffusers.loaders import lora_pipeline
from peer_lora import Complaints
from random_flow_model import CLASSES
from torch import Tensor

Tensors = dict[str, Tensor]

DOUBLE = "double_blocks.{0,1}.{img,txt}_"
FLUX = [DOUBLE + "{attn.qkv,attn.proj,mlp.0,mlp.2}", "single_blocks.{0,1}.linear{1,2}"]
KREA_BLOCK = ".{attn.wq,attn.wk,attn.wv,attn.wo,attn.gate,mlp.gate,mlp.up,mlp.down}"
# The modules that each family's community adapts. `{0,1}` stands for the numbers of all blocks.
TARGETS = {
    "z-image": ["layers.{0,1}.attention.to_{q,k,v,out.0}", "layers.{0,1}.feed_forward.w{1,2,3}"],
    "klein": FLUX,
    "flux1": [*FLUX, DOUBLE + "mod.lin", "single_blocks.{0,1}.modulation.lin"],
    "qwen-image": [
        "transformer_blocks.{0,1}.attn.{to_q,to_k,to_v,to_out.0,add_q_proj,add_k_proj,add_v_proj,to_add_out}",
        "transformer_blocks.{0,1}.{img,txt}_mlp.net.{0.proj,2}",
    ],
    "krea2": [
        "blocks.{0,1}" + KREA_BLOCK,
        "txtfusion.{layerwise,refiner}_blocks.{0,1}" + KREA_BLOCK,
        "{first,last.linear,tmlp.0,tmlp.2,tproj.1,txtmlp.1,txtmlp.3,txtfusion.projector}",
    ],
    "anima": ["blocks.{0,1}.{self,cross}_attn.{q,k,v,output}_proj", "blocks.{0,1}.mlp.layer{1,2}"],
}


def expand(pattern: str) -> list[str]:
    parts = re.split(r"[{}]", pattern.replace("{0,1}", "{" + ",".join(map(str, range(60))) + "}"))
    return ["".join(choice) for choice in itertools.product(*(part.split(",") for part in parts))]


def at_flux_width(converter: Callable[..., Any], width: int) -> Any:
    """diffusers' converters for FLUX.1 have its published width written into them."""
    source = inspect.getsource(converter).replace("3072", str(width)).replace("12288", str(4 * width))
    scope = dict(converter.__globals__)
    exec(source, scope)
    return scope[converter.__name__]


class LoraLoader:
    def __init__(self, family: str, transformer: Any) -> None:
        self.family, self.transformer = family, transformer
        self.width = transformer.inner_dim if family == "flux1" else 3072
        name = "_convert_kohya_flux_lora_to_diffusers"
        self.converter = {name: at_flux_width(getattr(lora_pipeline, name), self.width)}

    def names(self, module: str) -> list[str]:
        """The names of a module's two factors."""
        if self.family == "flux1":
            return [f"lora_unet_{module.replace('.', '_')}.lora_{part}.weight" for part in ("down", "up")]
        return [f"diffusion_model.{module}.lora_{part}.weight" for part in "AB"]

    def convert(self, file: Tensors) -> Tensors:
        """The file under diffusers' names. Gradients pass through this."""
        with mock.patch.multiple(lora_pipeline, **self.converter):
            converted = getattr(diffusers, CLASSES[self.family][0]).lora_state_dict(dict(file))
        return {name.removeprefix("transformer."): tensor for name, tensor in converted.items()}

    def layers(self) -> dict[str, list[str]]:
        """For each target that the model has, the layers into which diffusers converts it."""
        known, found = dict(self.transformer.named_modules()), {}
        for module in (module for pattern in TARGETS[self.family] for module in expand(pattern)):
            numbers = [int(part) for part in module.split(".") if part.isdigit()]
            if self.family == "flux1" and numbers[0] >= (19 if "double" in module else 38):
                continue
            rows = 7 * self.width if module.endswith("linear1") else 3
            probe = dict(zip(self.names(module), (torch.ones(1, 1), torch.ones(rows, 1)), strict=True))
            paths = [name.split(".lora_B")[0] for name in self.convert(probe) if ".lora_B" in name]
            if paths[0] in known:
                found[module] = paths
        return found

    def random_factors(self, rank: int) -> Tensors:
        """From zero, every gradient of the other factor would be zero too, so both are random."""
        factors = {}
        for module, paths in self.layers().items():
            layers, (down, up) = [self.transformer.get_submodule(path) for path in paths], self.names(module)
            factors[down] = torch.randn(rank, layers[0].in_features) / layers[0].in_features ** 0.5
            factors[up] = 0.05 * torch.randn(sum(layer.out_features for layer in layers), rank)
        return factors

    def as_file(self, factors: Tensors, alpha: float, rank: int) -> Tensors:
        if self.family != "flux1":
            return {name: one * (alpha / rank if "lora_B" in name else 1) for name, one in factors.items()}
        return factors | {name.split(".")[0] + ".alpha": torch.tensor(float(alpha)) for name in factors}

    def load(self, pipeline: Any, file: Tensors) -> Tensors:
        """Loads a file as users do, checks that all of it arrived, and returns PEFT's parameters."""
        complaints = Complaints()
        for library in ("diffusers", "peft"):
            logging.getLogger(library).addHandler(complaints)
        with mock.patch.multiple(lora_pipeline, **self.converter):
            pipeline.load_lora_weights({name: one.detach() for name, one in file.items()}, adapter_name="own")
        # diffusers says so whenever a file leaves a text encoder alone.
        assert all(words.startswith("No LoRA keys associated to") for words in complaints.heard), (
            complaints.heard
        )
        named = self.transformer.named_parameters()
        loaded = {name.replace(".own.", "."): one for name, one in named if ".lora_" in name}
        converted = self.convert(file)
        assert loaded.keys() == converted.keys() and all(
            one.equal(converted[name]) for name, one in loaded.items()
        )
        return loaded
