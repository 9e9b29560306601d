"""Rotary position embedding, with an optional RMSNorm before it."""

import torch
from torch import Tensor

from archkiln.reference.adaln import normalize


def rope(
    x: Tensor,
    freqs: Tensor,
    split_half: bool = False,
    scale: Tensor | None = None,
    epsilon: float = 1e-6,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The result in `dtype`. `freqs` is [..., pairs, 2, 2]; channels past the pairs do not turn."""
    z, rot_dim = x.to(dtype), 2 * freqs.shape[-3]
    if scale is not None:
        z = normalize(z, epsilon, center=False) * scale.to(dtype)
    pair_axis = -2 if split_half else -1
    a, b = z[..., :rot_dim].unflatten(-1, (2, -1) if split_half else (-1, 2)).unbind(pair_axis)
    turned = [row[..., 0] * a + row[..., 1] * b for row in freqs.to(dtype).unbind(-2)]
    rotated = torch.stack(turned, pair_axis).reshape(*x.shape[:-1], rot_dim)
    return rotated if rot_dim == x.shape[-1] else torch.cat((rotated, z[..., rot_dim:]), -1)
