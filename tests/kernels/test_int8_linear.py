import pytest
import torch

import archkiln as ak
from archkiln.checks.int8 import (
    activated_codes,
    activation_inputs,
    assert_rounds_to,
    check_linear,
    layer,
)
from archkiln.reference import int8 as reference
from archkiln.runtime.module import module_of
from support.layouts import views


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 1, 1), (2, 9, 65), (9, 63, 129), (63, 65, 9), (65, 129, 63), (129, 100, 40)],
)
def test_ragged_sizes(machine, m, k, n):
    with machine.launches() as ran:
        check_linear(machine.randn(m, k), layer(machine, n, k))
    assert any(name.startswith("int8_gemm") for name in ran)


def test_close_to_the_float_layer(anywhere):
    x, linear = anywhere.randn(2, 9, 768), torch.nn.Linear(768, 40, device=anywhere.device)
    expected = linear(x.float())
    out = ak.nn.Int8Linear.from_float(linear, convrot=True)(x)
    assert (out.dtype, out.shape) == (torch.bfloat16, (2, 9, 40))
    assert (out - expected).norm() / expected.norm() < 0.014


def test_one_token_gets_the_decode_kernel(machine):
    with machine.launches() as ran:
        ak.int8_linear(machine.randn(1, 256), **layer(machine, 32, 256))
    assert "int8_gemm_decode1_bfloat16" in ran


def test_every_schedule_gives_the_same_bits(machine):
    x, weights = machine.randn(1, 272), layer(machine, 72, 272)
    residuals = {"residual": machine.randn(1, 72), "residual_scale": machine.randn(72)}
    schedules, results = machine.schedules("int8_gemm"), []
    with machine.launches() as ran:
        for schedule in schedules:
            with module_of().pinned(f"int8_gemm.{schedule}"):
                results.append(ak.int8_linear(x, **weights, **residuals))
    assert {f"int8_gemm_{schedule}_bfloat16" for schedule in schedules} <= ran
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu", "situ", "rms_norm"])
@pytest.mark.parametrize(("k", "group_size"), [(512, 256), (100, 1)])
def test_fused_activation(machine, act, k, group_size):
    x, norm_weight = activation_inputs(machine, 9, k, act, torch.float16)
    norm_weight = None if norm_weight is None else norm_weight.float()
    weights = layer(machine, 24, k, bias=False)
    out = ak.int8_linear(
        x, **weights, convrot=group_size > 1, input_act=act, input_act_weight=norm_weight
    )
    assert out.dtype == torch.float16
    quantized = activated_codes(machine, x, group_size, act, norm_weight)
    assert_rounds_to(out, reference.product(*quantized, **weights))
    expected = reference.product(
        *reference.quantize(reference.activate(x, act, norm_weight), group_size), **weights
    )
    assert (out - expected).norm() / expected.norm() < 1e-3


@pytest.mark.parametrize("m", [1, 40])
def test_one_weight_scale_and_mixed_vector_types(machine, m):
    weights = layer(machine, 48, 64, torch.float16)
    weights["weight_scale"] = torch.tensor(0.002, device=machine.device)
    gate = machine.randn(48, dtype=torch.float32)
    check_linear(machine.randn(m, 64), weights, 64, residual=machine.randn(48), residual_scale=gate)


@pytest.mark.parametrize("act", [None, "rms_norm"])
def test_a_zero_row_gives_the_bias_and_a_nan_row_stays_nan(anywhere, act):
    x, weights = anywhere.randn(6, 256), layer(anywhere, 16, 256)
    x[1], x[4, 99] = 0, torch.nan
    norm_weight = anywhere.randn(256) if act else None
    out = ak.int8_linear(x, **weights, convrot=True, input_act=act, input_act_weight=norm_weight)
    assert torch.equal(out[1], weights["bias"])
    assert out[4].isnan().all()
    assert out[[0, 1, 2, 3, 5]].isfinite().all()


def test_largest_fp16_rows_do_not_overflow(anywhere):
    x = anywhere.randn(5, 256).sign().half() * 65504
    weights = layer(anywhere, 16, 256, torch.float16)
    weights["weight_scale"] /= 64
    assert check_linear(x, weights, 256).isfinite().all()


def test_the_longest_sum_fits(machine):
    k = 131056
    x = torch.full((1, k), -1.0, device=machine.device)
    weight = torch.full((8, k), -128, dtype=torch.int8, device=machine.device)
    out = ak.int8_linear(x, weight, torch.ones(1, device=machine.device))
    torch.testing.assert_close(out, torch.full_like(out, 128 * k))


def test_views_give_the_bits_of_a_packed_copy(anywhere):
    x, weights = anywhere.randn(6, 64), layer(anywhere, 24, 64)
    residual, gate = anywhere.randn(6, 24), anywhere.randn(24)
    arguments = {"x": x, **weights, "residual": residual, "residual_scale": gate}
    expected = ak.int8_linear(**arguments)
    for name in ("x", "weight", "residual"):
        for view in (view for view in views(arguments[name]) if view.dim() == 2):
            assert torch.equal(ak.int8_linear(**arguments | {name: view}), expected)
    for name in ("weight_scale", "bias", "residual_scale"):
        spread = arguments[name].flatten().repeat_interleave(2)[::2]
        assert torch.equal(ak.int8_linear(**arguments | {name: spread}), expected)


def test_empty_inputs_and_outputs(anywhere):
    assert ak.int8_linear(anywhere.randn(0, 3, 64), **layer(anywhere, 8, 64)).shape == (0, 3, 8)
    assert ak.int8_linear(anywhere.randn(3, 64), **layer(anywhere, 0, 64)).shape == (3, 0)
    assert ak.int8_linear(anywhere.randn(64), **layer(anywhere, 8, 64)).shape == (8,)
