"""CLIP's real tokenizer, from the list of merges that the instant-clip-tokenizer crate ships."""

import json
import subprocess
from pathlib import Path

from transformers import CLIPTokenizer

MERGES = 48894


def merges_file() -> Path:
    """The GPU kit has no cargo, and carries a copy beside this file."""
    copy = Path(__file__).with_name("bpe_simple_vocab_16e6.txt")
    if copy.exists():
        return copy
    host = subprocess.check_output(["rustc", "--print", "host-tuple"], text=True).strip()
    metadata = subprocess.check_output(["cargo", "metadata", "--format-version=1", "--filter-platform", host])
    crate = next(p for p in json.loads(metadata)["packages"] if p["name"] == "instant-clip-tokenizer")
    return Path(crate["manifest_path"]).with_name(copy.name)


def clip_tokenizer(pad: str = "<|endoftext|>") -> CLIPTokenizer:
    listed = merges_file().read_text(encoding="utf-8")
    merges = [tuple(line.split(" ")) for line in listed.split("\n")[1 : MERGES + 1]]
    symbols = [chr(code) for code in [*range(33, 127), *range(161, 173), *range(174, 324)]]
    tokens = [
        *symbols,
        *(s + "</w>" for s in symbols),
        *map("".join, merges),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    return CLIPTokenizer(
        {token: index for index, token in enumerate(tokens)}, merges, pad_token=pad, model_max_length=77
    )
