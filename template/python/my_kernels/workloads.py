"""How `archkiln tune` calls each op."""

from functools import partial

import torch
from torch import Tensor

from archkiln.tuning import Workload
from my_kernels.ops import leaky_relu


def _leaky_relu(count: int, dtype: torch.dtype, device: str) -> partial[Tensor]:
    return partial(leaky_relu, torch.randn(count, dtype=dtype, device=device))


WORKLOADS = {
    "leaky_relu": Workload(
        _leaky_relu,
        axes={"COUNT": 1},
        shapes=[(2**power,) for power in range(10, 27, 2)],
        dtypes=["bfloat16", "float16", "float32"],
    ),
}
