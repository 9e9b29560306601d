"""A trained language model's own Q, K and V, whose sinks and outliers Gaussian data lacks.

For a machine with no network: python -m archkiln.bench.activations FILE, and there
ARCHKILN_ACTIVATIONS=FILE.
"""

import os
import sys
from collections.abc import Collection
from functools import cache
from importlib import import_module
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from archkiln.bench.quality import MODEL, reference_prose

LAYERS, TOKENS = (3, 11, 19, 27), 4096


def recording_model(layers: Collection[int], tensors: dict[str, Tensor]) -> Any:
    """The model in fp32. A call leaves these layers' Q, K and V in `tensors`, named like "3.q"."""
    transformers = import_module("transformers")
    sdpa = transformers.AttentionInterface()["sdpa"]

    def attend(module: Any, *arguments: Any, **options: Any) -> Any:
        if module.layer_idx in layers:
            for name, x in zip("qkv", arguments, strict=False):
                tensors[f"{module.layer_idx}.{name}"] = x.bfloat16().contiguous()
        return sdpa(module, *arguments, **options)

    transformers.AttentionInterface.register("recording", attend)
    return transformers.AutoModel.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="recording"
    )


def run_on_prose(model: Any, tokens: int) -> None:
    tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(MODEL)
    text = reference_prose(0) + "\n\n" + reference_prose(1)
    model(**tokenizer(text, return_tensors="pt", truncation=True, max_length=tokens))


@cache
@torch.no_grad()
def _captured() -> dict[str, Tensor]:
    if path := os.environ.get("ARCHKILN_ACTIVATIONS"):
        return load_file(path)
    tensors: dict[str, Tensor] = {}
    run_on_prose(recording_model(LAYERS, tensors), TOKENS)
    return tensors


def activations(layer: int) -> tuple[Tensor, Tensor, Tensor]:
    """In bf16 on the CPU: q [1, 9, 4096, 64], and k and v with 3 heads. Attention is causal."""
    q, k, v = (_captured()[f"{layer}.{name}"] for name in "qkv")
    return q, k, v


if __name__ == "__main__":
    save_file(_captured(), sys.argv[1])
