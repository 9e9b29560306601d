import torch

from archkiln.checks.machine import Machine
from archkiln.checks.sol import check_chunked, check_sol, projection, video


def sol_prepare(machine: Machine, schedule: str, head_dim: int, roped: int) -> None:
    if roped:
        qkv, described = projection(machine, 73, 1, head_dim, 3 * head_dim // 8, torch.float16)
        *sizes, (q_norm, k_norm) = described
        # Weights of two types meet in fp32.
        for norms in ([q_norm, k_norm], [q_norm.half(), k_norm.half()], [q_norm.half(), k_norm]):
            check_chunked(qkv, (*sizes, norms), 64, split_half=head_dim == 128)
    else:
        check_sol(*video(machine, 73, head_dim=head_dim))


def sol_route(machine: Machine, schedule: str) -> None:
    check_sol(*video(machine, 265), topk_ratio=0.3, sink_blocks=(0, 1))


def sol_statistics(machine: Machine, schedule: str) -> None:
    check_sol(*video(machine, 265), tau=0.5)


def sol_pooled_product(machine: Machine, schedule: str, scoring: int) -> None:
    q, k, v = video(machine, 1100 if scoring else 200)
    check_sol(q[:, :9], k, v)


def sol_score_tokens(machine: Machine, schedule: str, head_dim: int, selecting: int) -> None:
    q, k, v = video(machine, 521, head_dim=head_dim)
    check_sol(q[:, :64], k, v, token_aug=128 if selecting else 64, tau=2.0)


def sol_gather_tokens(machine: Machine, schedule: str, head_dim: int) -> None:
    q, k, v = video(machine, 521, head_dim=head_dim)
    check_sol(q[:, :9], k, v, token_aug=256, tau=2.0, key_bias=machine.randn(521))


def sol_attn(machine: Machine, schedule: str, head_dim: int, biased: int) -> None:
    # Three query blocks with different routes, a ragged end, and gathered tokens.
    cases = [(129, 393, 1, 64 * biased)]
    if machine.takes_large_cases:
        cases += [(1217, 2200, 2, 256), (200, 200, 140, 0)]
    for queries, keys, heads, token_aug in cases:
        q, k, v = video(
            machine, keys, heads, head_dim, dtype=torch.float16 if biased else torch.bfloat16
        )
        bias = machine.randn(keys) if biased else None
        check_sol(
            q[:, :queries],
            k,
            v,
            tau=0.5,
            key_bias=bias,
            token_aug=token_aug,
            blocks=[3] if heads > 2 else None,
        )


CHECKS = [
    sol_prepare,
    sol_statistics,
    sol_pooled_product,
    sol_route,
    sol_score_tokens,
    sol_gather_tokens,
    sol_attn,
]
