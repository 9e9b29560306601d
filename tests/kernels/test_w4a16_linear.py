import pytest
import torch

import archkiln as ak
from archkiln.checks.w4a16 import TOLERANCE, assert_matches, check_linear, layer, shuffled
from archkiln.reference import w4a16 as reference
from archkiln.runtime.module import module_of
from support.layouts import views
from support.machines import MANIFEST, Machine

HALVES = [torch.float16, torch.bfloat16]
GROUP_SIZES = list(MANIFEST.data["functions"]["w4a16_linear"]["arguments"]["group_size"].values())


def test_the_layout_by_hand(anywhere):
    x = torch.zeros(1, 64, dtype=torch.float16, device=anywhere.device)
    x[0, [0, 1, 63]] = x.new_tensor([1, 10, 100])
    qweight = torch.full((1, 32), 0x88, dtype=torch.uint8, device=anywhere.device)
    qweight[0, 0], qweight[0, 31] = 0xF0, 0x98
    scales, zeros = x.new_tensor([[0.5], [2]]), x.new_tensor([[1], [-0.25]])
    out = ak.gemv_awq_w4a16(x, qweight, scales, zeros, x.new_tensor([3]), 32)
    assert out.item() == (-8 * 0.5 + 1) + 10 * (7 * 0.5 + 1) + 100 * (1 * 2 - 0.25) + 3


