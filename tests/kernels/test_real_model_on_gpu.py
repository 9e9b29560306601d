"""The kernels on a trained model's weights and activations, whose outliers are not Gaussian."""

import pytest
import torch

import archkiln as ak
from archkiln.checks import int8 as int8_checks
from archkiln.checks import svdquant as svdquant_checks
from archkiln.checks import w4a16 as w4a16_checks
from archkiln.reference import attention as reference
from archkiln.reference import int8_attention as rounding
from support.checkpoints import chain, error, llama, load, quantized
from support.real_model import ATTENTIONS, LINEARS, TOKENS, captured

pytestmark = pytest.mark.gpu
BATCHES = (slice(1), slice(1, 17), slice(None))  # the first token alone has the largest outliers


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=LINEARS)
def real(request, gpu, dtype):
    weight, x = (
        captured()[f"{request.param}.{part}"].to(gpu.device, dtype) for part in ("weight", "x")
    )
    model = chain(a=torch.nn.Linear(1, 1, False))
    model.a.weight = torch.nn.Parameter(weight, requires_grad=False)
    return model, x, x.double() @ weight.double().T


def typical_error(out, exact):
    """The median token's, since one token can hold most of the norm."""
    return float(((out - exact).norm(dim=1) / exact.norm(dim=1)).median())


def test_int8(real):
    model, x, exact = real
    layer = quantized(model, "int8").a
    tensors = {"weight": layer.weight, "weight_scale": layer.weight_scale, "bias": None}
    for rows in BATCHES:
        int8_checks.check_linear(x[rows], tensors, layer.convrot_groupsize)
    assert typical_error(layer(x), exact) < 0.02


def test_w4a16(real):
    model, x, exact = real
    layer = quantized(model, "w4a16", calibration=x).a
    tensors = dict(layer.state_dict(), bias=None, group_size=layer.group_size)
    for rows in BATCHES:
        w4a16_checks.check_linear(x[rows], tensors)
    assert typical_error(layer(x), exact) < 0.1


@pytest.mark.parametrize(("route", "limit"), [("w4a4", 0.2), ("int8", 0.1)])
def test_svdquant(real, gpu, route, limit):
    if not (answer := ak.supports("svdquant_linear", device=gpu.device, route=route)):
        pytest.skip(answer.reason)
    model, x, exact = real
    layer = quantized(model, "svdquant", x).a
    tensors = {
        "wgt": layer.weight,
        "wscales": layer.weight_scale,
        "smooth": layer.weight_smooth_factor,
        "lora_down": layer.weight_proj_down,
        "lora_up": layer.weight_proj_up,
    }
    for rows in BATCHES:
        out = svdquant_checks.check_layer(x[rows], tensors, route)
    assert typical_error(out, exact) < limit


@pytest.mark.parametrize("block", ATTENTIONS)
def test_int8_attention(gpu, dtype, block):
    q, k, v = (captured()[f"{block}.{part}"].to(gpu.device, dtype) for part in "qkv")
    out = ak.int8_attention(q, k, v, is_causal=True)
    rounded = rounding.quantize(q, k, v, q.shape[3] ** -0.5, None, True)
    recipes = (rounding.attend(rounded, TOKENS, TOKENS, None, 0, tile) for tile in (64, 128))
    assert min(error(out, recipe) for recipe in recipes) < 0.004
    assert error(out, reference.attention(q, k, v, is_causal=True)) < 0.03


@pytest.mark.parametrize("scheme", ["int8", "w4a16", "svdquant"])
@torch.no_grad()
def test_a_language_model_is_quantized_saved_and_loaded_on_the_gpu(gpu, tmp_path, scheme):
    model, tokens = llama(gpu.device), torch.arange(96, device=gpu.device).view(2, -1)
    exact = model(tokens).logits
    out = quantized(model, scheme, tokens)(tokens).logits
    assert error(out, exact) < 0.25
    ak.checkpoints.save(model, tmp_path)
    load(direct := llama("meta"), tmp_path, device=gpu.device)
    load(moved := llama("meta"), tmp_path)
    for other in (direct, moved.to(gpu.device)):
        assert torch.equal(other(tokens).logits, out)
