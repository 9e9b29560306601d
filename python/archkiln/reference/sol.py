"""Sol attention for one head, a query block at a time. Tensors are [tokens, channels]."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from archkiln.reference.attention import BLOCK

LOG2E = math.log2(math.e)
BINS = 128
_MASKING_GAP = 80
VALUE_MARGIN, LEAST_VALUE_SCALE = 1.1, 1e-8  # of the scales that are kept for the next step


@dataclass(frozen=True)
class Settings:
    scale: float
    tau: float = 1.0
    topk_ratio: float = 0.0
    sink_blocks: tuple[int, int] = (0, 0)
    sink_q: tuple[int, int] = (0, 0)
    tail: bool = True
    token_aug: int = 0
    q_offset: int = 0

    def top(self, blocks: int) -> int:
        """How many of the blocks that are not sinks top-k routing keeps."""
        others = blocks - len(range(blocks)[slice(*self.sink_blocks)])
        return max(0, min(others - 1, max(1, round(self.topk_ratio * others))))


def live_tokens(tokens: int, block_len: Tensor | None, device: torch.device) -> Tensor:
    """[blocks, 64]: which places hold a token."""
    places = torch.arange(tokens + -tokens % BLOCK, device=device).view(-1, BLOCK)
    live = places < tokens
    return live if block_len is None else live & (places % BLOCK < block_len.clamp(min=1)[:, None])


def with_masks(bias: Tensor) -> Tensor:
    """A term so far below its row's largest is a mask, and becomes minus infinity."""
    return bias.masked_fill(bias <= bias.amax(-1, keepdim=True) - _MASKING_GAP, -torch.inf)


def _blocks(x: Tensor, live: Tensor) -> Tensor:
    x = pad(x.float(), (0, 0, 0, -len(x) % BLOCK)).unflatten(0, (-1, BLOCK))
    return x.masked_fill(~live[..., None], 0)


