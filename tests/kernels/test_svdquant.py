import pytest
import torch

import archkiln as ak
from archkiln.checks.svdquant import (
    check_layer,
    check_product,
    check_quantizer,
    error,
    product_inputs,
    weights,
)
from archkiln.reference import svdquant as reference
from archkiln.runtime.module import module_of
from support.layouts import views
from support.machines import DTYPES


def routes(machine, dtype=torch.bfloat16):
    int8 = ["int8"] if machine.target in ("sm90", "cpu") else []
    return ["w4a4", *int8] + ([] if dtype is torch.float32 else ["w4a16"])


def test_the_even_element_is_the_low_nibble(anywhere):
    x = torch.zeros(1, 64, dtype=torch.float16, device=anywhere.device)
    x[0, :4] = torch.tensor([7.0, -7.0, 1.0, -2.0])
    smooth = torch.full_like(x[0], 0.5)
    codes, scales, _ = ak.quantize_svdquant_w4a4(x, smooth, x.new_zeros(64, 0))
    assert (codes.shape, scales.shape) == ((256, 32), (1, 256))
    assert codes[0, :3].view(torch.uint8).tolist() == [0x97, 0xE1, 0]
    assert scales[0, 0] == 2


@pytest.mark.parametrize("unsigned", [False, True])
@pytest.mark.parametrize("m", [3, 260])
def test_group_sums_are_exact_at_the_extremes(machine, unsigned, m):
    inputs = product_inputs(machine, m, 128, 16, 0, torch.float32)
    act, wgt, ascales, wscales = inputs[:4]
    act[0], act[1], wgt[0], wgt[1] = -1, -120, -120, 0x77  # codes 15 or -1, 8 or -8, -8, and 7
    wgt[0, 5] = 0x18
    ascales.fill_(1), wscales.fill_(1)
    out = ak.scaled_mm_svdquant_w4a4(*inputs[:6], None, unsigned)
    assert torch.equal(out.double(), reference.product(*inputs[:6], None, unsigned))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "octaves"), [(torch.bfloat16, 40), (torch.float16, 18)])
