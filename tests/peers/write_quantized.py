"""Write quantised files, and the values that gguf, PyTorch, comfy-kitchen and bitsandbytes decode them to.

python write_quantized.py REFERENCES     single tensors and small models, in REFERENCES/quantized
python write_quantized.py FILE FOLDER    FILE in plain fp8, and its decoded values, in FOLDER
"""

import json
import sys
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
# Takes a layer's weight. Returns the tensors to store, by their suffixes, and the decoded weight.
Scheme = Callable[[Tensor], tuple[Tensors, Tensor]]

TRANSFORMER, ENCODER = "diffusion_pytorch_model.safetensors", "model.safetensors"
SIMPLE_TYPES = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.BF16, Type.F16]
# gguf cannot encode these, so they get random bytes. The slices are their fp16 scales.
K_TYPES = {Type.Q4_K: slice(0, 4), Type.Q5_K: slice(0, 4), Type.Q6_K: slice(208, 210)}


def descriptor(**keys: Any) -> Tensor:
    return torch.tensor(list(json.dumps(keys).encode()), dtype=torch.uint8)


def plain_fp8(dtype: torch.dtype) -> Scheme:
    return lambda weight: ({"weight": weight.to(dtype)}, weight.to(dtype).float())


def scaled_fp8(suffix: str) -> Scheme:
    def scheme(weight: Tensor) -> tuple[Tensors, Tensor]:
        scale = weight.abs().max() / 448
        codes = (weight / scale).to(torch.float8_e4m3fn)
        stored = {"weight": codes, suffix: scale, "input_scale": torch.tensor(7.0)}
        return stored, codes.float() * scale

    return scheme


def int8(group: int | None, **described: Any) -> Scheme:
    def scheme(weight: Tensor) -> tuple[Tensors, Tensor]:
        from comfy_kitchen.backends.eager import quantization as comfy

        if group:
            codes, scale = comfy.quantize_int8_convrot_weight(weight, group)
            decoded = comfy.dequantize_int8_convrot_weight(codes, scale, group)
        else:
            codes, scale = comfy.quantize_int8_rowwise(weight)
            decoded = comfy.dequantize_int8_simple(codes, scale)
        stored = {"weight": codes, "weight_scale": scale}
        return stored | ({"comfy_quant": descriptor(**described)} if described else {}), decoded

    return scheme


def save_safetensors(
    path: Path, tensors: Tensors, scheme_of: Callable[[str, Tensor], Scheme | None], **metadata: str
) -> None:
    stored, decoded = dict(tensors), {name: tensor.float() for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        if scheme := scheme_of(name, tensor):
            own, decoded[name] = scheme(tensor.float())
            stored |= {name.removesuffix("weight") + key: one for key, one in own.items() if key != "weight"}
            stored[name] = own["weight"]
    save_file(stored, path, metadata)
    metadata.pop("_quantization_metadata", None)
    save_file({name: one.clone() for name, one in decoded.items()}, f"{path}.decoded", metadata)


def save_gguf(path: Path, architecture: str, tensors: dict[str, tuple[str, Type, Any]]) -> None:
    """`tensors` has each one's name in the file, type and stored array, under its name in transformers."""
    writer, decoded = gguf.GGUFWriter(path, architecture), {}
    writer.add_array("tokenizer.ggml.tokens", ["a", "vocabulary", "to", "skip"])
    writer.add_float32("a.float", 1.5)
    for name, (stored_name, kind, array) in tensors.items():
        writer.add_tensor(stored_name, array, raw_dtype=kind)
        decoded[name] = torch.tensor(gguf.dequantize(array, kind))
        if name == "reshaped":
            writer.add_array(f"comfy.gguf.orig_shape.{name}", [16, 40, 2, 2])
            decoded[name] = decoded[name].view(16, 40, 2, 2)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    save_file(decoded, f"{path}.decoded")


def model_as_gguf(source: Path, path: Path, architecture: str) -> None:
    """Neighbouring layers get different types, as in a file of mixed precision."""
    known = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}.get(architecture)
    names, kinds = known and gguf.get_tensor_name_map(known, 64), cycle(SIMPLE_TYPES)
    tensors: dict[str, tuple[str, Type, np.ndarray]] = {}
    for name, tensor in sorted(load_file(source).items()):
        kind = next(kinds) if tensor.dim() == 2 and tensor.shape[1] % 32 == 0 else Type.F32
        stored: str | None = name
        if names:
            suffixes = (".weight", ".bias")
            stored = names.get_name(name, suffixes) or names.get_name(f"model.{name}", suffixes)
        if stored and all(stored != other for other, _, _ in tensors.values()):
            tensors[name] = (stored, kind, gguf.quantize(tensor.float().numpy(), kind))
    save_gguf(path, architecture, tensors)


