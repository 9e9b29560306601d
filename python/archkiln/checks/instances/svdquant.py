import torch

from archkiln.checks import svdquant as checks
from archkiln.checks.machine import Machine


def svdquant_quantize(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    cases = [(1, 64, 1, 1), (33, 576, 32, 256), (9, 192, 0, 4), (31, 320, 72, 1), (5, 128, 290, 1)]
    cases += (
        [(200, 1344, 128, 1), (133, 704, 48, 256), (70, 1088, 520, 1)]
        if machine.device == "cuda"
        else []
    )
    for index, (m, k, rank, pad_size) in enumerate(cases):
        layer, x = checks.weights(machine, 1, k, rank, dtype), machine.randn(m, k, dtype=dtype)
        checks.check_quantizer(x, layer["smooth"], layer["lora_down"], pad_size)
        if index % 2 == 0 or rank == 72:
            checks.check_quantizer(x + 1, layer["smooth"], layer["lora_down"], pad_size, True, x)


def svdquant_pack(machine: Machine, schedule: str) -> None:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        checks.check_product(checks.product_inputs(machine, 3, 64, 130, 13, dtype))


def svdquant_gemm(machine: Machine, schedule: str, dtype: torch.dtype, act_unsigned: int) -> None:
    for m, k, n, rank in ((1, 64, 1, 0), (65, 448, 63, 5), (129, 192, 136, 48)):
        checks.check_product(
            checks.product_inputs(machine, m, k, n, rank, dtype), bool(act_unsigned)
        )


def svdquant_wide_gemm(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    shapes = [(257, 64, 8, 0), (385, 448, 264, 5), (301, 192, 136, 80)]
    if machine.takes_large_cases:
        shapes.append((2177, 1600, 4104, 32))  # several tiles a block
    for shape in shapes:
        for unsigned in (False, True):
            checks.check_product(checks.product_inputs(machine, *shape, dtype), unsigned)


def svdquant_expand(machine: Machine, schedule: str) -> None:
    svdquant_wide_gemm(machine, schedule, torch.float32)


def svdquant_rotate(machine: Machine, schedule: str, operand: str, dtype: torch.dtype) -> None:
    for m, k, n, rank in ((9, 64, 8, 0), (65, 448, 72, 5), (129, 768, 264, 80), (3, 8704, 8, 16)):
        x, tensors = machine.randn(m, k, dtype=dtype), checks.weights(machine, n, k, rank, dtype)
        for unsigned in (False, True):
            checks.check_layer(x, tensors, "int8", unsigned)


def svdquant_smooth(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    cases = [
        (1, 64, 8, 0),
        (33, 1088, 136, 32),
        (9, 192, 24, 5),
        (5, 128, 16, 290),
        (2, 4672, 8, 8),
        (130, 64, 8, 8),
    ]
    for index, (m, k, n, rank) in enumerate(cases):
        x, tensors = machine.randn(m, k, dtype=dtype), checks.weights(machine, n, k, rank, dtype)
        checks.check_layer(x, tensors, "w4a16", unsigned=index % 2 == 0)


def svdquant_finish(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    svdquant_smooth(machine, schedule, dtype)


CHECKS = [
    svdquant_quantize,
    svdquant_pack,
    svdquant_gemm,
    svdquant_wide_gemm,
    svdquant_expand,
    svdquant_rotate,
    svdquant_smooth,
    svdquant_finish,
]
