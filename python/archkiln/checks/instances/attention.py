import torch
from torch import Tensor

from archkiln.checks.attention import check_attention, check_quantizers, qkv
from archkiln.checks.machine import Machine


def _quantize(machine: Machine, schedule: str, width: int) -> None:
    cases = [(8, torch.bfloat16, False), (3, torch.float16, True), (0, torch.float32, None)]
    for unused, dtype, is_causal in cases:
        q, k, v = qkv(machine, 9, 321, width - unused, heads=2, kv_heads=1, batch=2, dtype=dtype)
        q[0, ..., 1] *= 20
        k[1, ..., 2] *= 20
        v[1, ..., 3] *= 20
        k[0, :, 200] *= 9
        v[0, :, 130] *= 50
        mask = machine.randn(321) > -1 if is_causal is None else None
        check_quantizers(machine, q, k, v, mask, bool(is_causal))


def quantize_kv(machine: Machine, schedule: str, width: int) -> None:
    _quantize(machine, schedule, width)


def quantize_q(machine: Machine, schedule: str, width: int) -> None:
    _quantize(machine, schedule, width)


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
    # Marked tiles, with the keys' low bytes: the last token is huge, and no query sees it.
    q, k, v = qkv(machine, 70, 71, width)
    k[:, :, 70] *= 1000
    v[:, :, 70] *= 100
    check_attention(q, k, v, attn_mask=draw_mask(70, 71), is_causal=True)
    if machine.takes_large_cases:
        # More tasks than a persistent grid has blocks.
        mask = draw_mask(70)
        check_attention(*qkv(machine, 65, 70, width, heads=150, batch=2), attn_mask=mask)


CHECKS = [quantize_kv, quantize_q, attend_int8]
