"""Chooses 4-bit codes, with a scale and an integer zero point for each group of columns."""

from collections.abc import Iterable

import torch
from torch import Tensor

from archkiln.ops.tensors import mismatch

# Shares of a group's range to try. A model's largest weights matter more than their squared error
# says, so without inputs to judge by, deeper clipping makes its logits worse.
_BLIND_SHARES = (1.0, 0.98, 0.96, 0.94, 0.92)
_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84, 0.8, 0.75, 0.7)
_DAMPING = 0.1  # of the mean input energy; a few thousand samples are easy to overfit
_COLUMNS_AT_ONCE = 64
_ELEMENTS_AT_ONCE = 2**24


class InputStatistics:
    """What sample inputs, whole or in batches, say about the columns of a weight."""

    def __init__(self, op: str, weight: Tensor, samples: Tensor | Iterable[Tensor]) -> None:
        k = weight.shape[1]
        self.peaks = weight.new_zeros(k, dtype=torch.float32)
        self.gram = self.peaks.new_zeros(k, k)
        for batch in [samples] if isinstance(samples, Tensor) else samples:
            if batch.shape[-1:] != (k,) or not batch.numel() or not batch.isfinite().all():
                raise mismatch(op, "calibration", f"finite activations [..., {k}]", batch)
            rows = batch.detach().reshape(-1, k).to(self.peaks)
            self.peaks = self.peaks.maximum(rows.abs().amax(0))
            # Every token counts alike, or a few attention sinks would be all that is fitted.
            rows = torch.nn.functional.normalize(rows)
            self.gram.addmm_(rows.T, rows)
        if not self.peaks.any():
            raise mismatch(op, "calibration", "activations that are not all zero", "empty or zero")


def round_groups(
    weight: Tensor, width: int, dtype: torch.dtype, symmetric: bool, gram: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """uint8 codes [N, K], and scales and zero points [K / width, N], for (code - zero) * scale.

    With the Gram matrix of the inputs, this lowers the error of the product and not the weight's.
    """
    energy = None
    if gram is not None:
        gram = gram / gram.diagonal().mean()
        gram.diagonal().add_(_DAMPING)
        energy = gram.diagonal().reshape(-1, width)
    grids = [
        _best_grid(part.float().unflatten(1, (-1, width)), energy, dtype, symmetric)
        for part in weight.split(max(1, _ELEMENTS_AT_ONCE // weight.shape[1]))
    ]
    scales, zeros = (torch.cat(parts)[..., 0].T.contiguous() for parts in zip(*grids, strict=True))
    if gram is None:
        groups = weight.reshape(len(weight), -1, width)
        steps = _steps(groups, scales.T[..., None], zeros.T[..., None])
        codes = steps.add_(zeros.T[..., None]).flatten(1)
    else:
        codes = _compensated(weight, scales, zeros, gram)
    return codes.to(torch.uint8).contiguous(), scales.to(dtype), zeros


def _steps(values: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """The nearest code less its zero point. A scale of 0 gives 0."""
    return (values / scales).nan_to_num_(0).round_().clamp_(-zeros, 15 - zeros)


def _best_grid(
    groups: Tensor, energy: Tensor | None, dtype: torch.dtype, symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Clipping a group's largest values can gain more on the others than it loses."""
    below, above = -groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    if symmetric:
        widest, zeros = torch.maximum(below / 8, above / 7), torch.full_like(above, 8)
    else:
        widest = (below + above) / 15
        zeros = (below / widest).nan_to_num(8).round()
    best, least = widest, torch.full_like(widest, torch.inf)
    for share in _BLIND_SHARES if energy is None else _SHARES:
        scales = (widest * share).to(dtype).float()
        misses = _steps(groups, scales, zeros).mul_(scales).sub_(groups).square_()
        error = (misses if energy is None else misses.mul_(energy)).sum(2, True)
        best, least = scales.where(error < least, best), error.minimum(least)
    return best, zeros


def _compensated(weight: Tensor, scales: Tensor, zeros: Tensor, gram: Tensor) -> Tensor:
    """GPTQ (Frantar et al., 2022): the columns still to be rounded make up for each one's error.

    The busiest go first. The groups are fixed beforehand, so the layer needs no g_idx.
    """
    order = gram.diagonal().argsort(descending=True, stable=True)
    # Factoring the reversed matrix gives the inverse's upper factor without forming the inverse.
    backwards = order.flip(0)
    upper = torch.linalg.cholesky(gram[backwards][:, backwards]).flip(0, 1)
    identity = torch.eye(len(upper), device=upper.device)
    shares = torch.linalg.solve_triangular(upper, identity, upper=True)
    shares /= shares.diagonal().clone()[:, None]

    columns = weight.T[order].float().contiguous()
    groups = (order // (len(order) // len(scales))).tolist()
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(order))
        errors = torch.empty_like(columns[start:end])
        for i in range(start, end):
            column, scale, zero = columns[i], scales[groups[i]], zeros[groups[i]]
            steps = _steps(column, scale, zero)
            error = torch.addcmul(column, steps, scale, value=-1, out=errors[i - start])
            columns[i + 1 : end].addr_(shares[i, i + 1 : end], error, alpha=-1)
            torch.add(steps, zero, out=column)
        columns[end:].addmm_(shares[start:end, end:].T, errors, alpha=-1)
    return columns[order.argsort()].T
