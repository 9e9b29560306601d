"""Compare RoPE and adaLN with their references in fp64, as tightly as fp32 arithmetic allows."""

from collections.abc import Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

import archkiln as ak
from archkiln.checks.machine import Machine
from archkiln.reference import adaln as adaln_reference
from archkiln.reference import rope as rope_reference

ROPES = [name for name in dir(ak) if name.startswith(("apply_rope", "rms_rope"))]


def assert_close(out: Tensor, exact: Tensor) -> None:
    """One rounding of each element, and fp32's error on terms as large as any in its row."""
    info = torch.finfo(out.dtype)
    assert out.shape == exact.shape
    largest = exact.abs().amax(-1, keepdim=True) if exact.numel() else 0
    allowed = exact.abs() * info.eps / 2 + largest * 2e-6 + info.tiny * info.eps
    assert ((out.double() - exact).abs() <= allowed).all()


def freqs(
    machine: Machine, *leading: int, rot_dim: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    """General matrices, so that every entry counts."""
    return machine.randn(*leading, rot_dim // 2, 2, 2, dtype=dtype)


def shuffled(machine: Machine, draw: Random, *shape: int) -> Tensor:
    """Random values, with the leading axes in a random order in memory."""
    order = [*draw.sample(range(len(shape) - 1), len(shape) - 1), len(shape) - 1]
    return machine.randn([shape[i] for i in order]).permute(*map(order.index, range(len(shape))))


def rope_arguments(
    name: str,
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """Those of these that the function takes."""
    count = 1 if "1" in name else 2
    scales = (q_scale, k_scale)[:count] if name.startswith("rms") else ()
    return (*(q, k)[:count], freqs_cis, *scales)


def check_rope(
    name: str,
    q: Tensor,
    k: Tensor,
    freqs_cis: Tensor,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    **options: Any,
) -> Sequence[Tensor]:
    pairs = [(q, q_scale), (k, q_scale if k_scale is None else k_scale)][: 1 if "1" in name else 2]
    before = [x.clone() for x, _ in pairs]
    results = getattr(ak, name)(*rope_arguments(name, q, k, freqs_cis, q_scale, k_scale), **options)
    results = [results] if torch.is_tensor(results) else results
    for (x, scale), original, out in zip(pairs, before, results, strict=True):
        scale = scale if name.startswith("rms") else None
        exact = rope_reference.rope(
            original, freqs_cis, "split" in name, scale, options.get("epsilon", 1e-6), torch.float64
        )
        assert out.dtype == x.dtype
        assert_close(out, exact)
        assert out is x if name.endswith("_") else torch.equal(x, original)
    return results


def check_adaln(name: str, x: Tensor, scale: Tensor, shift: Tensor, eps: float = 1e-06) -> Tensor:
    out: Tensor = getattr(ak, name)(x, scale, shift, eps)
    assert out.dtype == x.dtype
    assert_close(out, adaln_reference.adaln(x, scale, shift, eps, name == "adaln", torch.float64))
    return out
