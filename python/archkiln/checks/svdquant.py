"""Compare SVDQuant's ops with their reference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import archkiln as ak
from archkiln.checks.machine import Machine
from archkiln.reference import svdquant as reference


def weights(
    machine: Machine, n: int, k: int, rank: int, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Any]:
    """from_packed's arguments. The codes take every value, -8 included."""
    uniform = torch.rand(k // 64, n, device=machine.device) + 0.5
    return {
        "wgt": machine.codes(n, k // 2),
        "wscales": (uniform / (4.6 * k**0.5)).to(dtype),
        "smooth": (torch.rand(k, device=machine.device) + 0.5).to(dtype),
        "lora_down": machine.randn(k, rank, dtype=dtype) * k**-0.5,
        "lora_up": machine.randn(n, rank, dtype=dtype) * max(rank, 1) ** -0.5,
        "bias": machine.randn(n, dtype=dtype),
    }


def error(out: Tensor, exact: Tensor) -> float:
    return float((out.double() - exact).norm() / exact.norm())


def check_quantizer(
    x: Tensor,
    smooth: Tensor,
    lora_down: Tensor,
    pad_size: int = 1,
    unsigned: bool = False,
    lora_x: Tensor | None = None,
) -> Sequence[Tensor]:
    result = ak.quantize_svdquant_w4a4(x, smooth, lora_down, pad_size, unsigned, lora_x)
    (codes, scales, lora_act), m = result, len(x)
    rows = -(-m // pad_size) * pad_size
    expected = reference.quantize(x, smooth, lora_down, rows, unsigned, lora_x)
    assert [(t.dtype, t.shape) for t in result] == [(t.dtype, t.shape) for t in expected]
    assert not any(padding.any() for padding in (codes[m:], scales[:, m:], lora_act[m:]))

    info = torch.finfo(x.dtype)
    torch.testing.assert_close(
        scales, expected[1], rtol=max(info.eps, 1e-6), atol=info.tiny * info.eps
    )
    # Each code is a nearest one for the scale that was stored.
    stored = scales.T[:m].double().repeat_interleave(64, 1)
    steps = torch.where(stored > 0, reference.smoothed(x, smooth) / stored, 0)
    wanted = steps.clamp(0, 15) if unsigned else steps.clamp(-7, 7)
    assert ((reference.unpack(codes[:m], unsigned) - wanted).abs() <= 0.5001).all()

    magnitude = (x if lora_x is None else lora_x).double().abs() @ lora_down.double().abs()
    assert ((lora_act - expected[2])[:m].abs() <= 2e-6 * magnitude).all()
    return result


def product_inputs(
    machine: Machine, m: int, k: int, n: int, rank: int, dtype: torch.dtype = torch.bfloat16
) -> list[Any]:
    layer = weights(machine, n, k, rank, dtype)
    ascales = ((torch.rand(k // 64, m, device=machine.device) + 0.5) / 5).to(dtype)
    lora_act = machine.randn(m, rank, dtype=torch.float32)
    act = machine.codes(m, k // 2)
    return [act, layer["wgt"], ascales, layer["wscales"], lora_act, layer["lora_up"], layer["bias"]]


def check_product(inputs: Sequence[Any], unsigned: bool = False) -> Tensor:
    """One rounding of the output, fp32 sums, and a LoRA term good to 16 bits or to bf16's 8."""
    act, wgt, ascales, wscales, lora_act, lora_up, bias = inputs
    out = ak.scaled_mm_svdquant_w4a4(act, wgt, ascales, wscales, lora_act, lora_up, bias, unsigned)
    exact = reference.product(act, wgt, ascales, wscales, lora_act, lora_up, bias, unsigned)
    assert (out.dtype, out.shape) == (wscales.dtype, exact.shape)
    main = reference.dequantize_groups(act, ascales, unsigned).abs()
    main = main @ reference.dequantize_groups(wgt, wscales).abs().T
    low_rank = lora_act.double().abs() @ lora_up.double().abs().T
    allowed = exact.abs() * torch.finfo(out.dtype).eps / 2 + 1e-6 * (main + exact.abs()) + 1e-7
    allowed += low_rank * (2**-8 if out.dtype == torch.bfloat16 else 2**-15)
    assert ((out - exact).abs() <= allowed).all()
    return out


def check_layer(x: Tensor, tensors: dict[str, Any], route: str, unsigned: bool = False) -> Tensor:
    out = ak.svdquant_linear(x, **tensors, act_unsigned=unsigned, route=route)
    assert out.dtype == x.dtype
    expected = reference.layer(x, **tensors, unsigned=unsigned, route=route)
    # Besides the output's rounding, a few codes fall on the other side of a tie. The w4a16
    # route has no codes, but rounds its weights and its product.
    rounding = torch.finfo(x.dtype).eps / 2
    assert (
        error(out, expected) < rounding + {"w4a4": 0.005, "int8": 0.001, "w4a16": rounding}[route]
    )
    return out
