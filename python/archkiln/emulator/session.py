"""`emulator.device`: CPU tensors take the real launch path, down to the machine code."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from archkiln.emulator import machine
from archkiln.emulator.counters import Counters
from archkiln.emulator.driver import Request, StandInHip
from archkiln.emulator.estimate import CARDS, Estimate, estimate, reference_card
from archkiln.emulator.memory import Memory
from archkiln.errors import UnsupportedError
from archkiln.names import suggest, target_name
from archkiln.ops.placement import Placement, host_placement
from archkiln.runtime.driver import DeviceInfo
from archkiln.runtime.module import HOST, module_of

_POISON = 0xFF  # NaN in every float type
_ORDINARY = 0x3C  # a positive number in each, for what the workgroups outside a sample would write


@dataclass(frozen=True)
class Launch:
    """A kernel that ran."""

    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    counters: Counters
    estimate: Estimate


class EmulatedGpu:
    index = HOST  # the `device` of raw launches

    def __init__(self, target: str, card: str, sample: bool) -> None:
        self.target, self.card, self.launches = target, card, list[Launch]()
        self._sample, self._memory, self._spent = sample, Memory(), False

    def address(self, tensor: Tensor) -> int:
        """The tensor's address. Kernels may touch only the views given since the last launch."""
        if self._spent:
            self._memory.clear()
            self._spent = False
        size = tensor.element_size()
        strides = [stride * size for stride in tensor.stride()]
        self._memory.allow(tensor.data_ptr(), tuple(tensor.shape), strides, size, owner=tensor)
        return tensor.data_ptr()

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        tensor.view(-1).view(torch.uint8).fill_(_ORDINARY if self._sample else _POISON)
        return tensor

    def _execute(self, request: Request) -> None:
        self._spent = True
        shape = (request.grid, request.block, request.shared_bytes)
        chosen = [(0, 0, 0)] if self._sample else None
        counters = machine.run(request.kernel, *shape, request.arguments, self._memory, chosen)
        ran = 1 if self._sample else math.prod(request.grid)
        modelled = estimate(request.kernel, counters, ran, *shape)
        self.launches.append(
            Launch(request.kernel.name, request.grid, request.block, counters, modelled)
        )


@contextmanager
def device(
    target: str, *, units: int | None = None, sample: bool = False, package: str = "archkiln"
) -> Iterator[EmulatedGpu]:
    """Run this thread's calls on CPU tensors on an emulated RDNA GPU.

    `units` is the processor count that the dispatch sees; the default is the reference card's.
    With `sample`, only the first workgroup of each launch runs: enough for an estimate, and the
    results are meaningless. `package` names another project, whose ops then run beside ours.
    """
    name = target_name(target)
    if (card := reference_card(name)) is None:
        raise UnsupportedError(f"the emulator does not run {target!r}. {suggest(name, CARDS)}")
    gpu = EmulatedGpu(name, card.name, sample)
    # HIP counts workgroup processors, each of which is two compute units.
    info = DeviceInfo(f"emulated {card.name}", name, units or card.compute_units // 2)
    driver = StandInHip([info], gpu._execute)
    with ExitStack() as stack:
        for served in {package, "archkiln"}:
            stack.enter_context(module_of(served).using(driver, for_host=True))
        token = host_placement.set(Placement(gpu.address, gpu._empty, lambda device: 0))
        try:
            yield gpu
        finally:
            host_placement.reset(token)
            gpu._memory.clear()
