"""A few weights and activations of a trained model.

For a machine with no network: python -m support.real_model FILE, and there ARCHKILN_TEST_REAL=FILE.
"""

import os
import sys
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from archkiln.bench.activations import recording_model, run_on_prose

# Blocks 11 and 28 make and remove the massive activations of the first token.
LINEARS = [
    "0.self_attn.q_proj",
    "11.mlp.down_proj",
    "15.mlp.up_proj",
    "28.mlp.down_proj",
    "29.self_attn.o_proj",
]
ATTENTIONS = [0, 12, 29]
TOKENS = 256


@cache
@torch.no_grad()
def captured():
    if path := os.environ.get("ARCHKILN_TEST_REAL"):
        return load_file(path)
    tensors = {}
    model = recording_model(ATTENTIONS, tensors)
    for name in LINEARS:
        layer = model.layers.get_submodule(name)
        tensors[f"{name}.weight"] = layer.weight
        layer.register_forward_pre_hook(
            lambda _, x, key=f"{name}.x": tensors.update({key: x[0][0]})
        )
    run_on_prose(model, TOKENS)
    return {key: tensor.bfloat16().contiguous() for key, tensor in tensors.items()}


if __name__ == "__main__":
    save_file(captured(), sys.argv[1])
