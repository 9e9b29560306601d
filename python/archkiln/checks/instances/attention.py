import torch
from torch import Tensor

from archkiln.checks.attention import check_attention, check_quantizers, qkv
from archkiln.checks.machine import Machine


def _quantize(
    machine: Machine, schedule: str, width: int = 64, dtype: torch.dtype = torch.bfloat16
) -> None:
    head_dim = width - (3 if schedule == "unaligned" else 8)
    q, k, v = qkv(machine, 9, 321, head_dim, heads=2, kv_heads=1, batch=2, dtype=dtype)
    q[0, ..., 1] *= 20
    k[1, ..., 2] *= 20
    check_quantizers(machine, q, k, v)


def measure_qkv(machine: Machine, schedule: str) -> None:
    _quantize(machine, schedule, 64, torch.float16)
    _quantize(machine, schedule, 256)


def quantize_qk(machine: Machine, schedule: str, width: int) -> None:
    _quantize(machine, schedule, width, torch.float16 if width == 128 else torch.bfloat16)


def quantize_values(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    _quantize(machine, schedule, 128 if dtype is torch.float16 else 256, dtype)


def attend_int8(machine: Machine, schedule: str, width: int, mask_type: str) -> None:
    def draw_mask(*shape: int) -> Tensor | None:
        terms = machine.randn(*shape, dtype=torch.float32)
        return {
            "bool_mask": terms > -1,
            "fp16_mask": terms.half(),
            "bf16_mask": terms.bfloat16(),
            "fp32_mask": terms,
        }.get(mask_type)

    cases = [(129, 137, width - 8, torch.float16, mask_type == "bool_mask")]
    if machine.emulator is None:
        cases += [
            (1, 1, width - 1, torch.bfloat16, False),
            (321, 1217, width, torch.bfloat16, False),
        ]
        cases += [(449, 449, width, torch.bfloat16, True)]
    for queries, keys, head_dim, dtype, is_causal in cases:
        inputs = qkv(machine, queries, keys, head_dim, heads=2, kv_heads=1, dtype=dtype)
        mask = draw_mask(2, queries, keys)
        check_attention(*inputs, attn_mask=mask, is_causal=is_causal)
    if machine.takes_large_cases:
        # More tasks than a persistent grid has blocks.
        mask = draw_mask(70)
        check_attention(*qkv(machine, 65, 70, width, heads=150, batch=2), attn_mask=mask)


CHECKS = [measure_qkv, quantize_qk, quantize_values, attend_int8]
