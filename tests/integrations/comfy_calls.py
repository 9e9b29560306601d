"""A call of each op that we register, by comfy-kitchen's names; and legal calls that we refuse."""

from functools import partial
from importlib.metadata import version
from itertools import product

import pytest
import torch

from archkiln.reference import svdquant

RELEASE = tuple(map(int, version("comfy-kitchen").split(".")[:3]))

# The release of 0.2 that brought each op, or each case below, where that is after 0.2.31.
SINCE = {
    "sol_attn": 32,
    "sol_attn_chunked": 33,
    **dict.fromkeys(
        (
            "residual",
            "a gate for each token",
            "a gate with no residual",
            "a norm weight with no norm",
        ),
        34,
    ),
    **dict.fromkeys(("int8_linear_modulated", "int8_linear_rms_modulated"), 40),
    **dict.fromkeys(("a tiled table", "head_dim"), 43),
}


def has(feature):
    return (0, 2, SINCE.get(feature, 31)) <= RELEASE


def needs(feature):
    return pytest.mark.skipif(not has(feature), reason=f"this comfy-kitchen has no {feature}")


def scales(machine, *shape, dtype=torch.float32):
    return (torch.rand(shape, device=machine.device) + 0.5).to(dtype) / 64


def int8_weight(machine):
    return {"q": machine.codes(48, 256), "scale": scales(machine, 48, 1)}


def int8_layer(machine):
    return {
        "x": machine.randn(2, 3, 256), "weight": machine.codes(48, 256),
        "weight_scale": scales(machine, 48, 1), "bias": machine.randn(48),
        "out_dtype": torch.bfloat16, "convrot": True, "convrot_groupsize": 64,
    }  # fmt: skip


def fused_int8_layer(machine):
    if not has("residual"):
        return int8_layer(machine) | {"input_act": "gelu_tanh"}
    return int8_layer(machine) | {
        "input_act": "rms_norm", "input_act_weight": machine.randn(256), "input_act_eps": 0.5,
        "residual": machine.randn(2, 3, 48), "residual_scale": machine.randn(48),
    }  # fmt: skip


def modulated(machine):
    return int8_layer(machine) | {"modulation_scale": machine.randn(1, 1, 256)}


def embedding(machine):
    indices = torch.randint(48, (2, 5), device=machine.device)
    return int8_weight(machine) | {"indices": indices, "group_size": 256, "output_dtype_code": 2}


def svdquant_layer(machine):
    return {
        "wgt": machine.codes(256, 64), "wscales": scales(machine, 2, 256, dtype=torch.bfloat16),
        "smooth": 64 * scales(machine, 128, dtype=torch.bfloat16),
        "lora_down": machine.randn(128, 16) / 16, "lora_up": machine.randn(256, 16) / 16,
    }  # fmt: skip


def svdquant_quantize(machine):
    layer = svdquant_layer(machine)
    x = machine.randn(5, 128)
    return {"x": x, "smooth": layer["smooth"], "lora_down": layer["lora_down"], "pad_size": 16}


def svdquant_product(machine):
    layer = svdquant_layer(machine)
    return {name: layer[name] for name in ("wgt", "wscales", "lora_up")} | {
        "act": machine.codes(16, 64), "ascales": scales(machine, 2, 16, dtype=torch.bfloat16),
        "lora_act_in": machine.randn(16, 16, dtype=torch.float32), "bias": machine.randn(256) / 64,
    }  # fmt: skip


