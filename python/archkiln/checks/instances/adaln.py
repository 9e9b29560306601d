import torch

from archkiln.checks import norm as checks
from archkiln.checks.machine import Machine


def adaln(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    shapes = [(9, 8), (5, 264), (3, 1032), (2, 5376), (1, 65536 // dtype.itemsize)]
    shapes += [(3, 1), (9, 63)] if schedule == "any" else []
    shapes += [(1, 32776)] if schedule == "stepped" else []
    for index, (rows, width) in enumerate(shapes):
        x = machine.randn(2, rows, width, dtype=dtype) + 1
        terms = machine.randn(2, 1, 2 * width, dtype=(dtype, torch.float32)[index % 2])
        scale, shift = terms.chunk(2, dim=-1)
        for name in ("adaln", "rms_adaln"):
            checks.check_adaln(name, x, scale, shift)


CHECKS = [adaln]
