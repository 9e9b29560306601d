"""What the W4A16 formats share: nibbles in words, groups and integer zero points."""

from dataclasses import dataclass
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from archkiln.checkpoints.configs import overrides
from archkiln.checkpoints.documents import Document, word
from archkiln.checkpoints.stored import Entry, Fetch, fetch_bias
from archkiln.nn import W4A16Linear
from archkiln.nn.swapping import group_sizes
from archkiln.nn.w4a16_linear import added_zeros
from archkiln.reference import w4a16 as reference

AUTO_ROUND = "auto-round"  # which writes GPTQ's tensors or AutoAWQ's
WORDS = ("I32",)
INDICES = ("I32", "I64")
MIDDLE = 8  # the zero point of a symmetric layer
FLOAT_ZEROS = "its zeros are not whole multiples of its scales"


def check_method(entry: Entry, config: Document, owner: str, name: str) -> None:
    """Other methods store tensors of the same names and shapes, and compute otherwise."""
    for key in ("quant_method", "method"):
        method = word(config.get(key) or name)
        # A config of ours can also be Nunchaku's, for other layers.
        if method not in (name, AUTO_ROUND, "svdquant"):
            raise entry.error(f"its tensors are {owner}'s, but its config's {key} is {method!r}")


def group_size_of(entry: Entry, k: int, groups: int) -> int:
    if not groups or k % groups:
        raise entry.error(f"{groups} groups do not divide its {k} columns evenly")
    if groups == 1 and k not in group_sizes("w4a16_linear"):
        return reference.WHOLE_ROWS
    return k // groups


@dataclass(frozen=True)
class Grouping:
    """A file's groups of columns, the last of which may be short, and the kernels' even ones."""

    stored: int
    size: int  # as the op takes it
    g_idx: str | None  # the tensor that gives each column's stored group


def grouping_of(entry: Entry, config: Document, k: int, count: int, g_idx: str | None) -> Grouping:
    if not k or not count:
        raise entry.error("it is empty")
    if g_idx is not None:
        ordered = entry.read(g_idx).sort().values
        stored = max(1, int((ordered == 0).sum()))
        if -(-k // stored) != count or (ordered != torch.arange(k) // stored).any():
            raise entry.error(
                f"g_idx should name each group from 0 to {count - 1} equally often, "
                "but for a short last one"
            )
    else:
        stored = _stated_size(entry, config, k, count)
    if count == 1:
        return Grouping(k, group_size_of(entry, k, 1), g_idx)
    # Smaller groups that repeat a scale hold the same weights.
    fitting = (size for size in group_sizes("w4a16_linear") if not (k % size or stored % size))
    return Grouping(stored, next(fitting, gcd(k, stored)), g_idx)


def _stated_size(entry: Entry, config: Document, k: int, count: int) -> int:
    """The shapes alone cannot tell 192 columns in groups of 128 from two groups of 96."""
    stated = (
        word(settings.get(key)).removesuffix(".0")
        for settings in (config, *overrides(config))
        for key in ("group_size", "q_group_size")
    )
    sizes = {int(size) for size in stated if size.isdecimal() and 0 < int(size) < k}
    fitting = sorted(size for size in sizes if -(-k // size) == count)
    if len(fitting) > 1:
        raise entry.error(f"its config's group sizes {fitting[0]} and {fitting[1]} both fit it")
    if not fitting and k % count:
        raise entry.error(f"no group_size in its config makes {count} groups of {k} columns")
    return fitting[0] if fitting else k // count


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
    grouping: Grouping,
) -> W4A16Linear:
    """A layer loses zeros and a g_idx that say nothing, since it is faster without them."""
    zeros = None if points is None or (points == MIDDLE).all() else added_zeros(points, scales)
    k, g_idx = 2 * qweight.shape[1], None
    width = reference.group_width(grouping.size, k)
    columns = torch.arange(k, device=qweight.device)
    if width != grouping.stored:
        source = columns[::width] // grouping.stored
        scales, zeros = scales[source], None if zeros is None else zeros[source]
    if grouping.g_idx is not None:
        g_idx = fetch(grouping.g_idx).argsort(stable=True).argsort() // width
        if (g_idx == columns // width).all():
            g_idx = None
    return W4A16Linear(qweight, scales, zeros, fetch_bias(entry, fetch), grouping.size, g_idx)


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
