"""Save a flow-matching model at its whole published size, without ever holding it in memory.

python published_size.py NAME WIDE OUT_DIR [random]

WIDE has the family's wide model, which gives the VAE, the tokenizers and the configs to change. The weights
are zeros in sparse files, which take no disk space, unless they are to be random.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

Config = dict[str, Any]


def qwen3(width: int, mlp: int) -> Config:
    sizes = {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    return sizes | {"num_hidden_layers": 36, "layer_types": None}


# Each model's family, and what its components change in the wide model's configs.
MODELS: dict[str, tuple[str, dict[str, Config]]] = {
    "z-image": (
        "z-image",
        {"transformer": {"n_layers": 30, "n_refiner_layers": 2}, "text_encoder": qwen3(2560, 9728)},
    ),
    "klein-4b": (
        "klein",
        {"transformer": {"num_layers": 5, "num_single_layers": 20}, "text_encoder": qwen3(2560, 9728)},
    ),
    "klein-9b": (
        "klein",
        {
            "transformer": {
                "num_layers": 8,
                "num_single_layers": 24,
                "num_attention_heads": 32,
                "joint_attention_dim": 12288,
            },
            "text_encoder": qwen3(4096, 12288),
        },
    ),
    "flux1": (
        "flux1",
        {
            "transformer": {"num_layers": 19, "num_single_layers": 38},
            "text_encoder": {"num_hidden_layers": 12},
            "text_encoder_2": {"num_layers": 24},
        },
    ),
    "qwen-image": (
        "qwen-image",
        {"transformer": {"num_layers": 60}, "text_encoder": {"num_hidden_layers": 28, "layer_types": None}},
    ),
}


def shapes_of(config: Config) -> dict[str, list[int]]:
    with torch.device("meta"):
        if "_class_name" in config:
            network = getattr(diffusers, config["_class_name"]).from_config(config)
        else:
            kind = getattr(transformers, config["architectures"][0])
            network = kind(kind.config_class(**config))
    return {name: list(tensor.shape) for name, tensor in network.state_dict().items()}


def write_weights(path: Path, shapes: dict[str, list[int]], is_random: bool) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * torch.Size(shape).numel()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values() if is_random else []:
            values = torch.randn(shape) * shape[-1] ** -0.5 + (len(shape) == 1)
            file.write(values.bfloat16().view(torch.uint8).numpy())
        file.truncate(8 + len(text) + end)


def save(name: str, wide: Path, out: Path, is_random: bool) -> None:
    torch.manual_seed(0)
    family, changes = MODELS[name]
    shutil.copytree(wide / family, out, ignore=lambda *_: [*changes, "model_index.json"], dirs_exist_ok=True)
    for component, changed in changes.items():
        config = json.loads((wide / family / component / "config.json").read_text())
        config.get("text_config", config).update(changed)
        (out / component).mkdir(exist_ok=True)
        (out / component / "config.json").write_text(json.dumps(config))
        stem = "diffusion_pytorch_model" if component == "transformer" else "model"
        write_weights(out / component / f"{stem}.safetensors", shapes_of(config), is_random)
    shutil.copy(wide / family / "model_index.json", out)


if __name__ == "__main__":
    save(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:] == ["random"])
