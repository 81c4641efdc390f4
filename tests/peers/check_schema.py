"""Checks job.toml's JSON Schema with a real validator: it takes every example, and refuses mistakes."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

from jsonschema import Draft7Validator

LEAST = "[model]\nbase = 'b'\n[[data]]\nimages = 'd'\n"
SOUND = [
    "method = 'dreambooth'\n" + LEAST,
    LEAST + "templates = ['[name]']\n[buckets]\n[train]\nlearning_rate = '1e-4'\nresolution = [512, 768]",
]
MISTAKES = ["", LEAST + "flip = 'yes'", LEAST + "[train]\nbatch = 0", LEAST + "[lora]\nrnak = 4"]


def main(coord: str) -> None:
    schema = json.loads(subprocess.run([coord, "schema"], check=True, capture_output=True).stdout)
    Draft7Validator.check_schema(schema)
    validator = Draft7Validator(schema)
    examples = [path for path in Path("docs/examples").rglob("*.toml") if path.name != "Cargo.toml"]
    assert examples
    for text in [path.read_text() for path in examples] + SOUND:
        validator.validate(tomllib.loads(text))
    for text in MISTAKES:
        assert not validator.is_valid(tomllib.loads(text)), text


if __name__ == "__main__":
    main(sys.argv[1])
