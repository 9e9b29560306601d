"""What the W4A16 formats share: nibbles in words, groups and integer zero points."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from archkiln.checkpoints.stored import Entry, Fetch, fetch_bias
from archkiln.nn import W4A16Linear
from archkiln.nn.swapping import group_sizes
from archkiln.nn.w4a16_linear import added_zeros
from archkiln.reference import w4a16 as reference

WORDS = ("I32",)
INDICES = ("I32", "I64")
MIDDLE = 8  # the zero point of a symmetric layer
FLOAT_ZEROS = "its zeros are not whole multiples of its scales"


def group_size_of(entry: Entry, k: int, groups: int) -> int:
    if not groups or k % groups:
        raise entry.error(f"{groups} groups do not divide its {k} columns evenly")
    if groups == 1 and k not in group_sizes("w4a16_linear"):
        return reference.WHOLE_ROWS
    return k // groups


def as_bytes(words: Tensor) -> Tensor:
    # Flattened, since an axis of size 1 may have any stride and view() refuses that.
    return words.contiguous().flatten().view(torch.int8).view(*words.shape[:-1], -1)


def as_words(codes: Tensor) -> Tensor:
    return codes.contiguous().view(torch.int32)


def unpack_words(words: Tensor) -> Tensor:
    return reference.unpack(as_bytes(words))


def pack_words(nibbles: Tensor) -> Tensor:
    return as_words(reference.pack(pad(nibbles, (0, -nibbles.shape[-1] % 8))))


def paired(words: Tensor) -> Tensor:
    """From words [..., K] that hold one column each, bytes that hold two neighbouring columns.

    The result is [2, ..., K / 2, B], and [h, ..., b] comes from nibble 2b + h of the words.
    """
    low = int.from_bytes(b"\x0f" * words.itemsize, "little")
    even, odd = words[..., 0::2], words[..., 1::2]
    halves = torch.stack([even & low | (odd & low) << 4, even >> 4 & low | odd & ~low])
    return as_bytes(halves.unsqueeze(-1))


def from_zero_points(
    entry: Entry,
    fetch: Fetch,
    qweight: Tensor,
    scales: Tensor,
    points: Tensor | None,
    g_idx: Tensor | None = None,
) -> W4A16Linear:
    """A layer loses zeros and a g_idx that say nothing, since it is faster without them."""
    k, groups = 2 * qweight.shape[1], len(scales)
    zeros = None if points is None or (points == MIDDLE).all() else added_zeros(points, scales)
    if g_idx is not None and (g_idx == torch.arange(k, device=g_idx.device) // (k // groups)).all():
        g_idx = None
    bias, group_size = fetch_bias(entry, fetch), group_size_of(entry, k, groups)
    return W4A16Linear(qweight, scales, zeros, bias, group_size, g_idx)


def zero_points(layer: W4A16Linear) -> Tensor | None:
    """The integers [K / G, N] that give the layer's zeros bit for bit, if there are any."""
    scales, zeros = layer.wscales, layer.wzeros
    if zeros is None:
        return torch.full_like(scales, MIDDLE, dtype=torch.uint8)
    points = (MIDDLE - (zeros.float() / scales).nan_to_num(0)).round().clamp(0, 15)
    return points.to(torch.uint8) if torch.equal(added_zeros(points, scales), zeros) else None


def required_points(layer: W4A16Linear) -> Tensor:
    if (points := zero_points(layer)) is None:
        raise ValueError(FLOAT_ZEROS)
    return points
