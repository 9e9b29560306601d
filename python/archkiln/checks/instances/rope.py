import torch

from archkiln.checks import norm as checks
from archkiln.checks.machine import DTYPES, Machine


def rope(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    sizes = [(16, 16), (48, 16), (128, 96), (256, 256)]
    sizes += [(1168, 1040)] if schedule != "aligned" else []
    sizes += [(2, 2), (70, 22)] if schedule == "any" else []
    for index, (head_dim, rot_dim) in enumerate(sizes):
        q, k, _ = machine.randn(2, 3, 8, head_dim, dtype=dtype).split([5, 2, 1], dim=2)
        scales = [machine.randn(head_dim, dtype=DTYPES[index % 3]) for _ in range(2)]
        whole, part = (
            checks.freqs(machine, 1, 3, 1, rot_dim=width, dtype=DTYPES[(index + turn) % 3])
            for turn, width in enumerate((head_dim, rot_dim))
        )
        checks.check_rope(("apply_rope", "apply_rope_split_half_")[index % 2], q, k, whole)
        checks.check_rope("rms_rope1", q, k, whole, *scales)
        checks.check_rope("rms_rope_split_half_", q, k, part, *scales, rot_dim=rot_dim)


CHECKS = [rope]
