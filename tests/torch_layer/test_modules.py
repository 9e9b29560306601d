import copy

import pytest
import torch

import archkiln as ak
from archkiln.checks.svdquant import error, weights
from support.machines import Machine

CPU = Machine("cpu", "cpu")
MAKERS = {
    "int8": lambda linear: ak.nn.Int8Linear.from_float(linear, convrot=True, convrot_groupsize=64),
    "svdquant": lambda linear: ak.nn.SVDQuantLinear.from_float(linear, rank=8),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_modules_copy_and_reload_to_the_same_bits(make):
    linear, x = torch.nn.Linear(128, 40), torch.randn(5, 128)
    before = copy.deepcopy(linear.state_dict())
    module, other = make(linear), make(torch.nn.Linear(128, 40))
    torch.testing.assert_close(linear.state_dict(), before, rtol=0, atol=0)
    other.load_state_dict(module.state_dict())
    for twin in (other, copy.deepcopy(module), make(linear)):
        assert torch.equal(twin(x), module(x))


def test_casting_leaves_int8_scales_in_fp32():
    module = MAKERS["int8"](torch.nn.Linear(128, 40))
    scales = module.weight_scale.clone()
    torch.nn.Sequential(module).bfloat16()
    assert torch.equal(module.weight_scale, scales)
    assert [module.weight.dtype, module.weight_scale.dtype, module.bias.dtype] == [
        torch.int8,
        torch.float32,
        torch.bfloat16,
    ]


def test_svdquant_gains_from_its_rank_and_from_calibration():
    linear, x = torch.nn.Linear(256, 192).requires_grad_(False), torch.randn(64, 256)
    linear.weight += torch.randn(192, 4) @ torch.randn(4, 256) / 8
    x[:, ::50] *= 100

    def error_with(**options):
        return error(ak.nn.SVDQuantLinear.from_float(linear, **options)(x), linear(x).double())

    plain, low_rank = error_with(rank=0), error_with(rank=16)
    assert low_rank < plain / 4
    assert error_with(rank=16, calibration=x.split(16)) < low_rank / 2


def test_an_unsigned_layers_bias_takes_the_shift_back():
    linear = torch.nn.Linear(256, 64, bias=False).requires_grad_(False)
    linear.weight += 0.02
    x = torch.nn.functional.gelu(torch.randn(64, 256))
    signed, unsigned = (
        error(
            ak.nn.SVDQuantLinear.from_float(linear, 0, x, act_unsigned=flag)(x), linear(x).double()
        )
        for flag in (False, True)
    )
    assert unsigned < signed < 0.1


def test_loras_are_added_and_removed_without_requantizing(anywhere):
    layer = ak.nn.SVDQuantLinear.from_packed(**weights(anywhere, 24, 128, 16, torch.float16))
    x, codes = anywhere.randn(5, 128, dtype=torch.float16), layer.weight
    base, stored = layer(x), copy.deepcopy(layer.state_dict())
    loras = {
        name: (torch.randn(rank, 128) / 11, torch.randn(24, rank))
        for name, rank in (("a", 3), ("b", 20))
    }
    for name, (down, up) in loras.items():
        layer.add_lora(down, up, 0.5, name)
    change = {
        name: 0.5 * x.double() @ (up @ down).T.to(x.device, torch.float64)
        for name, (down, up) in loras.items()
    }
    assert (layer.rank, layer.weight is codes) == (39, True)
    assert error(layer(x), base + change["a"] + change["b"]) < 1e-3
    layer.remove_lora("a")
    assert error(layer(x), base + change["b"]) < 1e-3
    layer.remove_lora("b")
    torch.testing.assert_close(layer.state_dict(), stored, rtol=0, atol=0)


def test_a_bad_lora_leaves_the_layer_as_it_was():
    layer = ak.nn.SVDQuantLinear.from_packed(**weights(CPU, 24, 128, 16))
    with pytest.raises(ValueError, match=r"up should be floats \[24, 4\]"):
        layer.add_lora(torch.ones(4, 128), torch.ones(4, 24))
    with pytest.raises(ak.UnsupportedError, match="rank must be at most 1024"):
        layer.add_lora(torch.ones(1024, 128), torch.ones(24, 1024))
    with pytest.raises(ValueError, match="no LoRA called 'default'"):
        layer.remove_lora()
    assert (layer.rank, layer.lora_ranks) == (16, {})


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (96, {}, "whole groups of 64"),
        (64, {"rank": 65}, "rank should be from 0 to 40"),
        (
            64,
            {"calibration": torch.ones(3, 32)},
            r"calibration should be finite activations \[..., 64\]",
        ),
        (64, {"calibration": []}, "calibration should be activations that are not all zero"),
    ],
)
def test_svdquant_from_float_explains_bad_input(width, options, message):
    with pytest.raises(ValueError, match=message):
        ak.nn.SVDQuantLinear.from_float(torch.nn.Linear(width, 40), **options)