def test_each_group_meets_its_own_scales_over_their_range(gpu, dtype, octaves):
    """One group of each token has codes, so no larger term can hide an error in it."""
    act, _, ascales, wscales, *_ = inputs = product_inputs(gpu, 300, 1344, 136, 0, dtype)
    inputs[6] = None
    act *= torch.arange(672).to(gpu.device) // 32 == torch.arange(300).to(gpu.device)[:, None] % 21
    ascales *= torch.exp2(-torch.randint_like(ascales, octaves))
    wscales *= torch.exp2(torch.randint_like(wscales, 12))
    clean = check_product(inputs)
    ascales[9, 7], wscales[20, 33] = torch.nan, torch.nan
    clean[7], clean[:, 33] = torch.nan, torch.nan
    out = ak.scaled_mm_svdquant_w4a4(*inputs)
    torch.testing.assert_close(out, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("rank", [0, 1, 16, 100, 256])
def test_any_rank(machine, rank):
    x, tensors = machine.randn(9, 192), weights(machine, 40, 192, rank)
    with machine.launches() as ran:
        check_quantizer(x, tensors["smooth"], tensors["lora_down"])
        check_product(product_inputs(machine, 9, 192, 41, rank, torch.float16))
        for route in routes(machine):
            check_layer(x, tensors, route)
    assert any(name.startswith("svdquant_gemm") for name in ran)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_ragged_rank_needs_no_room_for_padding(machine, monkeypatch, dtype):
    x, tensors = machine.randn(9, 192, dtype=dtype), weights(machine, 8, 192, 13, dtype)
    for padded in (True, False):
        with machine.launches() as ran:
            check_quantizer(x, tensors["smooth"], tensors["lora_down"])
        assert any(name.startswith("svdquant_pack") for name in ran) == padded
        raw = ak.launch.quantize_svdquant_w4a4
        monkeypatch.setattr(
            ak.launch, "quantize_svdquant_w4a4", lambda *given, raw=raw: raw(*given[:-1])
        )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("unsigned", [False, True])
def test_the_layer_matches_each_routes_reference(machine, dtype, unsigned):
    x, tensors = machine.randn(65, 320, dtype=dtype), weights(machine, 72, 320, 32, dtype)
    for route in routes(machine, dtype):
        check_layer(x, tensors, route, unsigned)


@pytest.mark.parametrize("unsigned", [False, True])
@pytest.mark.parametrize("large", ["none", "one", "adjacent", "scattered", "weights"])
def test_no_route_is_less_accurate_than_w4a4(anywhere, unsigned, large):
    k = 1024 if anywhere.emulator else 15360
    x, tensors = anywhere.randn(32, k), weights(anywhere, 64, k, 32)
    x = torch.nn.functional.gelu(x) if unsigned else x
    x[:, {"one": [5], "adjacent": slice(16), "scattered": slice(0, k, 97)}.get(large, [])] *= 100
    tensors["wscales"][3] *= 100 if large == "weights" else 1
    exact = reference.layer(x, **tensors, unsigned=unsigned, route="exact")

    shifted = x + reference.GELU_SHIFT * unsigned
    act, ascales, lora_act = reference.quantize(
        shifted, tensors["smooth"], tensors["lora_down"], 32, unsigned, x
    )
    rest = (tensors["wscales"], lora_act, tensors["lora_up"], tensors["bias"], unsigned)
    w4a4 = error(reference.product(act, tensors["wgt"], ascales, *rest).bfloat16(), exact)
    for route in routes(anywhere):
        out = ak.svdquant_linear(x, **tensors, act_unsigned=unsigned, route=route)
        # The w4a4 route is that reference, up to which way a few codes round.
        assert error(out, exact) <= w4a4 * {"w4a4": 1.02, "int8": 0.7, "w4a16": 0.4}[route]


def test_the_layer_says_which_route_it_takes(machine):
    layer = ak.nn.SVDQuantLinear.from_packed(**weights(machine, 64, 128, 16))
    many = "int8" if "int8" in routes(machine) else "w4a4"
    assert (layer.route(1), layer.route(600)) == ("w4a16", many)
    assert layer.route(1, torch.float32) == many
    products = {"w4a4": "svdquant_gemm", "int8": "int8_gemm", "w4a16": "w4a16_gemm"}
    for m, dtype, layer.preferred_route in (
        (1, torch.bfloat16, "fastest"),
        (1, torch.float32, "fastest"),
        (1, torch.bfloat16, "w4a4"),
        (600, torch.bfloat16, "fastest"),
        (600, torch.bfloat16, "w4a16"),
    ):
        with machine.launches() as ran:
            layer(machine.randn(m, 128, dtype=dtype))
        taken = [route for route, name in products.items() if any(name in each for each in ran)]
        assert taken == [layer.route(m, dtype)]


def test_the_w4a16_route_is_refused_or_passed_over_where_it_cannot_run(anywhere):
    for n, dtype, reason in ((9, torch.bfloat16, "multiple of 8"), (8, torch.float32, "float16")):
        x, tensors = anywhere.randn(1, 64, dtype=dtype), weights(anywhere, n, 64, 8, dtype)
        assert ak.svdquant_linear(x, **tensors).shape == (1, n)
        assert not ak.supports("svdquant_linear", target="sm90", route="w4a16", n=n, dtype=dtype)
        with pytest.raises(ak.UnsupportedError, match=f"the w4a16 route needs .*{reason}"):
            ak.svdquant_linear(x, **tensors, route="w4a16")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_w4a16_schedule_reads_signed_codes_exactly(machine, dtype):
    tensors = weights(machine, 72, 64, 0, dtype) | {"bias": None}
    tensors["wscales"].fill_(1), tensors["smooth"].fill_(1)
    x = torch.arange(64, device=machine.device).remainder(3).to(dtype)[None] - 1
    expected = x.double() @ reference.unpack(tensors["wgt"]).double().T
    for schedule in machine.schedules("w4a16_gemm"):
        with module_of().pinned(f"w4a16_gemm.{schedule}"):
            assert torch.equal(ak.svdquant_linear(x, **tensors, route="w4a16").double(), expected)


def test_smoothed_fp16_rows_below_its_range_keep_their_precision(anywhere):
    x = anywhere.randn(3, 256, dtype=torch.float16) * 2**-10
    tensors = weights(anywhere, 16, 256, 0, torch.float16) | {"bias": None}
    tensors["smooth"] *= 2**12
    tensors["wscales"] *= 2**13
    check_layer(x, tensors, "w4a16")


def test_zero_rows_groups_and_dead_channels_are_finite(anywhere):
    x, tensors = (
        anywhere.randn(4, 128, dtype=torch.float16),
        weights(anywhere, 16, 128, 8, torch.float16),
    )
    x[0], x[1, :64], x[2], tensors["smooth"][70] = 0, 0, 6e-8, 0
    codes, scales, _ = check_quantizer(x, tensors["smooth"], tensors["lora_down"])
    assert not any(zeros.any() for zeros in (codes[0], codes[1, :32], scales[:, 0]))
    for route in routes(anywhere):
        assert torch.equal(check_layer(x, tensors, route)[0], tensors["bias"])


@pytest.mark.parametrize(("dtype", "rank"), [(torch.bfloat16, 0), (torch.float16, 8)])
def test_a_nan_spoils_its_own_row_alone(anywhere, dtype, rank):
    x, tensors = anywhere.randn(3, 128, dtype=dtype), weights(anywhere, 16, 128, rank, dtype)
    x[1, 100] = torch.nan
    for route in routes(anywhere):
        out = ak.svdquant_linear(x, **tensors, route=route)
        assert out[1].isnan().all()
        assert out[::2].isfinite().all()


def test_largest_fp16_rows_do_not_overflow(anywhere):
    """Both the smoothed scales and x @ lora_down lie beyond fp16, and the output does not."""
    x = anywhere.randn(5, 256).sign().half() * 65504
    tensors = weights(anywhere, 16, 256, 16, torch.float16)
    tensors["smooth"] /= 16
    tensors["wscales"] /= 200
    tensors["lora_up"] /= 16
    for route in routes(anywhere):
        assert check_layer(x, tensors, route).isfinite().all()


def test_views_give_the_bits_of_a_packed_copy(anywhere):
    x, tensors = anywhere.randn(6, 128), weights(anywhere, 24, 128, 16)
    arguments = {"x": x, **tensors}
    expected = ak.svdquant_linear(**arguments)
    for name in ("x", "wgt", "wscales", "lora_down", "lora_up"):
        for view in (view for view in views(arguments[name]) if view.dim() == 2):
            assert torch.equal(ak.svdquant_linear(**arguments | {name: view}), expected)
    factors = (tensors["smooth"], tensors["lora_down"], 2)
    quantized = ak.quantize_svdquant_w4a4(x, *factors)
    for view in (view for view in views(x) if view.dim() == 2):
        assert all(
            map(torch.equal, ak.quantize_svdquant_w4a4(view, *factors, lora_x=view), quantized)
        )
    inputs = product_inputs(anywhere, 6, 128, 24, 16)
    expected = ak.scaled_mm_svdquant_w4a4(*inputs)
    for index in (0, 2, 4):
        for view in (view for view in views(inputs[index]) if view.dim() == 2):
            assert torch.equal(
                ak.scaled_mm_svdquant_w4a4(*inputs[:index], view, *inputs[index + 1 :]), expected
            )


def test_scales_of_two_types(anywhere):
    inputs = product_inputs(anywhere, 9, 128, 24, 16, torch.float16)
    inputs[2] = inputs[2].bfloat16()
    check_product(inputs)


def test_the_tile_packed_layout(anywhere):
    act, wgt, ascales, wscales, lora_act, lora_up, bias = inputs = product_inputs(
        anywhere, 3, 128, 256, 16
    )
    n, j = torch.meshgrid(torch.arange(256), torch.arange(64), indexing="ij")
    tiled_wgt = wgt.new_empty(2, 2, 32, 128)
    tiled_wgt[n // 128, j // 32, n % 128 // 4, 32 * (n % 4) + j % 32] = wgt
    tiled_scales = torch.stack([wscales[:, :128], wscales[:, 128:]])
    tiled_up = torch.stack([lora_up[:128].T, lora_up[128:].T])
    out = ak.scaled_mm_svdquant_w4a4(
        act, tiled_wgt, ascales, tiled_scales, lora_act, tiled_up, bias
    )
    assert torch.equal(out, ak.scaled_mm_svdquant_w4a4(*inputs))


def test_a_row_stride_of_2_to_the_24(machine):
    x = torch.empty(131, 2**24, dtype=torch.bfloat16, device=machine.device)[:, :64]
    x.copy_(machine.randn(131, 64))
    tensors = weights(machine, 8, 64, 8)
    check_quantizer(x, tensors["smooth"], tensors["lora_down"])
    for route in routes(machine):
        check_layer(x, tensors, route)


def test_empty_batches(anywhere):
    tensors = weights(anywhere, 8, 64, 8)
    assert ak.svdquant_linear(anywhere.randn(2, 0, 64), **tensors).shape == (2, 0, 8)
    assert check_quantizer(anywhere.randn(0, 64), tensors["smooth"], tensors["lora_down"])[
        0
    ].shape == (0, 32)
    assert check_product(product_inputs(anywhere, 0, 64, 8, 8)).shape == (0, 8)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "route"), [(4608, "w4a4"), (4608, "fastest"), (1, "w4a16"), (77, "w4a16")]
)
def test_real_sizes_are_right_and_repeatable_in_a_chain(gpu, m, route):
    """The kernels of a call run beside each other, and start before the previous call ends."""
    x, tensors = gpu.randn(m, 3072), weights(gpu, 3072, 3072, 32)
    layer = ak.nn.SVDQuantLinear.from_packed(**tensors)
    layer.preferred_route = route
    check_layer(x, tensors, layer.route(m))

    def chain(pause):
        hidden = layer(x)
        pause()
        hidden = layer(hidden)
        pause()
        act, ascales, lora_act = ak.quantize_svdquant_w4a4(
            hidden, tensors["smooth"], tensors["lora_down"]
        )
        pause()
        hidden = ak.scaled_mm_svdquant_w4a4(
            act, tensors["wgt"], ascales, tensors["wscales"], lora_act, tensors["lora_up"]
        )
        pause()
        return layer(hidden)

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(25):
        graph.replay()
        assert torch.equal(out, expected)
        assert torch.equal(chain(lambda: None), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [16, 60, 128, 264])
