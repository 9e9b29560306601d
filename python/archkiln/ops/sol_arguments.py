"""The checks that sol_attn and sol_attn_chunked share."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from archkiln.errors import UnsupportedError
from archkiln.ops.attention_operands import softmax_scale
from archkiln.ops.sol_programs import blocks_of
from archkiln.ops.tensors import float_code, mismatch, packed
from archkiln.reference.sol import Settings
from archkiln.runtime.module import module_of


def refuse_row_orders(op: str, **orders: Any) -> None:
    for name, value in orders.items():
        if value is not None:
            raise UnsupportedError(f"{op}: {name} is not implemented; pass None")


def checked_settings(
    op: str,
    sizes: tuple[int, int, int],
    scale: float | None,
    tau: float,
    topk_ratio: float,
    sink_blocks: Sequence[int] | None,
    sink_q: Sequence[int] | None,
    tail: bool,
    token_aug: int,
    q_offset: int = 0,
) -> Settings:
    queries, keys, head_dim = sizes
    if reason := _objection(queries, keys, head_dim):
        raise UnsupportedError(f"{op}: {reason}")
    if math.isnan(tau):
        raise mismatch(op, "tau", "a number", tau)
    if not 0 <= topk_ratio < 1:
        raise mismatch(op, "topk_ratio", "0, or between 0 and 1", topk_ratio)
    if token_aug not in (0, 64, 128, 192, 256):
        raise mismatch(op, "token_aug", "0, 64, 128, 192 or 256", token_aug)
    if keys < queries:
        raise mismatch(op, "k", f"at least as long as q's {queries} tokens", f"{keys} long")
    if not 0 <= q_offset <= keys - queries:
        raise mismatch(op, "q_offset", f"from 0 to {keys - queries}", q_offset)
    return Settings(
        softmax_scale(op, scale, head_dim), tau, topk_ratio, _range(op, "sink_blocks", sink_blocks),
        _range(op, "sink_q", sink_q), tail, token_aug, q_offset,
    )  # fmt: skip


@lru_cache(maxsize=1024)
def _objection(queries: int, keys: int, head_dim: int) -> str:
    codes = {"queries": queries, "keys": keys, "head_dim": head_dim}
    return module_of().manifest.objection("sol_attn", None, codes)


def _range(op: str, name: str, ends: Sequence[int] | None) -> tuple[int, int]:
    if ends is None:
        return 0, 0
    if len(ends) != 2 or not 0 <= ends[0] <= ends[1]:
        raise mismatch(op, name, "[first, end] in blocks, with 0 <= first <= end", list(ends))
    return ends[0], ends[1]


def checked_block_len(
    op: str, block_len: Tensor | None, tokens: int, device: torch.device
) -> Tensor | None:
    if block_len is None:
        return None
    blocks = blocks_of(tokens)
    if (block_len.shape, block_len.dtype, block_len.device) != ((blocks,), torch.int32, device):
        raise mismatch(op, "block_len", f"int32 [{blocks}] on {device}", block_len)
    return block_len.contiguous()


def check_gate(op: str, gate: Tensor | None, shape: tuple[int, ...], device: torch.device) -> None:
    if gate is not None:
        if (gate.shape, gate.device) != (shape, device):
            raise mismatch(op, "coarse_gate", f"floats {list(shape)} on {device}", gate)
        float_code(op, "coarse_gate", gate.dtype)


def packed_gate(gate: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if gate is None else packed(gate, dtype)
