"""Train the demo with coord, then check that diffusers loads all of the file and draws the subject.

python check_loading.py COORD
"""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline
from peer_lora import Complaints, all_kohya_tensors, load_pipeline
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
IMAGES = 16
JOB = f"""
[model]
base = '{ROOT / "tests/fixtures/shapes-sd"}'
[[data]]
images = '{ROOT / "docs/examples/demo/images"}'
prompt = "a photo of a sks circle"
[lora]
rank = 8
alpha = 4
[train]
steps = 400
batch = 8
learning_rate = 5e-3
text_encoder_learning_rate = 1e-3
"""


def images_with_subject(pipeline: StableDiffusionPipeline) -> int:
    """The subject is much blue around some yellow."""
    images = pipeline(
        ["a photo of a sks circle"] * IMAGES,
        num_inference_steps=30,
        guidance_scale=3,
        generator=torch.Generator().manual_seed(0),
        output_type="np",
    ).images
    red, green, blue = np.moveaxis(images * 255, -1, 0)
    blues = (blue - np.maximum(red, green) > 60).sum((1, 2))
    yellows = (np.minimum(red, green) - blue > 80).sum((1, 2))
    return int(((blues > 300) & (yellows > 80)).sum())


def check_every_tensor_arrived(pipeline: StableDiffusionPipeline, saved: dict[str, torch.Tensor]) -> None:
    """diffusers folds alpha into the factors, so each layer's whole change is compared."""
    unet, text = all_kohya_tensors(pipeline)
    loaded = unet | text
    assert unet and text
    assert set(loaded) == {name for name in saved if not name.endswith(".alpha")}
    networks = [*pipeline.unet.modules(), *pipeline.text_encoder.modules()]
    (scaling,) = {scale for layer in networks if hasattr(layer, "lora_A") for scale in layer.scaling.values()}
    for module in (name.removesuffix(".alpha") for name in saved if name.endswith(".alpha")):
        down, up = (f"{module}.lora_{part}.weight" for part in ("down", "up"))
        ours = saved[up].float().flatten(1) @ saved[down].float().flatten(1)
        ours *= saved[f"{module}.alpha"] / len(saved[down])
        theirs = loaded[up].flatten(1) @ loaded[down].flatten(1) * scaling
        assert (ours - theirs).norm() < 1e-3 * ours.norm(), module


def main(coord: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        job, result = Path(folder, "sks.toml"), Path(folder, "sks.safetensors")
        job.write_text(JOB)
        subprocess.run([coord, "run", job, "--out", folder, "--device", "cpu", "--threads", "1"], check=True)

        pipeline = load_pipeline(ROOT / "tests/fixtures/shapes-sd")
        pipeline.scheduler = DDIMScheduler.from_config(pipeline.scheduler.config)
        before = images_with_subject(pipeline)
        complaints = Complaints()
        for library in ("diffusers", "peft", "transformers"):
            logging.getLogger(library).addHandler(complaints)
        pipeline.load_lora_weights(result)
        assert not complaints.heard, complaints.heard
        saved = load_file(result)
        check_every_tensor_arrived(pipeline, saved)
        after = images_with_subject(pipeline)

    print(f"diffusers took all {len(saved)} tensors")
    print(f"the subject is in {before} of {IMAGES} images before, and {after} after")
    assert before == 0 and after >= IMAGES * 3 // 4


if __name__ == "__main__":
    main(sys.argv[1])
