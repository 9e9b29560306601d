"""RoPE and adaLN."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import archkiln
from archkiln.bench.suite import (
    OURS,
    PEER,
    Case,
    Result,
    Shape,
    Suite,
    measure,
    peer,
    relative_error,
    sampled_rows,
)
from archkiln.bench.timers import Call, host_microseconds
from archkiln.reference.adaln import adaln
from archkiln.reference.rope import rope

# As Flux, Anima, a language model and MiniMax H3 call them.
ROPE_FORMS = ("apply_rope", "apply_rope_split_half", "rms_rope", "rms_rope_split_half_")
ADALN_FORMS = ("adaln", "rms_adaln")

Made = tuple[dict[str, Call], Callable[[Any], float]]


def rotations(tokens: int, rot_dim: int, device: str) -> Tensor:
    """fp32 [tokens, rot_dim / 2, 2, 2], by the usual angles."""
    rates = 1e4 ** -(torch.arange(0, rot_dim, 2, device=device) / rot_dim)
    angles = torch.arange(tokens, device=device)[:, None] * rates
    entries = (angles.cos(), -angles.sin(), angles.sin(), angles.cos())
    return torch.stack(entries, -1).view(tokens, -1, 2, 2)


def _contenders(form: str, *arguments: Any) -> dict[str, Call]:
    libraries = {OURS: archkiln, PEER: peer()}
    return {n: partial(getattr(m, form), *arguments) for n, m in libraries.items() if m}


def _rope_arguments(form: str, shape: Shape, dtype: torch.dtype, device: str) -> tuple[Any, ...]:
    """q and k are views of one projection: [B, H, L, D] for apply_rope, and else [B, L, H, D].

    The matrices are fp32, or of q's type for the forms with a norm.
    """
    tokens, heads, head_dim = shape
    q, k, _ = torch.randn(1, tokens, 3, heads, head_dim, dtype=dtype, device=device).unbind(2)
    rot_dim = head_dim * 3 // 8 * 2 if form.endswith("_") else head_dim
    freqs = rotations(tokens, rot_dim, device)[None, :, None]
    if form == "apply_rope":
        return q.transpose(1, 2), k.transpose(1, 2), freqs.transpose(1, 2)
    if form.startswith("apply"):
        return q, k, freqs
    scales = (1 + torch.randn(head_dim, dtype=dtype, device=device) / 8 for _ in range(2))
    return q, k, freqs.to(dtype), *scales, 1e-6, *([rot_dim] if form.endswith("_") else [])


def rope_case(
    form: str, shape: Shape, dtype: torch.dtype, device: str = "cuda", packed: bool = False
) -> Case:
    def make() -> Made:
        q, k, freqs, *norm = _rope_arguments(form, shape, dtype, device)
        if packed:
            q, k, freqs = q.contiguous(), k.contiguous(), freqs.float()
        original = k.clone()

        def error_of(results: Any) -> float:
            expected = rope(original, freqs, "split" in form, *norm[1:3])
            error = relative_error(results[1], expected)
            k.copy_(original)  # an in-place form has written it
            return error

        return _contenders(form, q, k, freqs, *norm), error_of

    size = 2 * shape[0] * shape[1] * shape[2] * dtype.itemsize
    return Case(make, 0.005, size, 2 * size / 1e6)


def _adaln_arguments(shape: Shape, dtype: torch.dtype, device: str) -> tuple[Tensor, ...]:
    """Each batch item's scale and shift are slices of one modulation."""
    modulation = torch.randn(shape[0], 1, 6 * shape[2], dtype=dtype, device=device)
    return torch.randn(shape, dtype=dtype, device=device), *modulation.chunk(6, -1)[:2]


def adaln_case(form: str, shape: Shape, dtype: torch.dtype, device: str = "cuda") -> Case:
    def make() -> Made:
        x, scale, shift = _adaln_arguments(shape, dtype, device)
        return _contenders(form, x, scale, shift), lambda out: relative_error(
            sampled_rows(out[-1]),
            adaln(sampled_rows(x[-1]), scale[-1], shift[-1], center=form == "adaln"),
        )

    size = shape[0] * shape[1] * shape[2] * dtype.itemsize
    return Case(make, 0.005, size, 2 * size / 1e6)


def _each_form(
    case: Callable[..., Case], forms: Sequence[str], shapes: Sequence[Shape], dtype: torch.dtype
) -> Iterator[Result]:
    for shape in shapes:
        for form in forms:
            result = measure(shape, case(form, shape, dtype))
            yield replace(result, case=f"{result.case} {form}")


def _host(shapes: Sequence[Shape], dtype: torch.dtype) -> Iterator[Result]:
    for shape in shapes:
        arguments = {form: _rope_arguments(form, shape, dtype, "cuda") for form in ROPE_FORMS}
        arguments["adaln"] = _adaln_arguments((1, shape[0], shape[1] * shape[2]), dtype, "cuda")
        for form, given in arguments.items():
            times = host_microseconds(_contenders(form, *given), rounds=6)
            yield Result(f"{'x'.join(map(str, shape))} {form}", times)


def _rehearse(case: Callable[..., Case], form: str, shape: Shape, dtype: torch.dtype) -> float:
    drawn = case(form, shape, dtype, "cpu")
    drawn.make()[0][OURS]()
    return drawn.work


SUITES = {
    "rope": Suite(
        "RoPE of q and k, on views of one projection",
        "LxHxD",
        [(1, 32, 128), (256, 24, 128), (4608, 24, 128), (14850, 56, 128), (8192, 32, 64)],
        partial(_each_form, rope_case, ROPE_FORMS),
        "TB/s",
        partial(_rehearse, rope_case, ROPE_FORMS[-1]),
    ),
    "rope-packed": Suite(
        "RoPE of packed q and k with fp32 matrices, where comfy-kitchen is fastest",
        "LxHxD",
        [(1, 24, 128), (256, 24, 128), (1024, 24, 128), (4608, 24, 128), (16896, 24, 128)],
        partial(_each_form, partial(rope_case, packed=True), ROPE_FORMS[:3]),
        "TB/s",
    ),
    "adaln": Suite(
        "adaLN, with a scale and a shift for each batch item",
        "BxLxD",
        [(1, 1, 4096), (1, 256, 3072), (2, 4096, 3072), (1, 32760, 1536), (1, 14850, 5376)],
        partial(_each_form, adaln_case, ADALN_FORMS),
        "TB/s",
        partial(_rehearse, adaln_case, ADALN_FORMS[0]),
    ),
    "norms-host": Suite("Host cost of RoPE and adaLN", "LxHxD", [(16, 8, 128)], _host),
}
