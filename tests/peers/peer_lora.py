"""A diffusers pipeline with PEFT's LoRA on it, and that LoRA's tensors under kohya's names."""

import logging
from pathlib import Path

import torch
from diffusers import DiffusionPipeline
from peft import LoraConfig

UNET_TARGETS = {
    "attention": ["to_q", "to_k", "to_v", "to_out.0"],
    "transformer": ["to_q", "to_k", "to_v", "to_out.0", "proj_in", "proj_out", "ff.net.0.proj", "ff.net.2"],
}
TEXT_TARGETS = {
    "attention": ["q_proj", "k_proj", "v_proj", "out_proj"],
    "transformer": ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"],
}


class Complaints(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.heard: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.heard.append(record.getMessage())


def load_pipeline(model: Path) -> DiffusionPipeline:
    pipeline = DiffusionPipeline.from_pretrained(model, dtype=torch.float32)
    pipeline.set_progress_bar_config(disable=True)
    for network in pipeline.components.values():
        if isinstance(network, torch.nn.Module):
            network.requires_grad_(False)
    return pipeline


def lora_config(rank: int, alpha: float, modules: list[str]) -> LoraConfig:
    return LoraConfig(r=rank, lora_alpha=alpha, target_modules=modules)


def kohya_tensors(network: torch.nn.Module, prefix: str) -> dict[str, torch.nn.Parameter]:
    named = {}
    for name, parameter in network.named_parameters():
        for peft_name, kohya_name in ((".lora_A.", "lora_down"), (".lora_B.", "lora_up")):
            if peft_name in name:
                module = name.split(peft_name)[0].removeprefix("text_model.").replace(".", "_")
                named[f"{prefix}_{module}.{kohya_name}.weight"] = parameter
    return named


def all_kohya_tensors(pipeline: DiffusionPipeline) -> list[dict[str, torch.nn.Parameter]]:
    """The UNet's, then the text encoder's."""
    return [
        kohya_tensors(pipeline.unet, "lora_unet"),
        kohya_tensors(pipeline.text_encoder, "lora_te_text_model"),
    ]
