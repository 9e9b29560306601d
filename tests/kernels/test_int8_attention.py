import gc
import weakref
from dataclasses import replace

import pytest
import torch

import archkiln as ak
from archkiln.checks.attention import check_attention, error, layouts, qkv
from archkiln.reference import attention as reference
from support.machines import MANIFEST, Machine

CPU = Machine("cpu", "cpu")


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim"),
    [(1, 1, 1), (9, 63, 40), (63, 9, 65), (65, 129, 100), (129, 65, 129), (5, 64, 256)],
)
def test_ragged_lengths_and_head_sizes(somewhere, queries, keys, head_dim):
    check_attention(*qkv(somewhere, queries, keys, head_dim))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_batches_and_grouped_heads(somewhere, dtype):
    check_attention(*qkv(somewhere, 20, 70, 64, heads=6, kv_heads=2, batch=2, dtype=dtype))


@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (70, 200), (200, 70)])
def test_causal(somewhere, queries, keys):
    q, k, v = qkv(somewhere, queries, keys, 64)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    assert error(check_attention(q, k, v, is_causal=True), expected) <= 0.02


@pytest.mark.parametrize(
    "shape", [(), (72,), (9, 72), (9, 1), (2, 1, 1, 72), (3, 1, 72), (2, 3, 9, 72)]
)
def test_masks_broadcast(somewhere, shape):
    inputs = qkv(somewhere, 9, 72, 64, heads=3, batch=2)
    terms = torch.randn(shape, device=somewhere.device)
    out = check_attention(*inputs, attn_mask=terms)
    assert torch.equal(ak.int8_attention(*inputs, attn_mask=terms.expand(2, 3, 9, 72)), out)
    if shape:
        check_attention(*inputs, attn_mask=terms > -0.5)


def test_rows_that_see_nothing_or_only_late_keys(anywhere):
    q, k, v = qkv(anywhere, 4, 150, 64)
    mask = torch.zeros(4, 150, device=anywhere.device)
    mask[0], mask[1, :140], mask[2] = -torch.inf, -torch.inf, torch.finfo(torch.float32).min
    mask[3, :140] = torch.finfo(torch.float32).min
    out = check_attention(q, k, v, attn_mask=mask)
    assert not out[0, 0, 0].any()
    assert error(out[0, 0, 2], v[0, 0].float().mean(0)) <= 0.02


@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-20])
def test_any_scale(anywhere, scale):
    check_attention(*qkv(anywhere, 9, 65, 64), scale=scale)


@pytest.mark.parametrize("scale", [30.0, 1e20])
def test_a_huge_scale_picks_the_best_key(anywhere, scale):
    _, k, v = qkv(anywhere, 1, 200, 64)
    assert error(ak.int8_attention(k[:, :, ::9], k, v, scale=scale), v[:, :, ::9]) <= 0.02


def test_very_low_logits_are_not_mistaken_for_masked(anywhere):
    q, k, v = qkv(anywhere, 9, 200, 64)
    out = ak.int8_attention(q.fill_(448), k.fill_(-1880), v)
    assert error(out, v.float().mean(2, keepdim=True).expand_as(out)) <= 0.02


def test_zero_and_subnormal_inputs(anywhere):
    q, k, v = qkv(anywhere, 9, 330, 64)
    q[:, :, 0], v[..., 3] = 0, 0
    q[:, :, 1] *= 1e-39
    v[..., 4] *= 1e-39
    assert not check_attention(q, k, v)[..., 3].any()
    check_attention(q, k.zero_(), v)


def test_the_largest_fp16_values_stay_finite(anywhere):
    q, k, v = qkv(anywhere, 9, 200, 64, dtype=torch.float16)
    v[..., :32], v[..., 32:] = 60000, -65504
    assert torch.equal(ak.int8_attention(q, k, v), v[:, :, :9])


