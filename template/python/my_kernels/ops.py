"""The torch functions, registered under `torch.ops.my_kernels`."""

from torch import Tensor

from archkiln.ops.placement import GPU, Placement, off_gpu
from archkiln.ops.registry import torch_op
from archkiln.ops.tensors import float_code
from my_kernels import launch, reference


def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    """x where it is positive, and slope * x elsewhere."""
    return _leaky_relu(x, slope)


@torch_op("leaky_relu", fake=lambda x, slope: x.new_empty(x.shape))
def _leaky_relu(x: Tensor, slope: float) -> Tensor:
    count, dtype = x.numel(), float_code("leaky_relu", "x", x.dtype)
    place: Placement | None = GPU
    if not x.is_cuda:
        place = off_gpu("leaky_relu", x, "my_kernels", count=count, slope=slope, dtype=dtype)
    if place is None:
        return reference.leaky_relu(x, slope)
    x, device = x.contiguous(), x.get_device()
    out = place.empty(tuple(x.shape), x.dtype, device)
    pointers = place.address(x), place.address(out)
    launch.leaky_relu(*pointers, count, slope, dtype, device, place.stream(device))
    return out
