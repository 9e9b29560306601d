"""A float layer as SVDQuant's tensors: smoothing, a low-rank split, and int4 for the rest."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from archkiln.nn.rounding import InputStatistics, round_groups
from archkiln.ops.tensors import mismatch
from archkiln.reference import svdquant as reference

_OP = "SVDQuantLinear.from_float"
_SPARE_DIRECTIONS = 16
_POWER_ITERATIONS = 4
_SMOOTHING_RANGE = (2**-7, 2**7)  # keeps the smoothed factors inside fp16's normal numbers
_ROWS_AT_ONCE = 1024


def fit(
    weight: Tensor,
    bias: Tensor | None,
    rank: int,
    calibration: Tensor | Iterable[Tensor] | None,
    alpha: float,
    act_unsigned: bool,
) -> dict[str, Any]:
    """The arguments of from_packed, in the weight's type."""
    (n, k), dtype = weight.shape, weight.dtype
    if k % reference.GROUP:
        raise mismatch(_OP, "the weight", f"whole groups of {reference.GROUP} wide", weight)
    if not 0 <= rank <= min(n, k):
        raise mismatch(_OP, "rank", f"from 0 to {min(n, k)}", rank)
    if not 0 <= alpha <= 1:
        raise mismatch(_OP, "alpha", "from 0 to 1", alpha)
    if not weight.isfinite().all():
        raise mismatch(_OP, "the weight", "finite", "not")
    smooth, gram = weight.new_ones(k), None
    if calibration is not None:
        inputs = InputStatistics(_OP, weight, calibration)
        smooth = _smoothing(weight, inputs.peaks, alpha)
        gram = inputs.gram.div_(smooth).div_(smooth[:, None])
    rest = weight.float() * smooth.float()
    up, down = _leading_factors(rest, rank)
    lora_up, lora_down = up.to(dtype), (down / smooth[:, None]).to(dtype)
    # What rounding the factors lost goes into the int4 part.
    rest.addmm_(lora_up.float(), (lora_down.float() * smooth[:, None]).T, alpha=-1)
    codes, wscales, _ = round_groups(rest, reference.GROUP, dtype, symmetric=True, gram=gram)
    wgt = reference.pack(codes.view(torch.int8) - 8)
    if act_unsigned:
        # Nothing takes the shift off again at run time, so the bias does.
        shifts = reference.GELU_SHIFT / smooth.double()
        parts = zip(wgt.split(_ROWS_AT_ONCE), wscales.split(_ROWS_AT_ONCE, 1), strict=True)
        added = torch.cat([reference.dequantize_groups(*part) @ shifts for part in parts])
        bias = (-added if bias is None else bias - added).to(dtype)
    return {
        "wgt": wgt,
        "wscales": wscales,
        "smooth": smooth,
        "lora_down": lora_down,
        "lora_up": lora_up,
        "bias": None if bias is None else bias.clone(),
        "act_unsigned": act_unsigned,
    }


def _smoothing(weight: Tensor, peaks: Tensor, alpha: float) -> Tensor:
    """Moves the share `alpha` of each channel's range from the activations to the weights."""
    weight_peaks = weight.abs().amax(0).float()
    live = (peaks > 0) & (weight_peaks > 0)
    if not live.any():
        return weight.new_ones(len(peaks))
    factors: Tensor = peaks**alpha / weight_peaks ** (1 - alpha)
    factors = torch.where(live, factors / factors[live].median(), 1.0)
    return factors.clamp(*_SMOOTHING_RANGE).to(weight.dtype)


def _leading_factors(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """A near-best `up @ down.T` of this rank. It repeats, and leaves torch's generators alone."""
    width = min(rank + _SPARE_DIRECTIONS, *matrix.shape)
    start = torch.randn(
        matrix.shape[1], width, generator=torch.Generator().manual_seed(0), device="cpu"
    )
    basis = torch.linalg.qr(matrix @ start.to(matrix)).Q
    for _ in range(_POWER_ITERATIONS):
        basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ basis).Q).Q
    left, values, right = torch.linalg.svd(basis.T @ matrix, full_matrices=False)
    root = values[:rank].sqrt()
    return basis @ left[:, :rank] * root, right[:rank].T * root
