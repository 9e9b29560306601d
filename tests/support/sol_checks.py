"""Inputs for Sol attention, and its comparison with the reference under the kernels' choices."""

from unittest.mock import patch

import torch

import archkiln as ak
from archkiln.bench.suites.sol import video_like
from archkiln.ops.sol_pipeline import Pipeline
from archkiln.reference import sol as reference
from support.attention_checks import TOLERANCE, error

_TENSORS = ("key_bias", "block_len", "coarse_gate")


def video(machine, tokens, heads=1, head_dim=64, batch=1, dtype=torch.bfloat16):
    return [video_like((batch, tokens, heads, head_dim), dtype, machine.device) for _ in "qkv"]


def _bits(words, width):
    return words[..., None] >> torch.arange(width, device=words.device) & 1 > 0


def traced(function, *arguments, **options):
    """The result, and for each head the routes and the admitted tokens that the kernels chose."""
    choices, attend = [], Pipeline.attend

    def recording(pipeline, *rest):
        found = attend(pipeline, *rest).arrays()
        routes = _bits(found["routes"], 32).flatten(2)[..., : pipeline.sizes.key_blocks]
        choices.extend(zip(routes, found.get("chosen", [None] * len(routes)), strict=True))

    with patch.object(Pipeline, "attend", recording):
        return function(*arguments, **options), choices


def assert_follows_reference(out, choices, q, k, v, blocks=None, centre=None, **options):
    bias, block_len, gate = (options.pop(name, None) for name in _TENSORS)
    settings = reference.Settings(**{"scale": q.shape[3] ** -0.5} | options)
    if bias is not None:
        bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype is torch.bool else bias.float()
        bias = bias.reshape(-1, k.shape[1]).expand(len(q), -1)
    live = reference.live_tokens(q.shape[1], block_len, q.device)
    found, expected, flips, routed, agreed, tokens = [], [], 0, 0, 0, 0
    assert len(choices) == q.shape[0] * q.shape[2]
    for index, (routes, chosen) in enumerate(choices):
        b, h = divmod(index, q.shape[2])
        head = reference.Head(
            q[b, :, h], k[b, :, h], v[b, :, h], settings, None if bias is None else bias[b],
            block_len, None if centre is None else centre[h],
        )  # fmt: skip
        for block in blocks or range(len(live)):
            flips += int((routes[block] != head.route(block)).sum())
            routed += int(routes[block].sum())
            admitted = None if chosen is None else _bits(chosen[:, block // 2], 64)
            if admitted is not None:
                unrouted = ~routes[head.pair_of(block)].any(0)
                assert admitted.sum() <= settings.token_aug
                assert not (admitted & ~(head.live & unrouted[:, None])).any()
                own = head.admit(block, unrouted)
                agreed, tokens = (
                    agreed + int((own & admitted).sum()),
                    tokens + int((own | admitted).sum()),
                )
            rows = slice(64 * block, 64 * block + int(live[block].sum()))
            result = head.attend(block, routes, admitted)[live[block]]
            expected.append(
                result if gate is None else result + gate[b, rows, h] * head.coarse(block)
            )
            found.append(out[b, rows, h])
    assert flips <= routed // 1000
    # int8 scores move some tokens across a bin's edge, and now and then a bin across the budget.
    assert agreed >= 0.85 * tokens
    assert max(map(error, found, expected)) <= 2 * TOLERANCE
    assert error(torch.cat(found), torch.cat(expected)) <= TOLERANCE


def check_sol(q, k, v, blocks=None, **options):
    out, choices = traced(ak.sol_attn, q, k, v, **options)
    assert (out.shape, out.dtype, out.is_contiguous()) == (q.shape, q.dtype, True)
    assert_follows_reference(out, choices, q, k, v, blocks, **options)
    return out


def projection(machine, tokens, heads, head_dim, pairs, dtype=torch.bfloat16):
    """A fused projection, and the arguments of sol_attn_chunked that follow its chunks."""
    qkv = torch.stack(video(machine, tokens, heads, head_dim, dtype=dtype), 2).view(tokens, -1)
    angles = torch.randn(1, tokens, 1, pairs, device=machine.device) / 3
    rope = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1)
    rope = (rope + torch.randn_like(rope) / 20).unflatten(-1, (2, 2))
    return qkv, (tokens, heads, rope, [1 + machine.randn(head_dim) / 10 for _ in "qk"])


def check_chunked(qkv, described, rows, statistics=(None, None), split_half=True, **options):
    tokens, heads, rope, weights = described
    (out, *following), choices = traced(
        ak.sol_attn_chunked, lambda: qkv.split(rows), *described, *statistics,
        rope_split_half=split_half, **options,
    )  # fmt: skip
    *q_and_k, v = qkv.view(tokens, 3, heads, -1).unbind(1)
    q, k = (
        reference.norm_and_rope(x, weight, 1e-6, rope[0, :, 0], split_half)
        for x, weight in zip(q_and_k, weights, strict=True)
    )
    expected = reference.next_statistics(k, v, options.get("block_len"))
    torch.testing.assert_close(tuple(following), expected, rtol=1e-4, atol=1e-5)
    centre = expected[0] if statistics[0] is None else statistics[0]
    assert out.dtype == qkv.dtype
    assert_follows_reference(out, choices, q[None], k[None], v[None], centre=centre, **options)
    return out, *following
