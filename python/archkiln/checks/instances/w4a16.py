import torch

import archkiln as ak
from archkiln.checks.machine import DTYPES, Machine
from archkiln.checks.w4a16 import check_linear, layer, shuffled
from archkiln.ops.tensors import FLOAT_CODES
from archkiln.reference import w4a16 as reference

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


def narrow_rows(machine: Machine, schedule: str) -> None:
    address = machine.emulator.address if machine.emulator else torch.Tensor.data_ptr
    sizes = torch.tensor([1, 1e5, 1e-30, 0, 1, 1, 1], device=machine.device)[:, None]
    for k in (32, 2080):
        x = (machine.randn(7, k + 4, dtype=torch.float32) * sizes)[:, :k]
        x[4, 0], x[5, k // 3], x[6, -1] = -1e6, 1e9, 3e38
        narrowed = torch.full((7, k), torch.nan, dtype=torch.float16, device=machine.device)
        peaks = torch.full_like(sizes, torch.nan)
        ak.launch.narrow_rows(*map(address, (x, narrowed, peaks)), 7, k, k + 4, x.get_device())
        assert torch.equal(peaks, reference.row_peaks(x))
        # One rounding to fp16, after a reciprocal that is good to fp32's last bits.
        exact = x.double() / peaks
        torch.testing.assert_close(narrowed.double(), exact, rtol=2**-11 + 2**-21, atol=2**-25)


def widen_rows(machine: Machine, schedule: str) -> None:
    address = machine.emulator.address if machine.emulator else torch.Tensor.data_ptr
    for n, dtype in zip((1, 67, 512, 1157), (*DTYPES, None), strict=True):
        product = machine.randn(3, n, dtype=torch.float16)
        peaks = torch.tensor([[0.3], [1e5], [1e30]], device=machine.device)
        out, exact = torch.full_like(product.float(), torch.nan), product.double() * peaks
        terms = (0, 0)
        if dtype is not None:
            bias = machine.randn(n, dtype=dtype)
            terms, exact = (address(bias), FLOAT_CODES[dtype]), exact + bias
        ak.launch.widen_rows(*map(address, (product, peaks, out)), 3, n, *terms, out.get_device())
        torch.testing.assert_close(out.double(), exact, rtol=2**-23, atol=0)


CHECKS = [w4a16_gemm, gather_columns, narrow_rows, widen_rows]
