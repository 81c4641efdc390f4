"""Qwen's and T5's tokenizers: small ones that need no download, and the real ones."""

import importlib.metadata
import string

from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, Qwen2Tokenizer, T5Tokenizer

# What Qwen3's template gives for one message from the user.
CHAT_TEMPLATE = (
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant\n"
    "{% if not enable_thinking %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
)
QWEN_ADDED = {
    "<|endoftext|>": 151643,
    "<|im_start|>": 151644,
    "<|im_end|>": 151645,
    "<think>": 151667,
    "</think>": 151668,
}
WORDS = (
    "a photo of sks red green circle square on black user assistant system Describe the image by detailing "
    "color shape size texture quantity text spatial relationships objects and background"
)


def qwen_tokenizer(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], added: list[str]
) -> Qwen2Tokenizer:
    vocabulary = vocabulary | {token: len(vocabulary) + index for index, token in enumerate(added)}
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=merges, chat_template=CHAT_TEMPLATE)
    tokenizer.add_tokens(added, special_tokens=True)
    return tokenizer


def small_qwen() -> Qwen2Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges: dict[tuple[str, str], None] = {}
    # Qwen-Image and Krea 2 drop 34 tokens, so the system prompt should have about that many here too.
    for word in [*("Ġ" + word for word in WORDS.split()), "user", "assistant", "system", "Describe"]:
        merges |= {(word[:length], word[length]): None for length in range(1, len(word))}
    tokens = [*alphabet, *dict.fromkeys(map("".join, merges))]
    return qwen_tokenizer(
        {token: index for index, token in enumerate(tokens)}, list(merges), list(QWEN_ADDED)
    )


def real_qwen() -> Qwen2Tokenizer:
    """Alibaba's dashscope package has the vocabulary, and transformers derives the merges from it."""
    from transformers.convert_slow_tokenizer import TikTokenConverter

    file = str(importlib.metadata.distribution("dashscope").locate_file("dashscope/resources/qwen.tiktoken"))
    vocabulary, merges = TikTokenConverter().extract_vocab_merges_from_model(file)
    by_id = {number: token for token, number in QWEN_ADDED.items()}
    added = [by_id.get(number, f"<|unused{number}|>") for number in range(len(vocabulary), max(by_id) + 1)]
    return qwen_tokenizer(vocabulary, merges, added)


def small_t5() -> T5Tokenizer:
    pieces = ["▁", *string.ascii_letters, *string.punctuation, *(f"▁{word}" for word in WORDS.split())]
    vocabulary = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")] + [(piece, -1.0) for piece in pieces]
    return T5Tokenizer(vocab=vocabulary, extra_ids=0)


def real_t5() -> T5Tokenizer:
    return AutoTokenizer.from_pretrained("google-t5/t5-small")