class Head:
    """`centre` stands in for the mean key in the logits, as an earlier step's does."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        settings: Settings,
        key_bias: Tensor | None = None,
        block_len: Tensor | None = None,
        centre: Tensor | None = None,
    ) -> None:
        self.settings, self.factor = settings, settings.scale * LOG2E
        live_queries, self.live = (live_tokens(len(x), block_len, x.device) for x in (q, k))
        bias = self.live.float().log()
        if key_bias is not None:
            terms = pad(key_bias, (0, self.live.numel() - len(key_bias))).view_as(self.live)
            bias = with_masks(terms.where(self.live, bias).flatten()).view_as(self.live)
        self.bias, self.live = bias * LOG2E, bias != -torch.inf
        self.lengths = self.live.sum(1)
        self.q, k, self.v = _blocks(q, live_queries), _blocks(k, self.live), _blocks(v, self.live)
        self.q_means = self.q.nan_to_num(0, 0, 0).sum(1) / live_queries.sum(1, keepdim=True)
        k_means, self.v_means = (x.sum(1) / self.lengths[:, None].clamp(min=1) for x in (k, self.v))
        self.empty = self.lengths == 0
        mean = k_means.sum(0) / (~self.empty).sum().clamp(min=1)
        self.spread = k_means - mean
        centre = mean if centre is None else centre
        self.k, self.k_means = k - centre, k_means - centre

    def route(self, block: int) -> Tensor:
        """Which key blocks are exact for a query block."""
        settings, query = self.settings, self.factor * self.q_means[block]
        scores = (self.spread @ query).masked_fill(self.empty, -torch.inf)
        index = torch.arange(len(scores), device=scores.device)
        sinks = (index >= settings.sink_blocks[0]) & (index < settings.sink_blocks[1])
        if not settings.topk_ratio:
            variance = query.square() @ self.spread[~self.empty].square().mean(0)
            chosen = scores > settings.tau * (variance + 1e-6).sqrt()
        elif top := settings.top(len(scores)):
            chosen = scores >= scores[~sinks].topk(top).values[-1]
        else:
            chosen = sinks
        first, last = block + settings.q_offset // BLOCK, block - -settings.q_offset // BLOCK
        band = (index >= first - 1) & (index <= last + 1)
        return chosen | sinks | band | (settings.sink_q[0] <= block < settings.sink_q[1])

    def pair_of(self, block: int) -> list[int]:
        """An odd last block is its own partner."""
        return [block // 2 * 2, min(block | 1, len(self.q) - 1)]

    def token_scores(self, block: int) -> Tensor:
        return self.k @ (self.factor * self.q_means[self.pair_of(block)].mean(0))

    def admit(self, block: int, unrouted: Tensor) -> Tensor:
        """[blocks, 64]: the tokens of `unrouted` blocks that token_aug makes exact."""
        candidates = self.live & unrouted[:, None]
        unrouted = unrouted & ~self.empty
        if not unrouted.any():
            return candidates
        pooled = self.factor * self.q_means[self.pair_of(block)] @ self.k_means[unrouted].T
        above = self.token_scores(block) - pooled.max()
        bins = torch.where(above < 16, (above + 8) * 4, 96 + (above - 16) / 2).floor()
        bins = bins.clamp(-1, BINS - 1).long()
        counts = torch.bincount(bins[candidates & (bins >= 0)], minlength=BINS)
        fitting = (counts.flip(0).cumsum(0) <= self.settings.token_aug).sum()
        return candidates & (bins >= BINS - fitting)

    def attend(
        self, block: int, routes: Tensor | None = None, admitted: Tensor | None = None
    ) -> Tensor:
        """[64, channels]. `routes` (of all query blocks) and `admitted` replace our own choices."""
        pair = torch.stack(
            [self.route(i) if routes is None else routes[i] for i in self.pair_of(block)]
        )
        exact, pooled = self.live & pair[block % 2, :, None], ~pair[block % 2]
        tail_logits, tail_values = [], []
        if self.settings.token_aug:
            unrouted = ~pair.any(0)
            admitted = self.admit(block, unrouted) if admitted is None else admitted
            exact, pooled = exact | admitted, pooled & ~unrouted
            rest = self.live & unrouted[:, None] & ~admitted
            tail_logits.append(self.token_scores(block)[rest])
            tail_values.append(self.v[rest])
        scores = self.k_means @ (self.factor * self.q_means[block]) + self.lengths.log2()
        tail_logits.append(scores[pooled])
        tail_values.append(self.v_means[pooled])

        logits = self.factor * self.q[block] @ self.k[exact].T + self.bias[exact]
        values = self.v[exact]
        if self.settings.tail:
            logits = torch.cat([logits, torch.cat(tail_logits).expand(BLOCK, -1)], 1)
            values = torch.cat([values, *tail_values])
        blind = (logits == -torch.inf).all(1, keepdim=True)
        return (logits / LOG2E).softmax(1).masked_fill(blind, 0) @ values

    def coarse(self, block: int) -> Tensor:
        scores = self.spread[~self.empty] @ self.q_means[block] * self.settings.scale
        return scores.softmax(0) @ self.v_means[~self.empty]


def sol_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    settings: Settings,
    key_bias: Tensor | None = None,
    block_len: Tensor | None = None,
    coarse_gate: Tensor | None = None,
    centre: Tensor | None = None,
) -> Tensor:
    """All heads of [batch, tokens, heads, channels], in fp32. `key_bias` is [batch, keys]."""
    out = torch.empty(q.shape, device=q.device)
    batch, _, heads, _ = q.shape
    for b, h in (divmod(index, heads) for index in range(batch * heads)):
        head = Head(
            q[b, :, h], k[b, :, h], v[b, :, h], settings,
            None if key_bias is None else key_bias[b], block_len,
            None if centre is None else centre[h],
        )  # fmt: skip
        for block, rows in enumerate(out[b, :, h].split(BLOCK)):
            rows.copy_(head.attend(block)[: len(rows)])
            if coarse_gate is not None:
                rows += coarse_gate[b, block * BLOCK :, h][:BLOCK] * head.coarse(block)
    return out


def norm_and_rope(x: Tensor, weight: Tensor, eps: float, rope: Tensor, split_half: bool) -> Tensor:
    """x is [tokens, heads, channels], and rope [tokens, pairs, 2, 2]."""
    x = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)
    rotated = x[..., : 2 * rope.shape[1]]
    pairs = rotated.unflatten(2, (2, -1)).mT if split_half else rotated.unflatten(2, (-1, 2))
    pairs.copy_((rope[:, None].float() * pairs[..., None, :]).sum(-1))
    return x


def next_statistics(k: Tensor, v: Tensor, block_len: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean key and the values' scales, from [tokens, heads, channels]."""
    live = live_tokens(len(k), block_len, k.device).flatten()[: len(k)]
    scales = v[live].float().abs().amax(0) * (VALUE_MARGIN / 127)
    return k[live].float().mean(0), scales.clamp(min=LEAST_VALUE_SCALE)
