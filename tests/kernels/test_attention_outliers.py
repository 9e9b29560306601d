"""Attention on data like real models'. A row depends only on the tokens that it sees."""

import pytest
import torch

import archkiln as ak
from archkiln.bench.activations import LAYERS, activations
from archkiln.checks.attention import error, qkv
from archkiln.checks.sol import check_sol, video
from archkiln.reference import attention as reference

SPOILERS = {
    "nan": (torch.nan, torch.nan),
    "infinity": (torch.inf, -torch.inf),
    "k1000": (1000, 1),
    "v100": (1, 100),
    "tiny": (1e-6, 1e-6),
}


def drawn(machine, queries=48, **options):
    if machine.takes_large_cases:
        return qkv(machine, 4096, 4096, 128, heads=4, **options)
    return qkv(machine, queries, 200, 64, **options)


def spoiled(k, v, where, spoiler):
    pairs = zip((k, v), SPOILERS[spoiler], strict=True)
    return [torch.where(where[..., None], x * factor, x) for x, factor in pairs]


def as_mask(keep, hiding):
    return keep if hiding is None else torch.where(keep, 0.0, hiding)


def assert_rows_close(out, expected, limit):
    assert error(out, expected) <= limit
    rows = (out - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert rows.median() <= limit
    assert rows.max() <= 4 * limit


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("hiding", [None, -torch.inf, -1e4])
def test_what_is_masked_has_no_effect(anywhere, spoiler, hiding):
    q, k, v = drawn(anywhere, 16)
    keys = torch.arange(k.shape[2], device=anywhere.device)
    keep = (keys % 5 != 0) & (keys < 0.8 * len(keys))
    out = ak.int8_attention(q, *spoiled(k, v, ~keep, spoiler), attn_mask=as_mask(keep, hiding))
    assert_rows_close(out, reference.attention(q, k, v, mask=keep), 0.02)


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("axis", ["query", "head"])
def test_a_key_that_only_others_see_has_no_effect(somewhere, spoiler, axis):
    q, k, v = drawn(somewhere, kv_heads=1, **{} if somewhere.takes_large_cases else {"heads": 2})
    theirs = torch.arange(k.shape[2], device=somewhere.device) % 100 < 45
    size = q.shape[1 if axis == "head" else 2]
    ours = torch.arange(size, device=somewhere.device) % 2 == 1
    mask = (ours[:, None] != theirs)[(slice(None), None) if axis == "head" else ...]
    out = ak.int8_attention(q, *spoiled(k, v, theirs, spoiler), attn_mask=mask)
    rows = (slice(None), ours) if axis == "head" else (..., ours, slice(None))
    assert_rows_close(out[rows], reference.attention(q, k, v, mask=mask)[rows], 0.02)


def test_masked_zeros_beside_keys_with_a_large_common_component(anywhere):
    q, k, v = drawn(anywhere)
    keep = torch.arange(k.shape[2], device=anywhere.device) < k.shape[2] // 2 - 3
    k = (k + 30 * anywhere.randn(k.shape[3])) * keep[:, None]
    out = ak.int8_attention(q, k, v * keep[:, None], attn_mask=keep)
    assert_rows_close(out, reference.attention(q, k, v, mask=keep), 0.02)


@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("share", [0.3, 1])
def test_later_tokens_have_no_effect(anywhere, spoiler, share):
    q, k, v = drawn(anywhere, 200)
    first = int(share * (k.shape[2] - 1))
    later = torch.arange(k.shape[2], device=anywhere.device) >= first
    out = ak.int8_attention(q, *spoiled(k, v, later, spoiler), is_causal=True)
    expected = reference.attention(q, k, v, is_causal=True)
    assert_rows_close(out[:, :, :first], expected[:, :, :first], 0.02)
    assert out[:, :, first:].isnan().all() == (spoiler in ("nan", "infinity"))


def with_sink(q, k, v, logits, place):
    """Tokens are the last axis but one."""
    q[..., 0], k[..., 0] = 4, 0
    k[..., place, :] = 0
    k[..., place, 0] = logits / 4 * q.shape[-1] ** 0.5
    v[..., place, :] /= 50


@pytest.mark.parametrize("logits", [8, 10])
@pytest.mark.parametrize(("is_causal", "place"), [(False, 77), (True, 0)])
def test_a_sink_with_a_small_value(anywhere, logits, is_causal, place):
    q, k, v = drawn(anywhere, 200 if is_causal else 48)
    with_sink(q, k, v, logits, place)
    out = ak.int8_attention(q, k, v, is_causal=is_causal)
    assert_rows_close(out, reference.attention(q, k, v, is_causal=is_causal), 0.03)


def test_one_large_value(anywhere):
    q, k, v = drawn(anywhere)
    v[:, :, 77] *= 100
    assert_rows_close(ak.int8_attention(q, k, v), reference.attention(q, k, v), 0.03)


@pytest.mark.parametrize("size", [1e-20, 1e-9, 1e9, 1e20])
def test_values_of_any_size(somewhere, size):
    q, k, v = drawn(somewhere)
    v[:, :, 128:] *= size
    assert error(ak.int8_attention(q, k, v), reference.attention(q, k, v)) <= 0.03
    v[:, :, :128] *= size
    assert error(ak.int8_attention(q, k, v), reference.attention(q, k, v)) <= 0.02


@pytest.mark.parametrize("size", [100, 1000])
@pytest.mark.parametrize("is_causal", [False, True])
def test_fp32_keys_with_a_huge_common_component(anywhere, size, is_causal):
    q, k, v = drawn(anywhere, dtype=torch.float32)
    k += size * anywhere.randn(k.shape[3], dtype=torch.float32)
    out = ak.int8_attention(q, k, v, is_causal=is_causal)
    assert_rows_close(out, reference.attention(q, k, v, is_causal=is_causal), 0.03)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.xdist_group("activations")
def test_no_head_of_a_language_model_is_far_off(device, layer, request):
    if device == "cuda":
        request.getfixturevalue("gpu")
    q, k, v = (x.to(device) for x in activations(layer))
    out = ak.int8_attention(q, k, v, is_causal=True)
    exact = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True
    )
    assert ((out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))).max() <= 0.03


