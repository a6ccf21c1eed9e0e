"""Random models of real shapes, and random data for them. Nothing here needs a network."""

import json
import random
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SIZES = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "toy": ("qwen3", 320, 128, 192, 2, 4, 2),
    "Qwen2.5-1.5B": ("qwen2", 151936, 1536, 8960, 28, 12, 2),
    "Qwen3-1.7B": ("qwen3", 151936, 2048, 6144, 28, 16, 8),  # SDAR-1.7B's too.
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_model(shape: str, folder: Path, **overrides: Any) -> Path:
    """With a tokenizer that makes one token of each byte, so that a text's length is its token count."""
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|im_start|>", "<|im_end|>", "<|MASK|>"]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(symbols[256:])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML)
    tokenizer.save_pretrained(folder)

    sizes: dict[str, Any] = dict(zip(SIZES.split(), SHAPES[shape], strict=True))
    sizes |= {"head_dim": sizes["hidden_size"] // sizes["num_attention_heads"], "tie_word_embeddings": True}
    config = AutoConfig.for_model(**sizes | {"eos_token_id": tokenizer.eos_token_id} | overrides)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def letters(count: int, rng: random.Random) -> str:
    return "".join(rng.choices(string.ascii_lowercase, k=count))


def save_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
