"""The kit's set-up and diagnostic stages.

python machine.py describe DEVICE | doctor COORD DEVICE | models FOLDER small|full|wide|deep FAMILY...
"""

import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from cluster import libtorch_for

LIBTORCH = "2.11.0"
# The libraries that the wheels bring. The driver's own, such as libcuda.so and NVML, come from the system.
FROM_WHEELS = re.compile(
    r"lib(torch|c10|cudart|cublas|cudnn|cufft|cupti|curand|cusolver|cusparse|nccl|nvJitLink|nvrtc"
    r"|amdhip64|hipblas|hiprtc|MIOpen|rccl|rocblas)"
)


def describe(device: str) -> None:
    names = ["torch", "diffusers", "peft", "transformers", "accelerate", "pillow", "torchvision"]
    found = {
        name: next((d.version for d in importlib.metadata.distributions(name=name)), "") for name in names
    }
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    print(", ".join(f"{name} {version or 'missing'}" for name, version in found.items()))
    driver = Path(
        "/proc/driver/nvidia/version" if device.startswith("nvidia") else "/sys/module/amdgpu/version"
    )
    if driver.exists():
        print(driver.read_text().splitlines()[0])
    if found["torch"].split("+")[0] != LIBTORCH or not all(found.values()):
        raise SystemExit(
            f"install torch=={LIBTORCH} for your card, with torchvision, transformers, peft and pillow"
        )


def doctor(coord: str, device: str) -> None:
    """A CUDA toolkit on the system can supply what coord's own library path lacks, and so hide a fault."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": f"{folder}/log"}
        line = [coord, "doctor", "--json", "--device", device]
        done = subprocess.run(line, env=environment, stdout=subprocess.PIPE, text=True)
        logs = "".join(path.read_text(errors="replace") for path in Path(folder).iterdir())
    for found in json.loads(done.stdout)["devices"] if done.stdout else []:
        print(json.dumps(found))
    done.check_returncode()
    loaded = {Path(os.path.abspath(path)) for path in re.findall(r"calling init: (/.*)", logs)}
    libraries = {path for path in loaded if FROM_WHEELS.match(path.name)}
    wheels = Path(os.path.abspath(libtorch_for(device))).parent
    outside = sorted(str(path) for path in libraries if not path.is_relative_to(wheels))
    if outside or not libraries:
        raise SystemExit(
            f"these did not come from PyTorch's wheels: {', '.join(outside) or 'libtorch itself'}"
        )
    print(f"all {len(libraries)} of PyTorch's libraries came from its wheels")


def models(folder: str, size: str, *families: str) -> None:
    import random_flow_model
    import random_model
    import torch

    for family in (family for family in families if not Path(folder, family, "model_index.json").exists()):
        if family in random_flow_model.FAMILIES:
            torch.set_default_dtype(torch.float32 if size == "small" else torch.bfloat16)
            random_flow_model.save(family, size, Path(folder, family), "cpu" if size == "small" else "cuda")
        else:
            # In fp32, SDXL would take 14 GB of host memory.
            torch.set_default_dtype(torch.float32 if size == "small" else torch.float16)
            random_model.save(family, Path(folder, family), small=size == "small")


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (describe, doctor, models)}
    stages[sys.argv[1]](*sys.argv[2:])
