"""A mismatched argument is named, with what was expected and what came."""

import pytest
import torch

import archkiln as ak
from archkiln.checks import svdquant as svdquant_checks
from archkiln.checks.int8 import layer


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            lambda a: {"weight": a["weight"][:, :32]},
            r"weight should be int8 \[N, 64\] .* is torch.int8 \[8, 32\]",
        ),
        (lambda a: {"weight": a["weight"].half()}, r"weight should be int8 .* is torch.float16"),
        (
            lambda a: {"weight_scale": a["weight_scale"][:4]},
            r"weight_scale should be 8 floats .* \[4, 1\]",
        ),
        (lambda a: {"bias": a["bias"][:7]}, r"bias should be 8 floats .* \[7\]"),
        (
            lambda a: {"x": a["x"].double()},
            r"x should be float32, float16 or bfloat16, but is torch.float64",
        ),
        (lambda a: {"x": a["x"][0, 0]}, r"x should be a tensor with at least one axis"),
        (lambda a: {"out_dtype": torch.int32}, r"out_dtype should be float32"),
        (
            lambda a: {"convrot": True},
            r"k must be a multiple of the group size \(k=64, group_size=256\)",
        ),
        (lambda a: {"convrot": True, "convrot_groupsize": 32}, r"group_size must be one of .*=32"),
        (lambda a: {"input_act": "relu"}, r"input_act should be one of .*swiglu.* is 'relu'"),
        (lambda a: {"input_act": "swiglu"}, r"weight should be int8 \[N, 32\]"),
        (lambda a: {"input_act": "rms_norm"}, r"rms_norm needs input_act_weight"),
        (lambda a: {"input_act_weight": a["x"][0]}, r"only rms_norm takes input_act_weight"),
        (lambda a: {"residual": a["x"][:, :8]}, r"residual_scale should be 8 floats"),
        (
            lambda a: {"residual_scale": a["bias"]},
            r"residual should be floats that broadcast to \[3, 8\]",
        ),
        (
            lambda a: {"residual": a["x"], "residual_scale": a["bias"]},
            r"residual should .* is .*\[3, 64\]",
        ),
        (lambda a: {"weight_tiled": True}, r"weight_tiled is not implemented"),
        (lambda a: {"weight": a["weight"].to("meta")}, r"weight should be .* on meta"),
        (lambda a: {"bias": a["bias"].to("meta")}, r"bias should be .* on meta"),
        (lambda a: {"weight_scale": 0.5}, r"weight_scale should be a tensor, but is"),
        (lambda a: {"weight_scale": None}, r"weight_scale should be a tensor, but is"),
    ],
)
def test_int8_linear(anywhere, changes, message):
    arguments = {"x": anywhere.randn(3, 64), **layer(anywhere, 8, 64)}
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        ak.int8_linear(**arguments | changes(arguments))


def test_int8_quantizers(anywhere):
    with pytest.raises(
        ak.UnsupportedError, match=r"group_size must be one of 16, 64, 256 \(group_size=4\)"
    ):
        ak.quantize_int8_convrot(anywhere.randn(2, 64), 4)
    with pytest.raises(ak.UnsupportedError, match="seed must not be negative"):
        ak.quantize_int8_rowwise(anywhere.randn(2, 64), -1)
    with pytest.raises(ValueError, match=r"scale should be one float or \[4, 1\] .* is .*\[4\]"):
        ak.dequantize_int8_simple(anywhere.codes(4, 4), anywhere.randn(4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            lambda a: {"wscales": a["wscales"][:1]},
            r"wscales should be floats \[2, 8\] .* is .*\[1, 8\]",
        ),
        (
            lambda a: {"wgt": a["wgt"].view(torch.int32)},
            r"wgt should be int8 \[N, 64\] .* is torch.int32",
        ),
        (lambda a: {"smooth": a["smooth"][:64]}, r"smooth should be 128 floats"),
        (lambda a: {"lora_down": a["lora_down"].T}, r"lora_down should be floats \[128, "),
        (lambda a: {"lora_up": a["lora_up"][:, :8]}, r"lora_up should be floats \[8, 16\]"),
        (lambda a: {"route": "fp8"}, r"route should be one of .* is 'fp8'"),
    ],
)
def test_svdquant_linear(anywhere, changes, message):
    arguments = {"x": anywhere.randn(3, 128), **svdquant_checks.weights(anywhere, 8, 128, 16)}
    with pytest.raises((ValueError, ak.UnsupportedError), match=message):
        ak.svdquant_linear(**arguments | changes(arguments))


def test_svdquants_exact_ops(anywhere):
    with pytest.raises(ak.UnsupportedError, match=r"k must be a multiple of 64.*k=96"):
        ak.quantize_svdquant_w4a4(anywhere.randn(2, 96), anywhere.randn(96), anywhere.randn(96, 8))
    inputs = svdquant_checks.product_inputs(anywhere, 3, 128, 8, 16)
    inputs[2] = inputs[2][:1]
    with pytest.raises(ValueError, match=r"ascales should be floats \[2, 3\] .* is .*\[1, 3\]"):
        ak.scaled_mm_svdquant_w4a4(*inputs)


def test_autocast_does_not_reach_the_reference():
    q, k, v = torch.randn(3, 1, 2, 70, 64).bfloat16()
    expected = ak.int8_attention(q, k, v)
    with torch.autocast("cpu"):
        assert torch.equal(ak.int8_attention(q, k, v), expected)