def awq(machine, group_size=64):
    terms = (128 // group_size, 32)
    return {
        "x": machine.randn(2, 3, 128), "qweight": machine.codes(32, 64), "group_size": group_size,
        "wscales": scales(machine, *terms, dtype=torch.bfloat16),
        "wzeros": machine.randn(*terms) / 64, "bias": machine.randn(32),
    }  # fmt: skip


def sol(machine):
    q, k, v = machine.randn(3, 1, 130, 1, 128)
    return {
        "q": q, "k": k, "v": v, "tau": 1.0, "scale": None, "sink_blocks": [0, 1], "sink_q": [0, 0],
        "key_bias": None, "topk_ratio": 0.0, "tail": True, "block_len": None, "coarse_gate": None,
    }  # fmt: skip


def adaln(machine):
    scale, shift = machine.randn(2, 1, 192).chunk(2, dim=2)
    return {"x": machine.randn(2, 5, 96), "scale": scale, "shift": shift, "eps": 0.25}


def rope(op, machine):
    """On [B, H, L, D] views of a fused projection."""
    q, k, _ = machine.randn(2, 5, 3, 2, 32).permute(2, 0, 3, 1, 4)
    call = {"freqs_cis": machine.randn(1, 1, 5, 16, 2, 2, dtype=torch.float32)}
    if op.startswith("apply"):
        return call | ({"x": q} if "1" in op else {"xq": q, "xk": k})
    call["epsilon"] = 0.25
    if "1" in op:
        return call | {"x": q, "scale": machine.randn(32)}
    if "split_half" in op:
        call |= {"rot_dim": 16, "freqs_cis": call["freqs_cis"][..., :8, :, :]}
    return call | {"q": q, "k": k, "q_scale": machine.randn(32), "k_scale": machine.randn(32)}


ROPES = map("".join, product(["apply_rope", "rms_rope"], ["", "_split_half"], ["", "1"], ["", "_"]))


def codes(op, result):
    """Packed nibbles are compared as the numbers that they hold."""
    packed = op == "quantize_svdquant_w4a4" and result.dtype is torch.int8
    return svdquant.unpack(result) if packed else result


# Each with a tolerance. Eager rounds to bf16 at every step, which moves some codes by one.
CALLS = {
    "quantize_int8_rowwise": (lambda m: {"x": m.randn(2, 3, 100)}, 0.015),
    "quantize_int8_convrot_weight": (
        lambda m: {"weight": m.randn(6, 256), "group_size": 64},
        0.015,
    ),
    "dequantize_int8_simple": (int8_weight, 1e-6),
    "dequantize_int8_simple_dtype": (lambda m: int8_weight(m) | {"output_dtype_code": 1}, 1e-3),
    "dequantize_int8_convrot_weight": (lambda m: int8_weight(m) | {"group_size": 16}, 1e-6),
    "dequantize_int8_convrot_weight_dtype": (
        lambda m: int8_weight(m) | {"group_size": 256, "output_dtype_code": 2},
        1e-3,
    ),
    "dequantize_int8_embedding": (embedding, 1e-3),
    "int8_linear": (fused_int8_layer, 0.015),
    "int8_linear_modulated": (modulated, 0.015),
    "int8_linear_rms_modulated": (
        lambda m: modulated(m) | {"norm_weight": m.randn(256), "norm_eps": 0.5},
        0.015,
    ),
    "quantize_svdquant_w4a4": (svdquant_quantize, 0.05),
    "scaled_mm_svdquant_w4a4": (svdquant_product, 0.01),
    "gemv_awq_w4a16": (awq, 0.01),
    "sol_attn": (sol, 0.02),
    "adaln": (adaln, 0.008),
    "rms_adaln": (adaln, 0.008),
    **{op: (partial(rope, op), 0.008) for op in ROPES},
}

# The op, what changes in its call, and a part of our reason.
FALLING_THROUGH = {
    "a group of 4": ("int8_linear", lambda m, _: {"convrot_groupsize": 4}, "group_size"),
    "a gate for each token": (
        "int8_linear", lambda m, _: {"residual_scale": m.randn(2, 3, 48)}, "residual_scale",
    ),
    "a gate with no residual": ("int8_linear", lambda m, _: {"residual": None}, "go together"),
    "a norm weight with no norm": ("int8_linear", lambda m, _: {"input_act": None}, "rms_norm"),
    "a broadcast bias": ("int8_linear", lambda m, _: {"bias": m.randn(1)}, "bias"),
    "a scale for each column": (
        "dequantize_int8_simple", lambda m, _: {"scale": scales(m, 256)}, "scale",
    ),
    "a transposed weight": (
        "dequantize_int8_simple", lambda m, _: {"q": m.codes(256, 48).T}, "permuted",
    ),
    "a tiled table": (
        "dequantize_int8_embedding",
        lambda m, _: {"q": m.codes(256, 256), "scale": scales(m, 256, 1), "tiled": True},
        "tiled",
    ),
    "a scale wider than x": ("adaln", lambda m, _: {"scale": m.randn(3, 1, 1, 96)}, "scale"),
    "a negative epsilon": ("rms_rope1", lambda m, _: {"epsilon": -1e-9}, "epsilon"),
    "W4A16 groups of 16": ("gemv_awq_w4a16", lambda m, _: awq(m, 16), "group_size"),
    "two types in SVDQuant": (
        "scaled_mm_svdquant_w4a4", lambda m, call: {"lora_up": call["lora_up"].half()}, "lora_up",
    ),
}  # fmt: skip
