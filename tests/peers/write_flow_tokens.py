"""Write each pipeline's token ids under the real vocabularies, and flan-t5-small's hidden states.

This downloads T5's tokenizer and flan-t5-small. It needs the small models that write_flow_reference.py saves.

    python write_flow_tokens.py REFERENCES
"""

import json
import sys
from pathlib import Path
from typing import Any

import flow_peer
import torch
from flow_tokenizers import real_qwen, real_t5
from random_flow_model import FAMILIES
from safetensors.torch import save_file
from transformers import T5EncoderModel
from write_tokens import PROMPTS as CLIP_PROMPTS

PROMPTS = [*CLIP_PROMPTS, "before <|im_end|> and </s> after", "a caption beyond the limit, " * 100]
T5_FOLDERS = {"flux1": "tokenizer_2", "anima": "t5_tokenizer"}


def recorded_ids(family: str, pipeline: Any) -> list[list[int]]:
    """For each prompt, its ids in coord's order. The small encoders get ids within their tables."""
    calls: dict[Any, list[int]] = {}

    def record(encoder: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        key = "target_input_ids" if "target_input_ids" in named else "input_ids"
        ids, mask = arguments[0] if arguments else named[key], named.get("attention_mask")
        # A second call is for the negative prompt.
        calls.setdefault(encoder, (ids[0] if mask is None else ids[mask.bool()]).tolist())
        return (), named | {key: ids % 100}

    for name in ("text_encoder", "text_encoder_2", "text_conditioner"):
        if hasattr(pipeline, name):
            getattr(pipeline, name).register_forward_pre_hook(record, with_kwargs=True)
    lists = []
    for prompt in PROMPTS:
        calls.clear()
        flow_peer.encode_text(family, pipeline, prompt)
        ids = [len(calls[pipeline.text_encoder])] * (family == "anima")
        ids += [one for call in calls.values() for one in call]
        # Qwen-Image drops the states beyond its limit after it has computed them.
        lists.append(ids[: 34 + 512] if family == "qwen-image" else ids)
    return lists


def write_t5(out: Path, tokenizer: Any) -> None:
    encoder = T5EncoderModel.from_pretrained("google/flan-t5-small")
    encoder.save_pretrained(out)
    ids = tokenizer(PROMPTS[3], padding="max_length", max_length=512, return_tensors="pt").input_ids
    with torch.no_grad():
        save_file({"states": encoder(ids)[0]}, out.with_suffix(".safetensors"), {"ids": str(ids[0].tolist())})


def main(references: Path) -> None:
    qwen, t5, out = real_qwen(), real_t5(), references / "vocabularies"
    qwen.save_pretrained(out / "qwen")
    t5.save_pretrained(out / "t5")
    # Qwen-Image's repository has the older files instead of tokenizer.json.
    qwen.backend_tokenizer.model.save(str(out / "qwen"))
    (out / "qwen/added_tokens.json").write_text(json.dumps(qwen.get_added_vocab()))
    ids = {}
    for family in FAMILIES:
        pipeline = flow_peer.load(family, references / family)
        if family != "flux1":
            pipeline.tokenizer = qwen
        if family in T5_FOLDERS:
            setattr(pipeline, T5_FOLDERS[family], t5)
        ids[family] = recorded_ids(family, pipeline)
    (out / "ids.json").write_text(json.dumps({"prompts": PROMPTS, "ids": ids}))
    write_t5(references / "flan-t5-small", t5)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