def test_nan_reaches_the_outputs_that_depend_on_it(anywhere):
    q, k, v = qkv(anywhere, 9, 200, 64, heads=4)
    q[0, 0, 2, 5] = k[0, 1, 70, 5] = v[0, 2, 7, 5] = torch.nan
    expected = torch.zeros_like(q, dtype=torch.bool)
    expected[0, 0, 2] = expected[0, 1] = expected[0, 2] = True
    assert torch.equal(ak.int8_attention(q, k, v).isnan(), expected)


def test_a_sink_does_not_round_the_other_keys_away(somewhere):
    q, k, v = qkv(somewhere, 16, 16001, 64)
    q[..., 0], k[..., 0] = 4, 0
    k[:, :, 0] = 0
    k[:, :, 0, 0] = 16
    v[:, :, 1:] += 1
    check_attention(q, k, v)


@pytest.mark.parametrize(
    ("in_queries", "in_keys"),
    [([], [4, 5, 6, 7]), ([0, 1, 2, 3], []), ([0, 1, 2, 3], [4, 5, 6, 7]), ([9], [9])],
)
def test_outlier_channels(somewhere, in_queries, in_keys):
    q, k, v = qkv(somewhere, 64, 1000, 128, heads=2, kv_heads=1)
    q[..., in_queries] *= 8
    k[..., in_keys] *= 8
    assert error(ak.int8_attention(q, k, v), reference.attention(q, k, v)) <= 0.03


def test_a_large_component_common_to_all_keys(somewhere):
    q, k, v = qkv(somewhere, 64, 500, 128)
    check_attention(q, k + 30 * somewhere.randn(128), v)


def test_views_give_the_same_bits(somewhere):
    inputs = qkv(somewhere, 9, 70, 48, heads=2)
    expected = ak.int8_attention(*inputs)
    for views in zip(*map(layouts, inputs), strict=True):
        assert torch.equal(ak.int8_attention(*views), expected)


def test_an_empty_batch(somewhere):
    inputs = qkv(somewhere, 9, 70, 64, batch=0)
    assert ak.int8_attention(*inputs).shape == (0, 1, 9, 64)
    quantized = ak.prequantize_int8_attention(*inputs)
    assert ak.int8_attention_from_prequantized(quantized).shape == (0, 1, 9, 64)


@pytest.mark.parametrize("masked", [False, True])
def test_the_split_pair_frees_its_inputs_and_gives_the_same_bits(somewhere, masked):
    inputs = qkv(somewhere, 70, 300, 72, heads=2, kv_heads=1)
    options = {"attn_mask": somewhere.randn(300), "is_causal": True} if masked else {"scale": -0.1}
    expected = ak.int8_attention(*inputs, **options)
    quantized = ak.prequantize_int8_attention(*inputs, **options)
    alive = [weakref.ref(x.untyped_storage()) for x in inputs]
    del inputs
    assert torch.equal(ak.int8_attention_from_prequantized(quantized), expected)
    gc.collect()
    assert not any(ref() for ref in alive)


@pytest.mark.parametrize(("target", "share"), [("gfx1100", 0.6), ("gfx1201", 0.4)])
def test_matrix_instructions_take_their_share_of_modelled_cycles(target, share):
    with ak.emulator.device(target, sample=True) as gpu:
        ak.int8_attention(*qkv(CPU, 128, 2048, 128))
    assert gpu.launches[-1].estimate.matrix_share >= share


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 9, 64)}, r"q should be \[B, H, L, D\]"),
        ({"q": torch.zeros(1, 2, 0, 64)}, "q should be .* no empty axis"),
        ({"k": torch.zeros(1, 2, 9, 32)}, "k should be .* D=64"),
        ({"k": torch.zeros(1, 2, 9, 64).half()}, "k should be torch.float32"),
        ({"v": torch.zeros(1, 2, 8, 64)}, r"v should be .* \[1, 2, 9, 64\]"),
        ({"v": torch.zeros(1, 2, 9, 64, device="meta")}, "v should be .* on cpu"),
        ({"q": torch.zeros(1, 3, 9, 64)}, "heads divide q's 3"),
        ({"q": torch.zeros(1, 2, 9, 64).double()}, "q should be float32, float16 or bfloat16"),
        ({"attn_mask": torch.zeros(9, 8)}, r"attn_mask should .* \[1, 2, 9, 9\]"),
        ({"attn_mask": torch.zeros(9, 9).int()}, "attn_mask, unless it is bool"),
        ({"scale": torch.nan}, "scale should be finite"),
        ({"scale": 1e39}, "scale should be finite"),
    ],
)
@pytest.mark.parametrize("function", ["int8_attention", "prequantize_int8_attention"])
def test_bad_arguments_are_named(function, change, message):
    arguments = {name: torch.zeros(1, 2, 9, 64) for name in "qkv"} | change
    with pytest.raises((ValueError, ak.UnsupportedError), match=message):
        getattr(ak, function)(**arguments)