def single_tensors(out: Path) -> None:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    random, weight = np.random.default_rng(0), torch.randn(10, 512) * torch.rand(10, 1)
    tensors = {kind.name: (kind.name, kind, gguf.quantize(weight.numpy(), kind)) for kind in SIMPLE_TYPES}
    for kind, halves in K_TYPES.items():
        blocks = random.integers(0, 256, (20, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        count = (halves.stop - halves.start) // 2
        blocks[:, halves] = random.normal(0, 0.01, (20, count)).astype(np.float16).view(np.uint8)
        tensors[kind.name] = (kind.name, kind, blocks.reshape(10, -1))
    tensors["reshaped"] = ("reshaped", Type.Q4_K, tensors["Q4_K"][2].reshape(20, -1)[:10])
    save_gguf(out / "tensors.gguf", "flux", tensors)
    save_gguf(out / "q2_k.gguf", "flux", {"a": ("a", Type.Q2_K, np.zeros((2, 84), np.uint8))})

    rotated = {"format": "int8_tensorwise", "convrot": True}
    schemes = {
        "e4m3": plain_fp8(torch.float8_e4m3fn),
        "e5m2": plain_fp8(torch.float8_e5m2),
        "scaled": scaled_fp8("weight_scale"),
        "scaled_older": scaled_fp8("scale_weight"),
        "int8": int8(None, format="int8_tensorwise"),
        "convrot": int8(256, **rotated),
        "convrot_64": int8(64, **rotated, convrot_groupsize=64),
        "convrot_nested": int8(
            16, format="int8_tensorwise", params={"convrot": True, "convrot_groupsize": 16}
        ),
        "convrot_in_header": int8(4),
    }
    header = {"layers": {"convrot_in_header": rotated | {"convrot_groupsize": 4}, "scaled": "float8_e4m3fn"}}
    save_safetensors(
        out / "tensors.safetensors",
        {f"model.{name}.weight": weight for name in schemes},
        lambda name, _: schemes[name.split(".")[1]],
        _quantization_metadata=json.dumps(header),
    )
    scales = weight.abs().amax(1, keepdim=True) / 448
    rounded = {
        "original": weight,
        "nf4": dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4")),
        "fp8": (weight / scales).to(torch.float8_e4m3fn).float() * scales,
    }
    save_file(rounded, out / "rounded.safetensors")


def on_matrices(scheme: Scheme) -> Callable[[str, Tensor], Scheme | None]:
    return lambda name, tensor: scheme if name.endswith("weight") and tensor.dim() == 2 else None


def in_plain_fp8(source: Path, path: Path) -> None:
    cast = plain_fp8(torch.float8_e4m3fn)
    metadata = safe_open(source, "pt").metadata() or {}
    save_safetensors(
        path, load_file(source), lambda _, one: cast if one.is_floating_point() else None, **metadata
    )


def main(references: Path) -> None:
    torch.manual_seed(0)
    out = references / "quantized"
    out.mkdir(exist_ok=True)
    single_tensors(out)
    model_as_gguf(references / "flux1/transformer" / TRANSFORMER, out / "flux1.gguf", "flux")
    model_as_gguf(references / "flux1/text_encoder_2" / ENCODER, out / "t5.gguf", "t5encoder")
    model_as_gguf(references / "z-image/text_encoder" / ENCODER, out / "qwen3.gguf", "qwen3")
    model_as_gguf(references / "qwen-image/text_encoder" / ENCODER, out / "qwen2vl.gguf", "qwen2vl")
    in_plain_fp8(references / "krea2/transformer" / TRANSFORMER, out / "krea2.safetensors")
    convrot = int8(16, format="int8_tensorwise", convrot=True, convrot_groupsize=16)
    for name, source, scheme in [
        ("z-image", f"z-image/transformer/{TRANSFORMER}", scaled_fp8("weight_scale")),
        ("qwen-image", f"qwen-image/transformer/{TRANSFORMER}", convrot),
        ("qwen3vl", f"krea2/text_encoder/{ENCODER}", scaled_fp8("scale_weight")),
    ]:
        save_safetensors(out / f"{name}.safetensors", load_file(references / source), on_matrices(scheme))


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(Path(sys.argv[1]))
    else:
        in_plain_fp8(Path(sys.argv[1]), Path(sys.argv[2], "fp8.safetensors"))
