"""Train a LoRA for SD 1.5 at full size on an NVIDIA and an AMD card, and load it in diffusers.

STAND_IN_MEMORY_MIB=4096 tests/stand-in/run python check_two_vendors.py COORD MODEL PHOTOS
"""

import logging
import sys
from pathlib import Path

sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("tests/benches", "tests/peers")]
from check_loading import check_every_tensor_arrived
from cluster import GIB, job_head, running
from peer_lora import Complaints, load_pipeline
from safetensors.torch import load_file

TRAIN = "[train]\nsteps = 3\nbatch = 2\ntext_encoder_learning_rate = 5e-5\n[cluster]\nworkers = 2"


def main(coord: Path, model: Path, photos: Path) -> None:
    with running(coord, ["--device", "nvidia:0", "--device", "amd:0", "--threads", "1"]) as cluster:
        report = cluster.submit(job_head(model, photos) + TRAIN)
        saved = load_file(cluster.folder / "out/job.safetensors")
    print(report["log"], f"losses: {report['loss']}", sep="")
    for worker in report["workers"]:
        peak, predicted = worker["peak_bytes"] / GIB, worker["predicted_bytes"] / GIB
        print(f"{worker['device']}: {worker['samples']} samples, {peak:.2f} GiB, predicted {predicted:.2f}")
        assert worker["samples"] > 0 and peak <= predicted <= 4
    assert len(report["workers"]) == 2 and "memory ran out" not in report["log"]
    assert all(tensor.any() and tensor.isfinite().all() for tensor in saved.values())

    pipeline, complaints = load_pipeline(model), Complaints()
    for library in ("diffusers", "peft", "transformers"):
        logging.getLogger(library).addHandler(complaints)
    pipeline.load_lora_weights(dict(saved))
    assert not complaints.heard, complaints.heard
    check_every_tensor_arrived(pipeline, saved)
    print(f"diffusers took all {len(saved)} tensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]))
