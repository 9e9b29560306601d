"""comfy-kitchen's INT8 ops, each with the case that `supports()` is asked about."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from archkiln.integrations.comfy.constraints import Case, Op, require, require_row_major
from archkiln.ops.int8_linear import int8_linear
from archkiln.ops.quantize_int8 import (
    dequantize_int8_convrot,
    dequantize_int8_simple,
    quantize_int8_convrot,
    quantize_int8_rowwise,
)
from archkiln.ops.tensors import check_vector, row_shape

_OUTPUT_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # by comfy-kitchen's code
_LINEAR = "int8_linear"


def _rows(tensor: Tensor) -> dict[str, int]:
    leading, k = row_shape("archkiln", "the input", tensor)
    return {"rows": prod(leading), "k": k}


def _rowwise_case(x: Tensor, stochastic_rounding: int | None = 0) -> Case:
    require_row_major("the input", x)
    seed = stochastic_rounding or 0
    require(seed < 2**63, "the seed needs more than 63 bits")
    return "quantize_int8_rowwise", {**_rows(x), "dtype": x.dtype, "seed": seed}


def _quantize_convrot(
    weight: Tensor, group_size: int, stochastic_rounding: int | None = 0
) -> tuple[Tensor, Tensor]:
    return quantize_int8_convrot(weight, group_size, stochastic_rounding)


def _convrot_case(weight: Tensor, group_size: int, stochastic_rounding: int | None = 0) -> Case:
    _, case = _rowwise_case(weight, stochastic_rounding)
    return "quantize_int8_convrot", {**case, "group_size": group_size}


def _dequantize(
    q: Tensor, scale: Tensor, group_size: int = 0, output_dtype_code: int = 0
) -> Tensor:
    if group_size:
        return dequantize_int8_convrot(q, scale, group_size, _OUTPUT_TYPES[output_dtype_code])
    return dequantize_int8_simple(q, scale, _OUTPUT_TYPES[output_dtype_code])


def _dequantize_simple(q: Tensor, scale: Tensor, output_dtype_code: int = 0) -> Tensor:
    return _dequantize(q, scale, 0, output_dtype_code)


def _dequantize_case(
    q: Tensor, scale: Tensor, group_size: int = 0, output_dtype_code: int = 0
) -> Case:
    require_row_major("q", q)
    require(scale.ndim <= q.ndim, "scale has more axes than q")
    out = _dequantize(q, scale, group_size, output_dtype_code)
    case = {**_rows(q), "out_dtype": out.dtype}
    if group_size:
        return "dequantize_int8_convrot", {**case, "group_size": group_size}
    return "dequantize_int8_simple", case


def _embedding(
    q: Tensor,
    scale: Tensor,
    indices: Tensor,
    group_size: int,
    output_dtype_code: int,
    tiled: bool = False,
) -> Tensor:
    scale = embedding(indices, scale) if scale.ndim >= 2 else scale
    return _dequantize(embedding(indices, q), scale, group_size, output_dtype_code)


def _embedding_case(
    q: Tensor, scale: Tensor, indices: Tensor, tiled: bool = False, **options: int
) -> Case:
    require(not tiled, "the table is tiled")
    require(q.ndim == 2, "the table should have two axes")
    require(scale.shape in ((), (1,), (len(q), 1)), "scale should be one number, or one a row")
    rows = q.new_empty((*indices.shape, q.shape[1]))
    return _dequantize_case(rows, scale.new_empty(()), **options)


def _linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Tensor:
    """Our own defaults for out_dtype and input_act_eps differ."""
    return int8_linear(
        x, weight, weight_scale, bias, out_dtype, convrot, convrot_groupsize,
        input_act, input_act_weight, input_act_eps, residual, residual_scale,
    )  # fmt: skip


def _linear_case(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    convrot: bool = False,
    convrot_groupsize: int = 256,
    input_act: str | None = None,
    input_act_weight: Tensor | None = None,
    input_act_eps: float = 0.0,
    residual: Tensor | None = None,
    residual_scale: Tensor | None = None,
) -> Case:
    if weight_scale is None:  # comfy-kitchen is only asking whether there is a fused form
        weight_scale = x.new_empty(())
    out = _linear(x, weight, weight_scale, None, out_dtype, convrot, convrot_groupsize, input_act)
    n, k = weight.shape
    check_vector(_LINEAR, "weight_scale", weight_scale, weight_scale.numel() == 1 or n, x.device)
    vectors = {"bias": bias, "residual_scale": residual_scale, "input_act_weight": input_act_weight}
    for (name, vector), length in zip(vectors.items(), (n, n, k), strict=True):
        if vector is not None:
            check_vector(_LINEAR, name, vector, length, x.device)
    require((residual is None) == (residual_scale is None), "residual and its scale go together")
    if residual is not None:
        require(residual.shape == out.shape, "residual should have the shape of the result")
        check_vector(_LINEAR, "residual", residual, out.numel(), x.device)
    return _LINEAR, {
        "m": prod(out.shape[:-1]), "n": n, "k": k, "dtype": x.dtype, "out_dtype": out_dtype,
        "group_size": convrot_groupsize if convrot else 1, "input_act": input_act or "none",
        "input_act_weight": 0 if input_act_weight is None else 16,  # any aligned address
        "input_act_eps": input_act_eps,
    }  # fmt: skip


def _modulated(x: Tensor, modulation_scale: Tensor, *rest: Any, **options: Any) -> Tensor:
    return _linear(torch.addcmul(x, x, modulation_scale.flatten()), *rest, **options)


def _modulated_case(x: Tensor, modulation_scale: Tensor, **rest: Any) -> Case:
    check_vector(_LINEAR, "modulation_scale", modulation_scale, x.shape[-1], x.device)
    return _linear_case(x, **rest)


def _rms_modulated(
    x: Tensor,
    norm_weight: Tensor,
    norm_eps: float,
    modulation_scale: Tensor,
    *rest: Any,
    **options: Any,
) -> Tensor:
    """One row of modulation folds into the norm's weight, so x is read once."""
    weight = torch.addcmul(norm_weight.flatten(), norm_weight.flatten(), modulation_scale.flatten())
    options.update(input_act="rms_norm", input_act_weight=weight, input_act_eps=norm_eps)
    return _linear(x, *rest, **options)


def _rms_modulated_case(norm_weight: Tensor, norm_eps: float = 0.0, **rest: Any) -> Case:
    require(norm_weight is not None and norm_eps is not None, "the norm needs a weight and an eps")
    rest.update(input_act="rms_norm", input_act_weight=norm_weight, input_act_eps=norm_eps)
    return _modulated_case(**rest)


OPS = {
    "quantize_int8_rowwise": Op(quantize_int8_rowwise, _rowwise_case),
    "quantize_int8_convrot_weight": Op(_quantize_convrot, _convrot_case),
    "dequantize_int8_simple": Op(_dequantize_simple, _dequantize_case),
    "dequantize_int8_simple_dtype": Op(_dequantize_simple, _dequantize_case),
    "dequantize_int8_convrot_weight": Op(_dequantize, _dequantize_case),
    "dequantize_int8_convrot_weight_dtype": Op(_dequantize, _dequantize_case),
    "dequantize_int8_embedding": Op(_embedding, _embedding_case),
    "int8_linear": Op(_linear, _linear_case),
    "int8_linear_modulated": Op(_modulated, _modulated_case),
    "int8_linear_rms_modulated": Op(_rms_modulated, _rms_modulated_case),
}
