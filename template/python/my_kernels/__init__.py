"""GPU kernels. `my_kernels.launch` takes raw pointers, and `my_kernels.ops` torch tensors."""
