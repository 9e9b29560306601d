"""An int8 linear layer from CuPy's raw pointers, with no torch."""

import cupy as cp

import archkiln as ak
from archkiln import launch

M, K, N, GROUP = 512, 3072, 4096, 256

device = cp.cuda.Device().id
if not (answer := ak.supports("int8_linear", device=device, k=K, group_size=GROUP)):
    raise SystemExit(answer.reason)

with cp.cuda.Stream() as stream:
    random = cp.random.default_rng(0)
    x = random.standard_normal((M, K), dtype=cp.float32).astype(cp.float16)
    weight = (random.standard_normal((N, K), dtype=cp.float32) / K**0.5).astype(cp.float16)

    # A launch never allocates, so every buffer is ours.
    codes, scales = cp.empty((N, K), cp.int8), cp.empty(N, cp.float32)
    out = cp.empty((M, N), cp.float16)
    workspace = cp.empty(launch.int8_linear_workspace_bytes(M, K), cp.uint8)

    launch.quantize_int8_convrot(
        weight.data.ptr, codes.data.ptr, scales.data.ptr, N, K, K, launch.FLOAT16, GROUP,
        device=device, stream=stream.ptr,
    )  # fmt: skip
    launch.int8_linear(
        x.data.ptr, codes.data.ptr, scales.data.ptr, out.data.ptr, workspace.data.ptr, M, N, K,
        x_stride=K, weight_stride=K, weight_scale_stride=1, out_stride=N,
        dtype=launch.FLOAT16, out_dtype=launch.FLOAT16, group_size=GROUP,
        device=device, stream=stream.ptr,
    )  # fmt: skip

    exact = x.astype(cp.float32) @ weight.astype(cp.float32).T
    error = float(cp.linalg.norm(out - exact) / cp.linalg.norm(exact))

print(f"relative error against float32: {error:.4f}")
