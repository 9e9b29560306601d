"""What only hardware can show: graphs, devices, and sizes too large to emulate."""

import subprocess
import sys

import pytest
import torch

import archkiln as ak
from archkiln.checks.int8 import assert_quantized, check_linear, layer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("m", "k", "n"), [(4096, 4096, 4096), (4608, 3072, 3072), (333, 2688, 5376)]
)
def test_real_sizes_are_right_and_repeatable(gpu, m, k, n):
    x, weights = gpu.randn(m, k), layer(gpu, n, k)
    first = check_linear(x, weights, 64)
    for _ in range(50):
        assert torch.equal(ak.int8_linear(x, **weights, convrot=True, convrot_groupsize=64), first)


@pytest.mark.parametrize("n", [32776, 32777])
def test_outputs_past_2_to_the_31(gpu, n):
    x, weights = gpu.randn(65537, 32), layer(gpu, n, 32)
    out = ak.int8_linear(x, **weights)
    assert torch.equal(out[-130:], check_linear(x[-130:], weights))


def test_inputs_past_2_to_the_31(gpu):
    x = gpu.randn(1, 32768).repeat(65600, 1)
    x[-3:] = gpu.randn(3, 32768)
    codes, scales = ak.quantize_int8_convrot(x)
    assert_quantized((codes[-3:], scales[-3:]), x[-3:], 256)
    restored = ak.dequantize_int8_convrot(codes, scales, out_dtype=torch.bfloat16)[-3:]
    assert torch.equal(restored, ak.dequantize_int8_convrot(codes[-3:], scales[-3:]).bfloat16())
    weights = layer(gpu, 16, 32768)
    assert torch.equal(ak.int8_linear(x, **weights)[-9:], check_linear(x[-9:], weights))
    wide = ak.int8_linear(x[-9:], codes, scales)[:, -8:]
    assert torch.equal(wide, ak.int8_linear(x[-9:], codes[-8:], scales[-8:]))


@pytest.mark.parametrize("m", [1, 24, 700])
def test_each_layer_waits_for_the_kernel_that_wrote_its_inputs(gpu, m):
    """Our kernels start early, so a chain of them must equal one that stops after every call."""

    def chain(pause):
        x = start
        for _ in range(12):
            weight = ak.quantize_int8_convrot(floats)
            pause()
            x = ak.int8_linear(x, *weight, convrot=True, residual=x, residual_scale=gate)
            pause()
        return x

    start, floats, gate = gpu.randn(m, 2048), gpu.randn(2048, 2048) / 45, gpu.randn(2048)
    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(out, expected)


def test_tensors_on_another_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, weights = gpu.randn(200, 512), layer(gpu, 256, 512)
    out = ak.int8_linear(x.to(1), **{name: tensor.to(1) for name, tensor in weights.items()})
    assert (out.get_device(), torch.cuda.current_device()) == (1, 0)
    assert torch.equal(out.to(0), ak.int8_linear(x, **weights))


def test_tensors_on_two_devices_are_refused(gpu):
    weights = layer(gpu, 8, 64)
    for name, tensor in weights.items():
        with pytest.raises(ValueError, match=rf"{name} should be .* on cuda:0, but is .* on cpu"):
            ak.int8_linear(gpu.randn(2, 64), **weights | {name: tensor.cpu()})


def test_memory_beyond_the_output_is_the_quantized_input(gpu):
    m, k, n = 1024, 2048, 1024
    x, weights, residual = gpu.randn(m, 2 * k), layer(gpu, n, k), gpu.randn(m, n)
    options = {"convrot": True, "input_act": "swiglu", "residual_scale": gpu.randn(n)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    ak.int8_linear(x, **weights, residual=residual, **options)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == m * (2 * n + k + 4)


FIRST_CALL_IN_A_GRAPH = """
import archkiln as ak, torch
ak.launch, ak.ops
assert not torch.cuda.is_initialized()
x = torch.zeros(300, 512, dtype=torch.bfloat16, device="cuda")
weight = torch.randint(-128, 128, (256, 512), dtype=torch.int8, device="cuda")
scale = torch.rand(256, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = ak.int8_linear(x, weight, scale, convrot=True)
for _ in range(2):
    x.normal_()
    graph.replay()
    assert out.any() and torch.equal(out, ak.int8_linear(x, weight, scale, convrot=True))
"""


def test_the_first_call_can_be_captured_and_replayed_on_new_inputs(gpu):
    done = subprocess.run(
        [sys.executable, "-c", FIRST_CALL_IN_A_GRAPH], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
