"""Int8 attention with each rounding that the kernels make, on [batch, heads, tokens, channels].

The stored tensors have the kernels' shapes, with tokens and channels in their natural order.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from archkiln.reference.attention import BLOCK, SCORES_AT_ONCE, width_for
from archkiln.reference.attention_recipe import HIDING_TERM, Recipe, rotated_together, sample_heads

GROUP, TILE = 16, 128  # tokens whose keys, and whose values, share a step
_LEAST_STEP = 1e-30
_SIGNS = 0x6A09E667F3BC7888


def block_bytes(width: int) -> int:
    """Of a block's keys, values and steps."""
    return BLOCK * (2 * width + 8)


class Quantized(NamedTuple):
    q_codes: Tensor
    q_scales: Tensor
    factors: Tensor  # [batch, kv_heads, 2, width], for the queries and for the results
    blocks: Tensor
    low_bytes: Tensor  # has no blocks, unless there is a mask or the call is causal


class Keys(NamedTuple):
    """The contents of `blocks`. A step of its own, in a marked group or tile, is negative."""

    k_codes: Tensor
    v_codes: Tensor
    k_steps: Tensor
    v_steps: Tensor

    @staticmethod
    def of(blocks: Tensor) -> "Keys":
        codes = blocks.shape[3] // 2 - 4 * BLOCK
        k, v, k_steps, v_steps = blocks.split([codes, codes, 4 * BLOCK, 4 * BLOCK], 3)
        steps = (x.contiguous().view(torch.float32).flatten(2) for x in (k_steps, v_steps))
        return Keys(*(x.unflatten(3, (BLOCK, -1)).flatten(2, 3) for x in (k, v)), *steps)

    def stored(self) -> Tensor:
        return torch.cat([_in_blocks(x).view(torch.int8) for x in self], 3)


def _in_blocks(x: Tensor) -> Tensor:
    return torch.unflatten(x, 2, (-1, BLOCK)).flatten(3).contiguous()


@cache
def rotation(width: int) -> Tensor:
    """Signs, then Sylvester's Hadamard matrix."""
    channel = torch.arange(width)
    slot, half = (
        channel // 32 * 16 + channel % 16,
        channel // 16 % 2,
    )  # where a lane holds a channel
    shared = slot[:, None] & slot
    flips = sum((shared >> bit & 1 for bit in range(7)), _SIGNS >> slot[:, None] % 64 & 1)
    if rotated_together(width) == width:
        return 1.0 - 2 * ((flips + half[:, None] * half) % 2)
    return (1.0 - 2 * (flips % 2)) * (half[:, None] == half)


def _padded(x: Tensor, multiple: int = 1) -> Tensor:
    tokens, head_dim = x.shape[2:]
    return pad(x.float(), (0, width_for(head_dim) - head_dim, 0, -tokens % multiple))


def _rotated(x: Tensor, multiple: int) -> Tensor:
    return _padded(x, multiple) @ rotation(x.shape[3]).to(x.device)


def _magnitudes(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).nan_to_num(torch.nan, torch.nan)


def _step_for(largest: Tensor) -> Tensor:
    return (largest / 127).clamp(min=_LEAST_STEP)


def _rounded(x: Tensor) -> Tensor:
    return x.round().nan_to_num(0).clamp(-128, 127).to(torch.int8)


