"""How int8 attention conditions a head before it rounds it, from a sample of its tokens.

src/ops/int8_attention/sample.h gives the reasons for each rule.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from archkiln.reference.attention import width_for

HIDING_TERM = -9000
_SAMPLES, _LARGEST = 32, 1e15


class Recipe(NamedTuple):
    """Each is [batch, kv_heads, 1, width], but the last has one number for a head."""

    balance: Tensor  # Q is multiplied by it, and K divided
    value_sizes: Tensor  # V is divided by them, and the result multiplied
    centre: Tensor
    coarsest_step: Tensor


def rotated_together(width: int) -> int:
    return max(64, width // 2)


def _positions(tokens: int, device: torch.device) -> Tensor:
    spacing = max(1, (tokens - 1) // (_SAMPLES - 1))
    return torch.arange(min(tokens, _SAMPLES), device=device) * spacing


def _measure(x: Tensor, seen: Tensor | bool, centred: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, its energy about that or about zero, and the share of samples used."""
    used = (x.abs() < _LARGEST) & seen
    count = used.sum(2, keepdim=True)
    trimmed = count >= 8
    ends = torch.cat(
        [x.where(used, torch.inf).amin(2, True), x.where(used, -torch.inf).amax(2, True)], 2
    )

    def mean(terms: Tensor, of_ends: Tensor) -> Tensor:
        total = terms.where(used, 0).sum(2, True) - of_ends.sum(2, True).where(trimmed, 0)
        return total / (count - 2 * trimmed).clamp(min=1)

    centre = mean(x, ends) * centred
    return centre, mean((x - centre).abs(), (ends - centre).abs()).square(), count / _SAMPLES


def _excess(energy: Tensor, usual: Tensor, share: Tensor) -> Tensor:
    return (energy / usual * share).clamp(min=1).where(usual > 1e-30, 1)


def _total(x: Tensor) -> Tensor:
    return x.sum(3, keepdim=True)


def sample_heads(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, is_causal: bool
) -> Recipe:
    (batch, heads, queries, head_dim), (_, kv_heads, keys, _) = q.shape, k.shape
    sharing, width = heads // kv_heads, width_for(head_dim)
    rows, columns = _positions(queries, q.device), _positions(keys, q.device)
    in_turn = torch.arange(len(rows), device=q.device) // 4 % sharing
    samples = q.unflatten(1, (-1, sharing))[:, :, in_turn, rows], k[:, :, columns], v[:, :, columns]
    q, k, v = (pad(x.float(), (0, width - head_dim)) for x in samples)
    seen: Tensor | bool = True
    sight_varies = is_causal
    if mask is not None:
        mask = mask.expand(batch, heads, queries, keys)
        terms = mask[:, ::sharing, (columns + queries - keys).clamp(min=0), columns, None]
        seen = terms if mask.dtype is torch.bool else terms > HIDING_TERM
        sight_varies |= any(mask.shape[axis] > 1 and mask.stride(axis) for axis in (1, 2))

    centre, k_energy, k_share = _measure(k, seen, True)
    _, q_energy, q_share = _measure(q, True, False)
    in_keys = _excess(k_energy, _total(k_energy) / head_dim, k_share)
    balance = (in_keys / _excess(q_energy, _total(q_energy) / head_dim, q_share)) ** 0.25
    allowed = 0.024 if mask is None else 0.018
    coarsest = (
        allowed
        * (_total(q_energy * balance.square()) / (12 * rotated_together(width))).rsqrt()
        / abs(scale)
    )
    risky = (_total((centre / balance).square()) > 6e6 * coarsest.square()) & sight_varies
    if mask is None:
        centre = k[:, :, :1].where(risky, centre)
    else:
        centre = centre.masked_fill(risky | (k_share < 1 / 8), 0)

    _, energy, share = _measure(v, seen, False)
    geometric = energy.where(energy > 1e-30, torch.nan).log2().nanmean(3, keepdim=True).exp2()
    usual = _total(energy) / head_dim if sight_varies else geometric
    sizes = _excess(energy, 0.75 * usual, share).sqrt()
    return Recipe(balance, sizes, centre, coarsest)
