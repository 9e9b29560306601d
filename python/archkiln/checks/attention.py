"""Inputs and checks for attention, and the stored order of its codes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import archkiln as ak
from archkiln.checks.machine import Machine
from archkiln.reference import attention as reference
from archkiln.reference import int8_attention as rounding
from archkiln.runtime.module import module_of

TOLERANCE = 0.02


def qkv(
    machine: Machine,
    queries: int,
    keys: int,
    head_dim: int,
    heads: int = 1,
    kv_heads: int | None = None,
    batch: int = 1,
    dtype: torch.dtype = torch.bfloat16,
) -> tuple[Tensor, Tensor, Tensor]:
    q = machine.randn(batch, heads, queries, head_dim, dtype=dtype)
    k, v = (machine.randn(batch, kv_heads or heads, keys, head_dim, dtype=dtype) for _ in "kv")
    return q, k, v


def error(out: Tensor, expected: Tensor) -> float:
    return float((out.double() - expected.double()).norm() / expected.double().norm())


def check_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tolerance: float = TOLERANCE,
    rows: Tensor | None = None,
    **options: Any,
) -> Tensor:
    out = ak.int8_attention(q, k, v, **options)
    assert (out.shape, out.dtype, out.is_contiguous()) == (q.shape, q.dtype, True)
    expected = reference.attention(
        q,
        k,
        v,
        options.get("scale"),
        options.get("attn_mask"),
        options.get("is_causal", False),
        rows,
    )
    found = out if rows is None else out[:, :, rows]
    assert error(found, expected) <= tolerance
    # One bad row could hide in the norm of many.
    misses = (found - expected).norm(dim=-1)
    assert (misses <= 8 * tolerance * expected.norm(dim=-1).clamp(min=expected.abs().mean())).all()
    return out


def _matrix_unit(target: str) -> str:
    """It decides the order of the codes."""
    features = next(t["features"] for t in module_of().manifest.targets if t["name"] == target)
    return next((unit for unit in ("mma_sync", "wmma11", "wmma12") if unit in features), "dot4")


def _row_of_channel(target: str, channel: Tensor) -> Tensor:
    if _matrix_unit(target) == "mma_sync":
        return channel // 32 * 32 + channel % 8 // 2 * 8 + channel % 32 // 8 * 2 + channel % 2
    lanes = {"dot4": 4, "wmma11": 2, "wmma12": 1}[_matrix_unit(target)]
    return channel // (8 * lanes) * 8 * lanes + channel % 8 * lanes + channel // 8 % lanes


def natural_queries(codes: Tensor) -> Tensor:
    """[.., block, piece, row, byte] becomes [.., token, channel]."""
    pieces = codes.view(*codes.shape[:2], -1, codes.shape[3] // 16, 64, 16)
    return pieces.transpose(3, 4).reshape(codes.shape)


def natural_keys(target: str, codes: Tensor) -> Tensor:
    key = torch.arange(codes.shape[2], device=codes.device)
    lanes = 2 if _matrix_unit(target).startswith("wmma") else 4
    group = key // 16
    channel = (group // lanes * 2 + key // 8 % 2) * 8 * lanes + group % lanes * 8 + key % 8
    return natural_queries(codes)[:, :, _row_of_channel(target, channel)]


def natural_values(target: str, codes: Tensor) -> Tensor:
    width = codes.shape[3]
    words = codes.view(*codes.shape[:2], -1, 4, width, 4, 4).movedim(4, -1)
    words = words.transpose(3, 4) if _matrix_unit(target) == "mma_sync" else words
    rows = _row_of_channel(target, torch.arange(width, device=codes.device))
    return words.reshape(codes.shape)[..., rows] ^ -128


def assert_same_codes(codes: Tensor, expected: Tensor) -> None:
    """Sums in another order move a few values across a rounding boundary."""
    gaps = (codes.int() - expected.int()).abs()
    assert gaps.max() <= 1
    assert gaps.float().mean() < 0.01


def check_quantizers(
    machine: Machine,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
) -> Sequence[Tensor]:
    scale, target = -0.3, machine.target
    made = ak.prequantize_int8_attention(q, k, v, scale=scale, attn_mask=mask, is_causal=is_causal)
    found = rounding.Quantized(*made.tensors)
    expected = rounding.quantize(q, k, v, scale, mask, is_causal)
    torch.testing.assert_close(found.factors, expected.factors, rtol=1e-5, atol=0)
    assert_same_codes(natural_queries(found.q_codes), expected.q_codes)
    keys, expected_keys = rounding.Keys.of(found.blocks), rounding.Keys.of(expected.blocks)
    k_codes = natural_keys(target, keys.k_codes)
    assert_same_codes(k_codes, expected_keys.k_codes)
    assert_same_codes(natural_values(target, keys.v_codes), expected_keys.v_codes)
    steps = (found.q_scales, *keys[2:]), (expected.q_scales, *expected_keys[2:])
    torch.testing.assert_close(*steps, rtol=1e-5, atol=0)
    if found.low_bytes.numel():
        low = natural_keys(target, found.low_bytes.view_as(k_codes))
        gaps = (k_codes - expected_keys.k_codes) * 256.0 + low - expected.low_bytes.view_as(low)
        assert gaps.abs().max() <= 1
    return made.tensors


def layouts(x: Tensor) -> Iterator[Tensor]:
    """The same values in other layouts, with NaN all around them."""
    batch, heads, tokens, head_dim = x.shape

    def surrounded(*shape: int) -> Tensor:
        return x.new_full(shape, torch.nan)

    yield surrounded(batch, tokens, 3, heads, head_dim)[:, :, 1].transpose(1, 2).copy_(x)
    yield surrounded(batch, heads, tokens + 2, head_dim + 16)[:, :, 1:-1, 8:-8].copy_(x)
    yield surrounded(x.numel() + 1)[1:].view(x.shape).copy_(x)
    yield surrounded(batch, heads, head_dim, tokens).mT.copy_(x)
    yield x.as_strided(x.shape, (12345, *x.stride()[1:]))