@pytest.mark.parametrize("tokens", [64, 128])
def test_a_transposed_query_of_whole_blocks_can_be_prequantized(somewhere, tokens):
    inputs = [somewhere.randn(1, tokens, 2, 64).transpose(1, 2) for _ in "qkv"]
    assert torch.equal(split(*inputs), ak.int8_attention(*inputs))


def test_altered_prequantized_operands_are_refused():
    quantized = ak.prequantize_int8_attention(*qkv(CPU, 9, 9, 64))
    with pytest.raises(ValueError, match="quantized should be"):
        ak.int8_attention_from_prequantized(replace(quantized, keys=129))


@pytest.mark.parametrize("function", ["int8_attention", "prequantize_int8_attention"])
def test_supports_agrees_with_the_call(somewhere, function):
    target = MANIFEST.targets[0]["serves"][0]
    assert ak.supports("int8_attention", target=target, head_dim=256, dtype="float16")
    assert "head_dim" in ak.supports("int8_attention", target=target, head_dim=257).reason
    with pytest.raises(ak.UnsupportedError, match="head_dim"):
        getattr(ak, function)(*qkv(somewhere, 1, 1, 257))


def split(q, k, v, **options):
    return ak.int8_attention_from_prequantized(ak.prequantize_int8_attention(q, k, v, **options))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile_and_opcheck(device, request):
    machine = request.getfixturevalue("gpu") if device == "cuda" else CPU
    for function in (ak.int8_attention, split):
        compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
        for queries in (9, 70):
            inputs, mask = qkv(machine, queries, 65, 64, heads=2), machine.randn(queries, 65)
            expected = function(*inputs, attn_mask=mask)
            assert torch.equal(compiled(*inputs, attn_mask=mask), expected)
    ops, tensors = torch.ops.archkiln, ak.prequantize_int8_attention(*inputs).tensors
    torch.library.opcheck(ops.int8_attention.default, (*inputs, None, mask, True))
    torch.library.opcheck(ops.prequantize_int8_attention.default, (*inputs, 0.1, mask, False))
    rest = (70, 65, 64, torch.bfloat16, None, False)
    torch.library.opcheck(ops.int8_attention_from_prequantized.default, (*tensors, *rest))


@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.bfloat16), (20, torch.float32)])
def test_a_token_major_result_has_the_same_bits(anywhere, head_dim, dtype):
    q, k, v = (anywhere.randn(2, 3, tokens, head_dim, dtype=dtype) for tokens in (67, 9, 9))
    out = ak.int8_attention(q, k, v, token_major=True)
    assert out.transpose(1, 2).is_contiguous()
    assert torch.equal(out, ak.int8_attention(q, k, v))
    if anywhere.emulator is None:
        torch.library.opcheck(
            torch.ops.archkiln.int8_attention.default, (q, k, v, None, None, False, True)
        )


def test_causal_heads_are_right_in_every_band(machine):
    batch, tokens = (3, 700) if machine.takes_large_cases else (1, 130)
    q, k, v = (machine.randn(batch, 35, tokens, 16) for _ in range(3))
    out = ak.int8_attention(q, k, v, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    assert ((out - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3))).max() <= 0.02