def sol_inputs(machine, **options):
    if machine.takes_large_cases:
        return video(machine, 4096, 2, 128, **options)
    q, k, v = video(machine, 450, **options)
    return q[:, :64], k, v


@pytest.mark.parametrize("hiding", [None, -1e4])
@pytest.mark.parametrize("options", [{}, {"token_aug": 64, "topk_ratio": 0.2}])
def test_sol_takes_nothing_from_masked_keys(anywhere, hiding, options):
    q, k, v = sol_inputs(anywhere)
    keys = torch.arange(k.shape[1], device=anywhere.device)
    keep = (keys % 5 != 0) & (keys < 0.7 * len(keys))
    options = {"key_bias": as_mask(keep, hiding), **options}
    out = (ak.sol_attn if anywhere.target == "cpu" else check_sol)(q, k, v, **options)
    for spoiler in ("nan", "v100"):
        assert torch.equal(ak.sol_attn(q, *spoiled(k, v, ~keep[:, None], spoiler), **options), out)


@pytest.mark.parametrize("fault", ["sink", "large value", "common component"])
@pytest.mark.parametrize("token_aug", [0, 256])
def test_sol_with_outliers(machine, fault, token_aug):
    q, k, v = sol_inputs(machine, dtype=torch.float32)
    if fault == "sink":
        with_sink(*(x.transpose(1, 2) for x in (q, k, v)), 10, 7)
    elif fault == "large value":
        v[:, 77] *= 100
    else:
        k += 1000 * machine.randn(k.shape[3], dtype=torch.float32)
    check_sol(q, k, v, sink_blocks=(0, 1), token_aug=token_aug)


def test_a_nan_in_one_of_sols_queries_stays_in_its_row(anywhere):
    q, k, v = sol_inputs(anywhere)
    q[0, 9, 0, 5] = torch.nan
    expected = q.isnan().any(3, keepdim=True).expand_as(q)
    assert torch.equal(ak.sol_attn(q, k, v, token_aug=64).isnan(), expected)
