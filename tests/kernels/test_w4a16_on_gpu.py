"""What only hardware can show: overlapping launches, graphs and large sizes."""

import subprocess
import sys

import pytest
import torch

import archkiln as ak
from archkiln.checks.w4a16 import assert_matches, check_linear, layer, shuffled

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("m", [1, 4, 7, 16, 30, 64, 130, 2048])
@pytest.mark.parametrize(("k", "n"), [(6144, 2048), (2048, 12288), (2688, 5003)])
def test_real_sizes_are_right_and_repeatable(gpu, m, k, n):
    x, weights = gpu.randn(m, k), layer(gpu, n, k)
    first = check_linear(x, weights)
    assert all(torch.equal(ak.w4a16_linear(x, **weights), first) for _ in range(50))


@pytest.mark.parametrize("n", [32776, 32777])
def test_outputs_past_2_to_the_31(gpu, n):
    x, weights = gpu.randn(65537, 64), layer(gpu, n, 64)
    assert_matches(ak.w4a16_linear(x, **weights)[-130:], x[-130:], **weights)


@pytest.mark.parametrize("m", [1, 16, 300])
def test_weights_past_2_to_the_32_bytes(gpu, m):
    x, weights = gpu.randn(m, 65536), layer(gpu, 131136, 65536, 256)
    last = {name: weights[name][..., -64:] for name in ("wscales", "wzeros", "bias")}
    out = ak.w4a16_linear(x, **weights)[:, -64:]
    assert_matches(out, x, weights["qweight"][-64:], **last, group_size=256)


@pytest.mark.parametrize("stride", [2**22, 2**24])
def test_inputs_past_2_to_the_31(gpu, stride):
    m = 2**31 // stride + 9
    x = torch.empty(m, stride, dtype=torch.bfloat16, device="cuda")[:, :128].normal_()
    check_linear(x, layer(gpu, 40, 128))
    check_linear(x, layer(gpu, 40, 128), shuffled(gpu, 128))


@pytest.mark.parametrize("m", [1, 16, 64, 1024])
@pytest.mark.parametrize("written", ["x", "qweight", "wscales", "wzeros", "bias", "input_order"])
def test_a_layer_waits_for_the_kernel_that_wrote_any_input(gpu, m, written):
    """Our kernels let the next one start early, so the writer is one of them: it copies a tensor's
    bits over NaN and noise, by gathering its columns in their own order."""
    arguments = {"x": gpu.randn(m, 2048), **layer(gpu, 2048, 2048)}
    if written == "input_order":
        arguments[written] = shuffled(gpu, 2048)
    expected, source = ak.w4a16_linear(**arguments), arguments[written]
    late = arguments[written] = source.clone()
    identity = torch.arange(1024, dtype=torch.int32, device="cuda")
    busy = gpu.randn(16, 16384), *layer(gpu, 64, 16384).values()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        late.view(torch.uint8).fill_(0xFF)
        ak.w4a16_linear(*busy)
        pointers = (tensor.data_ptr() for tensor in (source, identity, late))
        stream = torch.cuda.current_stream().cuda_stream
        ak.launch.gather_columns(*pointers, late.nbytes // 2048, 1024, 1024, stream=stream)
        out = ak.w4a16_linear(**arguments)
    for _ in range(20):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("m", [1, 16, 64, 1024])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_chain_equals_one_that_stops_after_every_layer(gpu, m, dtype):
    def chain(pause):
        x = start
        for _ in range(12):
            x = ak.w4a16_linear(x, **weights)
            pause()
        return x

    scales_dtype = torch.float16 if dtype is torch.float32 else dtype
    start = gpu.randn(m, 2048, dtype=dtype)
    weights = layer(gpu, 2048, 2048, dtype=scales_dtype, zeros=False)
    weights["wzeros"] = weights["wscales"] / 2
    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(out, expected)


def test_tensors_on_another_device(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, module = gpu.randn(16, 512), ak.nn.W4A16Linear.from_packed(**layer(gpu, 256, 512))
    expected, out = module(x), module.to(1)(x.to(1))
    assert (out.get_device(), torch.cuda.current_device()) == (1, 0)
    assert torch.equal(out.to(0), expected)


def test_tensors_on_two_devices_are_refused(gpu):
    weights = layer(gpu, 8, 64)
    for name in ("qweight", "wscales", "wzeros", "bias"):
        with pytest.raises(ValueError, match=rf"{name} should be .*on cuda:0, but is .* on cpu"):
            ak.w4a16_linear(gpu.randn(2, 64), **weights | {name: weights[name].cpu()})


FIRST_CALLS_IN_A_GRAPH = """
import archkiln as ak, torch
layer = ak.nn.W4A16Linear.from_float(torch.nn.Linear(512, 256)).cuda()
x = torch.zeros(300, 512, dtype=torch.bfloat16, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outs = {m: layer(x[:m]) for m in (1, 16, 300)}
for _ in range(2):
    x.normal_()
    graph.replay()
    assert all(out.any() and torch.equal(out, layer(x[:m])) for m, out in outs.items())
"""


def test_the_first_calls_can_be_captured_and_replayed_on_new_inputs(gpu):
    done = subprocess.run(
        [sys.executable, "-c", FIRST_CALLS_IN_A_GRAPH], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