def _shared_by(x: Tensor, tokens: int, size: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """x in runs of `size` tokens; the live ones, their magnitudes, and each run's extremes."""
    live = (torch.arange(x.shape[2], device=x.device) < tokens).view(-1, size, 1)
    x = x.unflatten(2, (-1, size))
    own = _magnitudes(x)
    least = own.where(live, torch.inf).amin(3, keepdim=True)
    return x, live, own, least, own.amax(3, keepdim=True)


def _quantize_keys(
    k: Tensor, recipe: Recipe, may_refine: bool, is_causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    k, centred = _padded(k) / recipe.balance, (_padded(k) - recipe.centre) / recipe.balance
    x, live, own, least, largest = _shared_by(_rotated(centred, TILE), k.shape[2], GROUP)
    harmed = centred.abs().sum(3, True) > 1.4 * k.abs().sum(3, True)
    harmed = pad(harmed, (0, 0, 0, -k.shape[2] % TILE)).unflatten(2, (-1, GROUP)).any(3, True)
    refined = ((_step_for(largest) > recipe.coarsest_step[..., None]) | harmed) & may_refine
    refined[:, :, 0] |= is_causal
    apart = refined | ~(largest <= 4 * least)
    steps = _step_for(own.where(apart, largest))
    codes = _rounded(x / steps)
    low_bytes = _rounded((x / steps - codes) * 256)
    flagged = steps.view(torch.int32) & ~1 | (refined | largest.isnan() & may_refine)
    steps = (-(flagged.view(torch.float32).abs() * live)).where(apart, steps)
    return codes.flatten(2, 3), steps.flatten(2), low_bytes.flatten(2, 3)


def _quantize_values(
    v: Tensor, recipe: Recipe, masked: bool, is_causal: bool
) -> tuple[Tensor, Tensor]:
    scaled = _padded(v, TILE) / recipe.value_sizes
    x, live, own, least, largest = _shared_by(scaled, v.shape[2], TILE)
    small = least if masked else own[:, :, :, :1] if is_causal else largest
    mean, step = own.sum(3, keepdim=True) / live.sum(1, keepdim=True), _step_for(largest)
    alike = (largest <= 10 * least) & (largest <= 4 * small) & (largest <= 3 * mean)
    steps = step.where(alike & (step > 2**-24) & (step < 2**16), -_step_for(own).abs())
    return _rounded(x / steps.abs()).flatten(2, 3), steps.flatten(2)


def quantize(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor | None, is_causal: bool
) -> Quantized:
    recipe, masked = sample_heads(q, k, v, scale, mask, is_causal), mask is not None
    factors = recipe.balance.repeat_interleave(q.shape[1] // k.shape[1], 1)
    q = _rotated(_padded(q) * factors, BLOCK)
    steps = _step_for(_magnitudes(q))
    k_codes, k_steps, low_bytes = _quantize_keys(k, recipe, masked or is_causal, is_causal)
    v_codes, v_steps = _quantize_values(v, recipe, masked, is_causal)
    return Quantized(
        _rounded(q / (-steps if scale < 0 else steps)),
        steps[..., 0] * abs(scale / rotated_together(q.shape[3])),
        torch.cat(recipe[:2], 2),
        Keys(k_codes, v_codes, k_steps, v_steps).stored(),
        _in_blocks(low_bytes)[:, :, : None if masked or is_causal else 0].contiguous(),
    )


def _in_tiles(flags: Tensor, tile: int) -> Tensor:
    """[batch, heads, 1, tiles, 1]: whether any of a tile's tokens has the flag."""
    return torch.unflatten(flags, 2, (1, -1, tile)).any(4, keepdim=True)


def _weigh(logits: Tensor, v_steps: Tensor, marked: Tensor) -> Tensor:
    """What each value's code is multiplied by. The arguments are in tiles."""
    weights = (logits - logits.amax((3, 4), keepdim=True).nan_to_num(torch.nan)).exp()
    worth = weights * v_steps.abs().nan_to_num(0)
    unit = worth.amax(4, keepdim=True) / 255
    rounded = (worth / unit).nan_to_num(0).round() * unit
    mass = weights.where(marked, rounded / v_steps).sum((3, 4), keepdim=True)
    return (rounded / mass).masked_fill(mass == 0, 0)


def attend(
    quantized: Quantized,
    queries: int,
    keys: int,
    mask: Tensor | None,
    diagonal: int | None,
    tile: int = TILE,
) -> Tensor:
    """In fp32, with the padded channels. Query i sees the keys up to i + `diagonal`.

    Weights are rounded a `tile` at a time, which is 64 keys in some schedules.
    """
    q_codes, q_scales, factors, blocks, low_bytes = quantized
    (batch, heads), where = q_codes.shape[:2], q_codes.device
    k, v, k_steps, v_steps, factors, low_bytes = (
        x.repeat_interleave(heads // x.shape[1], 1)
        for x in (*Keys.of(blocks), factors[:, :, 1:], low_bytes)
    )
    marked, k, v = _in_tiles(k_steps.signbit() | v_steps.signbit(), tile), k.float(), v.float()
    if low_bytes.shape[2]:
        refined = _in_tiles(k_steps.signbit() & (k_steps.view(torch.int32) & 1 > 0), tile)
        k += low_bytes.view_as(k) / 256 * refined.flatten(2).repeat_interleave(tile, 2)[..., None]
    # A NaN in a token's value reaches the rows that see it through its logit.
    k_steps, parts = (k_steps.abs() + v_steps * 0)[:, :, None, :keys], []
    at_once = max(1, SCORES_AT_ONCE // 4 // max(1, batch * heads * keys))
    for rows in torch.arange(queries, device=where).split(at_once):
        logits = (
            q_codes[:, :, rows].float() @ k[:, :, :keys].mT * k_steps * q_scales[:, :, rows, None]
        )
        if mask is not None:
            terms = mask.expand(batch, heads, queries, keys)[:, :, rows]
            if mask.dtype is torch.bool:
                logits = logits.where(terms, -torch.inf)
            else:
                hidden = (terms <= HIDING_TERM) & ~(logits <= HIDING_TERM / -2)
                logits = logits.masked_fill(hidden, HIDING_TERM / -2) + terms
        if diagonal is not None:
            later = torch.arange(keys, device=where) > rows[:, None] + diagonal
            logits = logits.masked_fill(later, -torch.inf)
        tiles = pad(logits, (0, -keys % TILE), value=-torch.inf).unflatten(3, (-1, tile))
        parts.append(_weigh(tiles, v_steps.unflatten(2, (1, -1, tile)), marked).flatten(3) @ v)
    return torch.cat(parts, 2) * factors
