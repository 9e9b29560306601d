"""comfy-kitchen's SVDQuant, W4A16 and Sol ops. Ours take the same parameters."""

from collections.abc import Sequence
from math import prod
from typing import Any

from torch import Tensor

from archkiln.integrations.comfy.constraints import Case, Op, require
from archkiln.ops import sol_arguments
from archkiln.ops.sol_attention import sol_attn
from archkiln.ops.svdquant import quantize_svdquant_w4a4, scaled_mm_svdquant_w4a4
from archkiln.ops.tensors import check_matrix, check_vector, row_shape
from archkiln.ops.w4a16_linear import check_weights, gemv_awq_w4a16


def _quantize_case(x: Tensor, lora_x: Tensor | None = None, **rest: Any) -> Case:
    op = "quantize_svdquant_w4a4"
    codes, _, lora_act = quantize_svdquant_w4a4(x, **rest)
    m, k = x.shape
    if lora_x is not None:
        check_matrix(op, "lora_x", lora_x, (m, k), x.device)
    rank = lora_act.shape[1]
    return op, {"rows": m, "padded_rows": len(codes), "k": k, "rank": rank, "dtype": x.dtype}


def _product_case(act: Tensor, lora_up: Tensor, bias: Tensor | None = None, **rest: Any) -> Case:
    op = "scaled_mm_svdquant_w4a4"
    out = scaled_mm_svdquant_w4a4(act, lora_up=lora_up, **rest)
    require(out.dtype is lora_up.dtype, "comfy-kitchen's fake gives the result lora_up's type")
    m, n = out.shape
    if bias is not None:
        check_vector(op, "bias", bias, n, act.device)
    rank = rest["lora_act_in"].shape[1]
    return op, {"m": m, "n": n, "k": 2 * act.shape[1], "rank": rank, "dtype": out.dtype}


def _w4a16_case(
    x: Tensor,
    qweight: Tensor,
    wscales: Tensor,
    wzeros: Tensor | None,
    bias: Tensor | None = None,
    group_size: int = 64,
) -> Case:
    op = "w4a16_linear"
    require(x.is_floating_point(), "x should be floats")
    leading, k = row_shape(op, "x", x)
    n = check_weights(op, k, qweight, wscales, wzeros, group_size)
    if bias is not None:
        check_vector(op, "bias", bias, n, x.device)
    return op, {
        "m": prod(leading), "n": n, "k": k, "dtype": wscales.dtype, "group_size": group_size,
    }  # fmt: skip


def _sol_case(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: float = 1.0,
    scale: float | None = None,
    sink_blocks: Sequence[int] | None = None,
    sink_q: Sequence[int] | None = None,
    topk_ratio: float = 0.0,
    tail: bool = True,
    token_aug: int = 0,
    q_offset: int = 0,
    **rest: Any,
) -> Case:
    """A key_bias, block_len or coarse_gate that we refuse is one that every backend refuses."""
    op = "sol_attn"
    batch, queries, heads, head_dim = sol_attn(q, k, v, **rest).shape
    require(k.shape[2] == heads, "k should have as many heads as q")
    sizes = (queries, k.shape[1], head_dim)
    sol_arguments.checked_settings(
        op, sizes, scale, tau, topk_ratio, sink_blocks, sink_q, tail, token_aug, q_offset
    )
    return op, {
        "batch": batch, "heads": heads, "queries": queries, "keys": k.shape[1],
        "head_dim": head_dim, "dtype": q.dtype,
    }  # fmt: skip


OPS = {
    "quantize_svdquant_w4a4": Op(quantize_svdquant_w4a4, _quantize_case),
    "scaled_mm_svdquant_w4a4": Op(scaled_mm_svdquant_w4a4, _product_case),
    "gemv_awq_w4a16": Op(gemv_awq_w4a16, _w4a16_case),
    "sol_attn": Op(sol_attn, _sol_case),
}
