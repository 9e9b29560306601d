"""Each op in plain torch. CPU tensors run this, and the tests compare the kernels with it."""

import torch
from torch import Tensor


def leaky_relu(x: Tensor, slope: float) -> Tensor:
    return torch.where(x > 0, x, (slope * x.float()).to(x.dtype)).contiguous()
