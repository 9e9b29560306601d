import torch

import archkiln as ak
from archkiln.checks.machine import Machine
from archkiln.checks.w4a16 import check_linear, layer, shuffled

# k, n and the group size: every group size, odd numbers of groups, and ragged tiles.
LAYERS = [(32, 8, 32), (416, 136, 32), (320, 67, 64), (384, 9, 128), (768, 24, 256), (160, 40, -1)]
FEW_TOKENS = {"dot1": 1, "dot4": 7, "skinny2": 2, "skinny4": 4, "skinny8": 8}


def w4a16_gemm(machine: Machine, schedule: str, dtype: torch.dtype) -> None:
    cases = [(m, *shape) for m, shape in zip((1, 129, 9, 65, 17, 63), LAYERS, strict=True)]
    if machine.emulator is None or schedule.startswith(("dot", "wmma")):
        cases.append((3, 4416, 16, 64))  # each wave or block takes several turns at K
    if machine.takes_large_cases:
        # Several tiles a block, with both fewer and more steps than there are stages.
        cases += [(2177, 64, 4104, 64), (2177, 2432, 4104, 128)]
        # Each way to split K.
        cases += [(7, 4096, n, 64) for n in (1000, 2304, 4096, 6144, 8192, 12288)]
    for index, (m, k, n, group_size) in enumerate(cases):
        m = min(m, FEW_TOKENS.get(schedule, m))
        weights = layer(machine, n, k, group_size, dtype, zeros=index % 3 != 2, bias=index % 4 != 3)
        check_linear(machine.randn(m, k, dtype=dtype), weights)


def gather_columns(machine: Machine, schedule: str) -> None:
    for m, k in ((1, 32), (9, 1056)):
        x, order = machine.randn(m, k), shuffled(machine, k)
        gathered = torch.full_like(x, torch.nan)
        address = machine.emulator.address if machine.emulator else torch.Tensor.data_ptr
        ak.launch.gather_columns(*map(address, (x, order, gathered)), m, k, k, x.get_device())
        assert torch.equal(gathered, x[:, order])


CHECKS = [w4a16_gemm, gather_columns]
