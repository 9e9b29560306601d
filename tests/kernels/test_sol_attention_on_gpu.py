"""What only hardware can show of Sol attention: real lengths, graphs and memory."""

import pytest
import torch

import archkiln as ak
from archkiln.checks.sol import check_sol, projection, video

pytestmark = pytest.mark.gpu
SETTINGS = [{}, {"tau": 1.3, "token_aug": 256}, {"topk_ratio": 0.1}]


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_110000_tokens_are_right_and_repeatable(gpu, options):
    inputs = video(gpu, 110000, heads=2, head_dim=128)
    first = check_sol(*inputs, blocks=[0, 1, 500, 1001, 1717, 1718], **options)
    for _ in range(50):
        assert torch.equal(ak.sol_attn(*inputs, **options), first)


def test_300000_keys_and_offsets_past_2_to_the_31(gpu):
    q, k, v = video(gpu, 300000, head_dim=128)
    check_sol(q[:, -200:], k, v, q_offset=299800, token_aug=256)

    inputs = video(gpu, 130)
    spread = torch.empty(1, 130, 1, 2**24, dtype=torch.bfloat16, device="cuda")
    views = [spread[..., 64 * i : 64 * i + 64].copy_(x) for i, x in enumerate(inputs)]
    assert torch.equal(ak.sol_attn(*views), ak.sol_attn(*inputs))


@pytest.mark.parametrize("shape", [(65537, 9, 1, 64), (1, 9, 65537, 64)])
def test_more_heads_than_a_grid_axis_holds(gpu, shape):
    inputs = [gpu.randn(*shape) for _ in "qkv"]
    last = check_sol(*(x[-1:, :, -1:] for x in inputs))
    assert torch.equal(ak.sol_attn(*inputs)[-1:, :, -1:], last)


def test_graphs_replay_on_new_inputs(gpu):
    """Capture fails on any synchronization, and runs on a side stream."""
    qkv, described = projection(gpu, 3000, 4, 128, 48)

    def both():
        chunked = ak.sol_attn_chunked(qkv.split(1024), *described, token_aug=256)
        return *chunked, ak.sol_attn(*qkv.view(1, 3000, 3, 4, 128).unbind(2), topk_ratio=0.1)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = both()
    for _ in range(2):
        qkv.copy_(projection(gpu, 3000, 4, 128, 48)[0])
        graph.replay()
        assert all(map(torch.equal, results, both()))
    assert ak.sol_attn_is_available()
    assert not ak.sol_attn_is_available(head_dim=96)


def test_the_workspace_is_bounded(gpu):
    inputs = [x.expand(1, -1, 30, -1) for x in video(gpu, 60000, head_dim=128)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = ak.sol_attn(*inputs, token_aug=256)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 1.05 * 2**30
