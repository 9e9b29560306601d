import random
from itertools import accumulate

import pytest
import torch

import archkiln as ak
from archkiln.checks.attention import error
from archkiln.reference import attention as reference
from support.machines import Machine


def packed(machine, lengths, head_dim=64, spare=0):
    starts = [
        torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=machine.device)
        for side in zip(*lengths, strict=True)
    ]
    q = machine.randn(int(starts[0][-1]) + spare, 4, head_dim)
    k, v = machine.randn(int(starts[1][-1]) + spare, 2, 2, head_dim).unbind(1)
    return q, k, v, *starts


def check(q, k, v, q_starts, k_starts, is_causal):
    out = ak.int8_attention_varlen(q, k, v, q_starts, k_starts, is_causal=is_causal)
    assert (out.shape, out.dtype, out.is_contiguous()) == (q.shape, q.dtype, True)
    assert not out[q_starts[-1] :].any()
    for i in range(len(q_starts) - 1):
        rows, columns = slice(*q_starts[i : i + 2]), slice(*k_starts[i : i + 2])
        own = [x.transpose(0, 1)[None] for x in (q[rows], k[columns], v[columns])]
        queries, keys = own[0].shape[2], own[1].shape[2]
        if not queries or not keys:
            assert not out[rows].any()
            continue
        seen = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
        expected = reference.attention(*own, mask=seen.tril(keys - queries) if is_causal else None)
        assert error(out[rows], expected[0].transpose(0, 1)) <= 0.02
    return out


@pytest.mark.parametrize("is_causal", [False, True])
def test_each_sequence_attends_to_itself(anywhere, is_causal):
    lengths = [(70, 130), (0, 9), (9, 0), (0, 0), (130, 9), (1, 128), (64, 64)]
    check(*packed(anywhere, lengths, spare=3), is_causal)


@pytest.mark.parametrize("seed", range(6))
def test_random_lengths(somewhere, seed):
    draw, longest = random.Random(seed), 1500 if somewhere.takes_large_cases else 140
    count = draw.randint(1, 40 if somewhere.takes_large_cases else 3)
    lengths = [(draw.randint(0, longest), draw.randint(0, longest)) for _ in range(count)]
    check(
        *packed(somewhere, lengths, [40, 128, 256][seed % 3], draw.randint(0, 200)), seed % 2 == 1
    )


def test_a_sequence_has_the_bits_that_it_has_alone_whatever_its_neighbours_hold(somewhere):
    q, k, v, *starts = packed(somewhere, [(9, 9), (70, 70), (9, 9)])
    for x in (q, k, v):
        x[:9] = x[79:] = torch.nan
    alone = ak.int8_attention(*(x[9:79].transpose(0, 1)[None] for x in (q, k, v)))
    out = ak.int8_attention_varlen(q, k, v, *(x.long() for x in starts), 70, 70)
    assert torch.equal(out[9:79], alone[0].transpose(0, 1))


def test_nothing_to_attend_to(somewhere):
    q, k, v, *starts = packed(somewhere, [(9, 0)])
    assert not ak.int8_attention_varlen(q, k, v, *starts).any()
    assert ak.int8_attention_varlen(q[:0], k, v, starts[1], starts[1]).shape == (0, 4, 64)


@pytest.mark.parametrize("starts", [[0, 500, 9], [0, -5, 2**31 - 1], [7, 7, 3]])
def test_no_starts_lead_out_of_bounds(kernels, starts):
    """The emulator and the sanitizer fail a stray access. A GPU call cannot check the starts."""
    q, k, v, *_ = packed(kernels, [(140, 140)])
    starts = torch.tensor(starts, dtype=torch.int32, device=kernels.device)
    assert ak.int8_attention_varlen(q, k, v, starts, starts, is_causal=True).shape == q.shape


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(1, 9, 2, 64)}, r"q should be \[tokens, H, D\]"),
        ({"k": torch.zeros(9, 3, 64)}, "Hkv divides q's 2 heads"),
        ({"v": torch.zeros(8, 2, 64)}, r"v should be .* \[9, 2, 64\]"),
        ({"cu_seqlens_q": torch.tensor([0.0, 9.0])}, "cu_seqlens_q should be int32 or int64"),
        ({"cu_seqlens_k": torch.tensor([0, 4, 9])}, "cu_seqlens_k should be int32 or int64"),
        ({"cu_seqlens_k": torch.tensor([0, 10])}, "cu_seqlens_k should be rising .* at most 9"),
    ],
)
def test_bad_arguments_are_named(change, message):
    starts = {f"cu_seqlens_{name}": torch.tensor([0, 9]) for name in "qk"}
    with pytest.raises(ValueError, match=message):
        ak.int8_attention_varlen(**{n: torch.zeros(9, 2, 64) for n in "qkv"} | starts | change)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile_and_opcheck(device, request):
    machine = request.getfixturevalue("gpu") if device == "cuda" else Machine("cpu", "cpu")
    compiled = torch.compile(ak.int8_attention_varlen, fullgraph=True, backend="aot_eager")
    for lengths in ([(9, 9)], [(70, 9), (5, 65)]):
        inputs = packed(machine, lengths)
        assert torch.equal(compiled(*inputs), ak.int8_attention_varlen(*inputs))
    torch.library.opcheck(torch.ops.archkiln.int8_attention_varlen.default, (*inputs, None, True))


@pytest.mark.gpu
def test_a_graph_replays_with_new_lengths(gpu):
    q, k, v, *starts = packed(gpu, [(300, 300), (500, 500)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ak.int8_attention_varlen(q, k, v, *starts)
    starts[0][1], starts[1][1] = 700, 50
    graph.replay()
    assert torch.equal(out, check(q, k, v, *starts, False))
