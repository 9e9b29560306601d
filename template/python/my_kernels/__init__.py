"""GPU kernels. `my_kernels.launch` takes raw pointers, and `my_kernels.ops` torch tensors."""

from archkiln.runtime.extension import guard_extension

guard_extension(__name__, __path__)