@pytest.mark.parametrize(("m", "k"), [(1, 15360), (2900, 4160), (6889, 8960), (17000, 4096)])
def test_the_quantizer_at_real_sizes_is_right_and_repeatable(gpu, m, k, rank):
    """The rows decide how many blocks share K."""
    x, tensors = gpu.randn(m, k), weights(gpu, 8, k, rank)
    arguments = (x, tensors["smooth"], tensors["lora_down"], 256, False, -x if rank == 60 else None)
    first = check_quantizer(*arguments)
    for _ in range(10):
        assert all(map(torch.equal, ak.quantize_svdquant_w4a4(*arguments), first))


@pytest.mark.gpu
def test_outputs_past_2_to_the_31(gpu):
    x, tensors = gpu.randn(65537, 64), weights(gpu, 32776, 64, 16)
    for route in routes(gpu):
        out = ak.svdquant_linear(x, **tensors, route=route)
        assert torch.equal(out[-130:], check_layer(x[-130:], tensors, route))
    inputs = product_inputs(gpu, 65537, 64, 32776, 16)
    tail = [
        inputs[0][-300:],
        inputs[1],
        inputs[2][:, -300:],
        inputs[3],
        inputs[4][-300:],
        *inputs[5:],
    ]
    assert torch.equal(ak.scaled_mm_svdquant_w4a4(*inputs)[-300:], check_product(tail))
