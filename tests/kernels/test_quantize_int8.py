import pytest
import torch

import archkiln as ak
from archkiln.checks.int8 import (
    activated_codes,
    activation_inputs,
    assert_quantized,
    dequantize,
    quantize,
)
from archkiln.reference import int8 as reference
from archkiln.runtime.module import module_of
from support.layouts import views
from support.machines import DTYPES


def same_bits(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("k", [1, 9, 63, 65, 129, 4096, 4224, 8192, 32768, 32776, 70001])
def test_any_width(machine, k):
    x = machine.randn(3, k)
    # The largest value of each row lies at its start, its middle and its end.
    x[[0, 1, 2], [0, k // 2, k - 1]] = 9.0
    with machine.launches() as ran:
        result = quantize(x)
    assert len(ran) == 1
    assert_quantized(result, x)


def test_rowwise_scales_are_exactly_the_largest_magnitude_over_127(anywhere):
    x = anywhere.randn(500, 8, dtype=torch.float32)
    expected = x.cpu().abs().amax(1, keepdim=True).double() / 127
    assert torch.equal(quantize(x)[1].cpu(), expected.float())


@pytest.mark.parametrize("group_size", [16, 64, 256])
def test_rotation_is_the_regular_hadamard_matrix(anywhere, group_size):
    index = torch.arange(group_size)
    digits = torch.stack([index >> shift & 3 for shift in range(0, group_size.bit_length() - 1, 2)])
    signs = (-1) ** (digits[:, :, None] + digits[:, None, :] == 3).sum(0)
    codes, scales = quantize(torch.eye(group_size, device=anywhere.device), group_size)
    assert torch.equal(codes.cpu(), (127 * signs).to(torch.int8))
    torch.testing.assert_close(scales.cpu(), torch.full((group_size, 1), group_size**-0.5 / 127))


@pytest.mark.parametrize("act", ["none", "gelu_tanh", "swiglu", "situ", "rms_norm"])
def test_every_schedule_gives_the_same_bits(machine, act):
    x, norm_weight = activation_inputs(machine, 3, 11520, act, torch.bfloat16)
    results = {}
    for schedule in machine.schedules("quantize_int8"):
        with module_of().pinned(f"quantize_int8.{schedule}"), machine.launches() as ran:
            result = activated_codes(machine, x, 256, act, norm_weight)
        results[ran.pop()] = result
    first, *others = results.values()
    assert others
    assert all(same_bits(first, other) for other in others)
    assert_quantized(first, reference.activate(x, act, norm_weight), 256)


@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu", "situ"])
@pytest.mark.parametrize("magnitude", [1e-4, 300.0])
def test_activations_hold_at_tiny_and_huge_inputs(machine, act, magnitude):
    x = machine.randn(2, 512, dtype=torch.float32) * magnitude
    assert_quantized(activated_codes(machine, x, 1, act), reference.activate(x, act))


def test_largest_fp16_rows_do_not_overflow(anywhere):
    x = anywhere.randn(4, 512).sign().half() * 65504
    x[0] = 65504 * reference.hadamard(256)[0].sign().repeat(2).to(x.device)
    codes, scales = quantize(x, 256)
    assert scales[0].item() == pytest.approx(16 * 65504 / 127)
    assert_quantized((codes, scales), x, 256)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_and_subnormal_rows_are_finite(anywhere, dtype):
    x = torch.zeros(2, 256, dtype=dtype, device=anywhere.device)
    x[1, ::3] = torch.finfo(dtype).tiny / 8
    codes, scales = quantize(x, 256)
    assert scales[0].item() == pytest.approx(1e-30)
    assert not codes[0].any()
    assert_quantized((codes, scales), x, 256)


@pytest.mark.parametrize("group_size", [1, 256])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(anywhere, group_size, poison):
    x = anywhere.randn(3, 1024)
    x[1, 700] = poison
    codes, scales = quantize(x, group_size)
    assert dequantize(codes, scales, group_size)[1].isnan().all()
    assert_quantized((codes[::2], scales[::2]), x[::2], group_size)


def test_stochastic_rounding_is_unbiased_and_keyed_by_its_seed(anywhere):
    x = torch.full((8, 2048), 0.3, device=anywhere.device)
    x[:, 0] = 127
    seed = 2**40 + 7
    codes, _ = quantize(x, seed=seed)
    assert set(codes[:, 1:].unique().tolist()) == {0, 1}
    assert codes[:, 1:].float().mean().item() == pytest.approx(0.3, abs=0.015)
    assert not torch.equal(codes[0], codes[1])
    assert not torch.equal(codes, quantize(x, seed=7)[0])
    assert torch.equal(codes, reference.quantize(x, seed=seed)[0])


def test_views_give_the_bits_of_a_packed_copy(anywhere):
    x = anywhere.randn(6, 320)
    codes, scales = quantize(x, 64)
    restored = dequantize(codes, scales, 64)
    for view in views(x):
        got_codes, got_scales = quantize(view, 64)
        assert got_codes.is_contiguous()
        assert same_bits((got_codes.view(6, 320), got_scales.view(6, 1)), (codes, scales))
    for view in views(codes):
        got = dequantize(view, scales.view(*view.shape[:-1], 1), 64)
        assert torch.equal(got.view(6, 320), restored)
    assert torch.equal(quantize(x[:1].expand(4, 320), 64)[0], codes[:1].expand(4, 320))


def test_a_row_stride_of_2_to_the_24(machine):
    rows = 131  # the last lies past 2^31 elements and 2^32 bytes
    x = torch.empty(rows, 2**24, dtype=torch.bfloat16, device=machine.device)[:, :256]
    x.copy_(machine.randn(rows, 256))
    assert_quantized(quantize(x, 256), x, 256)


def test_more_rows_than_a_short_grid_axis_holds(machine):
    x = machine.randn(65537, 16)
    codes, scales = quantize(x, 16)
    assert_quantized((codes, scales), x, 16)
    torch.testing.assert_close(
        dequantize(codes, scales, 16), reference.dequantize(codes, scales, 16)
    )


def test_empty_batches_and_single_rows(anywhere):
    codes, scales = quantize(anywhere.randn(2, 0, 64), 64)
    assert (codes.shape, scales.shape) == ((2, 0, 64), (2, 0, 1))
    assert dequantize(codes, scales, 64).shape == (2, 0, 64)
    x = anywhere.randn(64)
    assert_quantized(quantize(x, 64), x, 64)


def test_one_scale_serves_every_row(anywhere):
    codes, scale = anywhere.codes(5, 40), torch.tensor(0.25, device=anywhere.device)
    assert torch.equal(ak.dequantize_int8_simple(codes, scale), codes * 0.25)
