"""What only a GPU can show of RoPE and adaLN: sizes past 32 bits, and graphs."""

import pytest
import torch

import archkiln as ak
from archkiln.checks import norm as checks

pytestmark = pytest.mark.gpu


def both_ops(gpu, width):
    """A function of x [..., width] that runs each kernel, and the same with checks."""
    freqs, weight = checks.freqs(gpu, rot_dim=width), gpu.randn(width)

    def run(x):
        return ak.rms_rope1_(ak.adaln(x, weight, weight), freqs, weight)

    def checked(x):
        normed = checks.check_adaln("adaln", x, weight, weight)
        return checks.check_rope("rms_rope1", normed, None, freqs, weight)[0]

    return run, checked


@pytest.mark.parametrize("shape", [(65537, 2, 3), (2, 65537, 3), (3, 2, 65537)])
def test_long_axes(gpu, shape):
    x = gpu.randn(*shape, 16)
    checks.check_rope("apply_rope1", x, None, checks.freqs(gpu, shape[0], 1, shape[2], rot_dim=16))
    checks.check_adaln("adaln", x, gpu.randn(shape[0], 1, shape[2], 16), gpu.randn(shape[1], 1, 16))


def test_offsets_past_32_bits(gpu):
    run, checked = both_ops(gpu, 4096)
    x = torch.randn(2**19 + 8, 4096, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(run(x)[-16:], checked(x[-16:]))
    spread = x[:: 2**12]
    assert spread.stride(0) == 2**24
    checked(spread)
    checks.check_rope("apply_rope1_", spread, None, checks.freqs(gpu, len(spread), rot_dim=4096))


def test_the_same_bits_every_time(gpu):
    run, checked = both_ops(gpu, 5376)
    x = gpu.randn(300, 5376)
    expected = checked(x)
    assert all(torch.equal(run(x), expected) for _ in range(50))


def test_graph_replay_with_new_inputs(gpu):
    run, checked = both_ops(gpu, 128)
    x, graph = gpu.randn(64, 128), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(run(x))
    x.normal_()
    graph.replay()
    assert torch.equal(out, checked(checked(x)))