@pytest.mark.parametrize("dtype", HALVES)
def test_every_schedule_dequantizes_every_byte_exactly(machine, dtype):
    qweight = torch.arange(256, device=machine.device).to(torch.uint8)[:, None].repeat(1, 16)
    scales = 2.0 ** torch.randint(-9, 9, (1, 256), device=machine.device).to(dtype)
    columns = reference.dequantize(qweight, scales, scales * 3).T.to(dtype)
    x = torch.eye(32, dtype=dtype, device=machine.device)
    for schedule in machine.schedules("w4a16_gemm"):
        with module_of().pinned(f"w4a16_gemm.{schedule}"):
            for k in (6, 17):
                out = ak.w4a16_linear(x[k], qweight, scales, scales * 3, group_size=32)
                assert torch.equal(out, columns[k]), schedule


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("m", [1, 16, 65])
def test_every_group_size_with_an_odd_number_of_groups(machine, group_size, m):
    k = 3 * max(group_size, 32)
    check_linear(machine.randn(m, k), layer(machine, 24, k, group_size, zeros=m != 16))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_supports_is_true_exactly_when_the_call_succeeds(anywhere, dtype):
    target = MANIFEST.targets[0]["serves"][0] if anywhere.target == "cpu" else anywhere.target
    where = {"device": "cuda"} if anywhere.device == "cuda" else {"target": target}
    beside = {size + step for size in GROUP_SIZES for step in (-1, 0, 1)} | {16, 48, 96, 512, 768}
    cases = [(size, 1536) for size in sorted(beside)]
    cases += [(size, k) for size in GROUP_SIZES for k in (0, 16, 32, 48, 96, 128)]
    answers = set()
    for group_size, k in cases:
        groups = k // group_size if group_size > 0 else 1
        x, qweight = anywhere.randn(1, k, dtype=dtype), anywhere.codes(8, k // 2)
        scales = anywhere.randn(groups, 8, dtype=dtype)
        case = {"group_size": group_size, "dtype": dtype, "m": 1, "n": 8, "k": k}
        answer = bool(ak.supports("w4a16_linear", **where, **case))
        answers.add(answer)
        assert bool(ak.supports("gemv_awq_w4a16", **where, **case)) == answer
        if answer:
            built = ak.nn.W4A16Linear.from_packed(qweight, scales, None, None, group_size)
            assert_matches(built(x), x, qweight, scales, None, None, group_size)
            continue
        with pytest.raises(ak.UnsupportedError):
            ak.w4a16_linear(x, qweight, scales, group_size=group_size)
        with pytest.raises(ak.UnsupportedError):
            ak.nn.W4A16Linear.from_packed(qweight, scales, None, None, group_size)
    assert answers == {False, dtype in HALVES}


def test_every_target_supports_the_whole_grid():
    assert {32, 64, 128, 256, -1} <= set(GROUP_SIZES)
    for target in MANIFEST.targets:
        for group_size in GROUP_SIZES:
            for dtype in HALVES:
                assert ak.supports(
                    "w4a16_linear", target=target["serves"][0], group_size=group_size, dtype=dtype
                )


@pytest.mark.parametrize(("m", "n"), [(1, 1), (2, 9), (3, 63), (9, 65), (63, 129), (129, 9)])
def test_ragged_sizes(machine, m, n):
    check_linear(machine.randn(m, 192), layer(machine, n, 192))


@pytest.mark.parametrize("k", [4096, 4224, 8192])
def test_long_reductions(machine, k):
    check_linear(machine.randn(1, k), layer(machine, 16, k, 128))


def test_one_token_gets_the_decode_kernel(machine):
    with machine.launches() as ran:
        ak.w4a16_linear(machine.randn(1, 256), **layer(machine, 32, 256))
    assert ran in ({"w4a16_gemm_dot1_bfloat16"}, {"w4a16_gemm_skinny2_bfloat16"})


@pytest.mark.parametrize("m", [1, 4, 16])
def test_rdna_decode_reads_each_weight_once_with_wide_loads(machine, m):
    if machine.emulator is None:
        pytest.skip("needs the emulator's counters")
    if machine.target == "gfx1030":
        m = min(m, 4)  # more tokens take more passes
    k, n = 2048, 32
    ak.w4a16_linear(machine.randn(m, k), **layer(machine, n, k, zeros=False, bias=False))
    (launch,) = machine.emulator.launches
    by_width = dict(launch.counters.global_load_bytes_by_width)
    # The counters do not tell tensors apart. Each group of channels in a wave reads all of x: that
    # is 2 channels for the dot products, and 16 for WMMA.
    x_bytes = 2 * m * k * n // (16 if "wmma" in launch.name else 2)
    assert by_width.pop(128) == n * k // 2 + x_bytes
    assert sum(by_width.values()) == 2 * n * k // 32  # a scale for each 32 weights


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("bias_dtype", [torch.float32, *HALVES])
def test_bias_of_any_float_type(machine, m, bias_dtype):
    weights = layer(machine, 16, 64) | {"bias": machine.randn(16, dtype=bias_dtype)}
    check_linear(machine.randn(m, 64), weights)


@pytest.mark.parametrize("m", [3, 12, 70])
def test_a_zero_row_gives_the_bias_and_a_nan_row_stays_nan(anywhere, m):
    x, weights = anywhere.randn(m, 192), layer(anywhere, 16, 192)
    x[0], x[1, 191] = 0, torch.nan
    weights["wscales"][1] = 0
    out = ak.w4a16_linear(x, **weights)
    assert torch.equal(out[0], weights["bias"])
    assert out[1].isnan().all()
    assert_matches(out[2:], x[2:], **weights)


@pytest.mark.parametrize("m", [1, 16, 70])
def test_largest_fp16_rows_and_subnormal_scales(anywhere, m):
    weights = layer(anywhere, 16, 256, dtype=torch.float16, zeros=False)
    weights["wscales"] = torch.full_like(weights["wscales"], 3 * 2.0**-24)
    assert check_linear(anywhere.randn(m, 256).sign().half() * 65504, weights).isfinite().all()


def test_input_order(anywhere):
    x, weights, order = anywhere.randn(5, 128), layer(anywhere, 16, 128), shuffled(anywhere, 128)
    assert torch.equal(check_linear(x, weights, order), ak.w4a16_linear(x[:, order], **weights))
    for outside in (-1, 128):
        order[7] = outside
        assert ak.w4a16_linear(x, **weights, input_order=order).isnan().all()


def test_views_give_the_bits_of_a_packed_copy(anywhere):
    arguments = {"x": anywhere.randn(4, 128), **layer(anywhere, 8, 128)}
    expected = ak.w4a16_linear(**arguments)
    for name in ("x", "qweight", "wscales", "wzeros"):
        for view in (view for view in views(arguments[name]) if name == "x" or view.dim() == 2):
            assert torch.equal(ak.w4a16_linear(**arguments | {name: view}).view(4, 8), expected)
    spread = arguments["bias"].repeat_interleave(2)[::2]
    assert torch.equal(ak.w4a16_linear(**arguments | {"bias": spread}), expected)
    repeated = arguments["x"][:1].expand(4, 128)
    assert torch.equal(ak.w4a16_linear(**arguments | {"x": repeated}), expected[:1].expand(4, 8))


def test_empty_inputs_and_outputs(anywhere):
    assert ak.w4a16_linear(anywhere.randn(0, 3, 64), **layer(anywhere, 8, 64)).shape == (0, 3, 8)
    assert ak.w4a16_linear(anywhere.randn(3, 64), **layer(anywhere, 0, 64)).shape == (3, 0)
    assert ak.w4a16_linear(anywhere.randn(64), **layer(anywhere, 8, 64)).shape == (8,)


@pytest.mark.parametrize(("m", "n", "reorder"), [(1, 67, False), (5, 24, True), (70, 9, False)])
def test_float32_rows_with_float16_scales(anywhere, m, n, reorder):
    weights = layer(anywhere, n, 192, dtype=torch.float16, zeros=m != 5, bias=m != 70)
    order = shuffled(anywhere, 192) if reorder else None
    x = 1e5 * anywhere.randn(m, 200, dtype=torch.float32)
    for view in (x[:, :192], x[:, 1:193], x[None, :, 8:].contiguous()):
        out = ak.w4a16_linear(view, **weights, input_order=order)
        exact = reference.product(view, *list(weights.values())[:4], order)
        assert (out.dtype, out.shape) == (torch.float32, exact.shape)
        assert (out - exact).norm() <= TOLERANCE[torch.float16] * exact.norm()


def test_float32_rows_that_are_zero_not_finite_or_absent(anywhere):
    weights = layer(anywhere, 9, 64, dtype=torch.float16)
    x = anywhere.randn(4, 64, dtype=torch.float32)
    clean = ak.w4a16_linear(x, **weights)
    x[0], x[1, 5], x[2, 63] = 0, torch.nan, -torch.inf
    out = ak.w4a16_linear(x, **weights)
    assert torch.equal(out[0], weights["bias"].float())
    assert not out[1:3].isfinite().any()
    assert torch.equal(out[3], clean[3])
    assert ak.w4a16_linear(x[:0], **weights).shape == (0, 9)
    assert ak.w4a16_linear(x, **layer(anywhere, 0, 64, dtype=torch.float16)).shape == (4, 0)


def test_gemv_awq_takes_the_type_of_its_scales(anywhere):
    x, weights = anywhere.randn(2, 3, 64, dtype=torch.float32), layer(anywhere, 8, 64)
    assert_matches(ak.gemv_awq_w4a16(x, **weights), x.bfloat16(), **weights)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("wscales", lambda t: t[:2], r"wscales should be \[4, 8\] .* but is .* \[2, 8\]"),
        ("wscales", lambda t: t.T, r"wscales should be \[4, 8\] .* but is .* \[8, 4\]"),
        ("wzeros", lambda t: t.float(), "wzeros should be torch.bfloat16 .* but is torch.float32"),
        ("qweight", lambda t: t[:, :64], r"qweight should be .* K = 256, but is .* \[8, 64\]"),
        ("qweight", lambda t: t.int(), "qweight should be int8 or uint8 .* but is torch.int32"),
        ("bias", lambda t: t[:7], r"bias should be 8 floats .* but is .* \[7\]"),
        ("x", lambda t: t.half(), "wscales should be of x's type, torch.float16, but is torch.bf"),
        ("input_order", lambda t: t.long(), r"input_order should be int32 \[256\]"),
    ],
)
def test_mismatched_arguments_are_named(anywhere, name, spoil, message):
    arguments = {"x": anywhere.randn(2, 256), **layer(anywhere, 8, 256)}
    arguments["input_order"] = shuffled(anywhere, 256)
    with pytest.raises(ValueError, match=message):
        ak.w4a16_linear(**arguments | {name: spoil(arguments[name])})


def test_compiled_graphs_leave_the_choice_of_kernel_open(machine):
    weights = layer(machine, 16, 128)
    reordered = ak.nn.W4A16Linear.from_packed(**weights, g_idx=shuffled(machine, 128) // 64)

    def model(x):
        return ak.w4a16_linear(x, **weights), ak.gemv_awq_w4a16(x, **weights), reordered(x)

    torch._dynamo.reset()
    backend = "aot_eager" if machine.emulator else "inductor"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for m in (70, 1):
        x = machine.randn(m, 128)
        with machine.launches() as ran:
            results = compiled(x)
        assert any("dot1" in name or "skinny2" in name for name in ran) == (m == 1)
        assert all(map(torch.equal, results, model(x)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_opcheck(device, request):
    place = request.getfixturevalue("gpu") if device == "cuda" else Machine("cpu", "cpu")
    arguments = (place.randn(3, 128), *layer(place, 8, 128).values(), shuffled(place, 128))
    assert ak.ops
    torch.library.opcheck(torch.ops.archkiln.w4a16_linear.default, arguments)
