"""Write transformers' token ids for awkward prompts, for crates/model/tests/tokens.rs to match.

python write_tokens.py SHAPES_SD OUT.json
"""

import json
import sys
from pathlib import Path

from clip_vocabulary import clip_tokenizer
from transformers import CLIPTokenizer

PROMPTS = [
    "",
    "a photo of sks dog",
    "  A PHOTO\tof a\n\nRed   Circle!!  ",
    "it's 1girl, (masterpiece:1.25), score_9, we'll see... 2048x1024",
    "café cafe\u0301 naïve Straße İstanbul ΟΔΥΣΣΕΥΣ",
    "柴犬の写真, фото собаки, 🐕‍🦺 ½ ①",
    "fish &amp; chips <b>\u00a0“quoted” — dash\u200b",
    "before <|endoftext|> after<|startoftext|>",
    "a very long caption, " * 30,
]


def main(shapes_sd: str, out: str) -> None:
    tokenizers = {
        "shapes": CLIPTokenizer.from_pretrained(shapes_sd, subfolder="tokenizer"),
        "clip": clip_tokenizer(),
        "open_clip": clip_tokenizer("!"),
    }
    lines = []
    for prompt in PROMPTS:
        ids = {
            name: own(prompt, padding="max_length", truncation=True).input_ids
            for name, own in tokenizers.items()
        }
        lines.append(json.dumps({"prompt": prompt, **ids}, separators=(",", ":")))
    Path(out).write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
