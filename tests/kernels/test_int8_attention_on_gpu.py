"""What only hardware can show of attention: real lengths, 64-bit offsets and graphs."""

import pytest
import torch

import archkiln as ak
from archkiln.checks.attention import check_attention, qkv

pytestmark = pytest.mark.gpu


def last(count, length):
    return torch.arange(length - count, length, device="cuda")


@pytest.mark.parametrize(("queries", "keys"), [(4608, 4608), (110000, 110000), (200, 300000)])
def test_long_sequences(gpu, queries, keys):
    check_attention(*qkv(gpu, queries, keys, 128, heads=2), rows=last(200, queries))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_repeated_calls_give_the_same_bits(gpu, head_dim):
    inputs = qkv(gpu, 2100, 2100, head_dim, heads=24, kv_heads=8)
    first = check_attention(*inputs, rows=last(100, 2100), is_causal=head_dim == 256)
    for _ in range(50):
        assert torch.equal(ak.int8_attention(*inputs, is_causal=head_dim == 256), first)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65537)])
def test_more_heads_than_a_grid_axis_holds(gpu, batch, heads):
    check_attention(*qkv(gpu, 2, 9, 64, heads=heads, batch=batch))


def test_offsets_past_2_to_the_31(gpu):
    inputs = qkv(gpu, 130, 130, 64)
    spread = torch.empty(130, 2**24, dtype=torch.bfloat16, device="cuda")[None, None]
    views = [spread[..., 64 * i : 64 * i + 64].copy_(x) for i, x in enumerate(inputs)]
    assert torch.equal(ak.int8_attention(*views), ak.int8_attention(*inputs))

    q, k, v = qkv(gpu, 2**16 + 1, 9, 128)
    out = ak.int8_attention(q.expand(1, 260, -1, -1), k, v)
    assert torch.equal(out[:, -1:], ak.int8_attention(q, k, v))

    q, k, v = qkv(gpu, 47000, 47000, 64)
    mask = torch.ones(47000, 47000, dtype=torch.bool, device="cuda")
    mask[-9:, 100:] = False
    check_attention(q, k, v, rows=last(20, 47000), attn_mask=mask)


def test_a_graph_replays_a_chain_on_new_inputs(gpu):
    """Our kernels start early, so a chain of them must equal one that stops after every call."""

    def chain(pause):
        x = q
        for _ in range(4):
            x = ak.int8_attention(x, k, x, scale=1.0)
            pause()
        return x

    q, k, _ = qkv(gpu, 700, 700, 128, heads=8)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(3):
        q.normal_()
        graph.replay()
        assert torch.equal(out, chain(torch.cuda.synchronize))


def test_it_is_available(gpu):
    assert ak.int8_attention_is_available()
    assert not ak.int8_attention_is_available("cpu")


def test_a_call_allocates_its_output_and_the_int8_copies(gpu):
    q, k, v = gpu.randn(1, 8192, 3, 8, 128).permute(2, 0, 3, 1, 4)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()
    ak.int8_attention(q, k, v)
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] - before["allocation.all.allocated"] == 2
    extra = after["requested_bytes.all.peak"] - before["requested_bytes.all.current"]
    assert extra <= (2 + 3.1) * q.numel()
