import torch

from archkiln.checks import int8 as checks
from archkiln.checks.machine import Machine
from archkiln.reference import int8 as reference


def quantize_int8(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    for rows, k, group_size in ((1, 8, 1), (9, 272, 16), (3, 2368, 64), (65, 768, 256)):
        x = machine.randn(rows, k, dtype=dtype)
        checks.assert_quantized(checks.quantize(x, group_size), x, group_size)
    carried = {"plain": 0, "mlp": 2}.get(schedule, 4)
    for act in ("gelu_tanh", "swiglu", "situ", "rms_norm")[:carried]:
        x, norm_weight = checks.activation_inputs(machine, 5, 320, act, dtype)
        result = checks.activated_codes(machine, x, 64, act, norm_weight)
        checks.assert_quantized(result, reference.activate(x, act, norm_weight), 64)


def dequantize_int8(machine: Machine, schedule: str, out_dtype: torch.dtype) -> None:
    for rows, k, group_size in ((1, 1, 1), (9, 263, 1), (3, 272, 16), (5, 320, 64), (17, 768, 256)):
        codes, scales = machine.codes(rows, k), torch.rand(rows, 1, device=machine.device)
        out = checks.dequantize(codes, scales, group_size, out_dtype)
        assert out.dtype == out_dtype
        checks.assert_rounds_to(out, reference.dequantize(codes, scales, group_size).double())


def int8_gemm(machine: Machine, schedule: str, out_dtype: torch.dtype) -> None:
    if schedule.startswith("decode"):
        tokens = int(schedule.removeprefix("decode"))
        shapes = [(1, 16, 1), (tokens, 4368, 9), (max(1, tokens - 1), 528, 67)]
    else:
        shapes = [(9, 16, 8), (65, 144, 63), (129, 400, 264)]
    if machine.takes_large_cases and not schedule.startswith("decode"):
        # Several tiles a block, with both fewer and more steps than there are stages.
        shapes += [(2177, 256, 4104), (2177, 2448, 4104)]
    for m, k, n in shapes:
        x, weights = machine.randn(m, k), checks.layer(machine, n, k)
        checks.check_linear(x, weights, 16, out_dtype)
        residuals = {
            "residual": machine.randn(m, n, dtype=out_dtype),
            "residual_scale": machine.randn(n),
        }
        checks.check_linear(x, weights | {"bias": None}, 1, out_dtype, **residuals)


CHECKS = [quantize_int8, dequantize_int8, int8_gemm]
