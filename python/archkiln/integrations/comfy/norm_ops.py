"""comfy-kitchen's RoPE, RMSNorm-with-RoPE and adaLN ops. Ours take the same parameters."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from torch import Tensor

from archkiln.integrations.comfy.constraints import Case, Op
from archkiln.ops import adaln, rope


def _adaln_case(function: Callable[..., Tensor], eps: float = 1e-6, **tensors: Tensor) -> Case:
    out = function(**tensors)
    *leading, width = out.shape
    return "adaln", {
        "width": width, "sizes0": prod(leading), "sizes1": 1, "sizes2": 1, "dtype": out.dtype,
        "eps": eps,
    }  # fmt: skip


def _rope_case(function: Callable[..., Any], **arguments: Any) -> Case:
    result = function(**arguments)
    outputs = [result] if isinstance(result, Tensor) else result
    return "rope", {
        "head_dim": outputs[0].shape[-1], "sizes0": 1, "sizes1": 1, "sizes2": 1,
        "q_heads": sum(prod(out.shape[:-1]) for out in outputs), "k_heads": 0,
        "dtype": outputs[0].dtype, "epsilon": arguments.get("epsilon"),
    }  # fmt: skip


_ROPES = [
    getattr(rope, f"{family}{pairing}{tensors}{in_place}")
    for family in ("apply_rope", "rms_rope")
    for pairing in ("", "_split_half")
    for tensors in ("", "1")
    for in_place in ("", "_")
]

OPS = {
    **{f.__name__: Op(f, partial(_adaln_case, f)) for f in (adaln.adaln, adaln.rms_adaln)},
    **{f.__name__: Op(f, partial(_rope_case, f), f.__name__.endswith("_")) for f in _ROPES},
}
