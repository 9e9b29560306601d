import weakref

import pytest
import torch

import archkiln as ak
from archkiln.checks.attention import error, layouts
from archkiln.checks.sol import check_chunked, check_sol, projection, traced, video
from archkiln.ops import sol_attention, sol_chunked
from archkiln.reference import attention as dense
from archkiln.reference import sol as reference
from archkiln.runtime.module import module_of
from support.machines import EMULATED, Machine, open_machine

CPU = Machine("cpu", "cpu")


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), *EMULATED[-1:]])
def kernels(request):
    """For logic that all targets share, one emulated target is enough."""
    with open_machine(request.param) as opened:
        yield opened


def dense_attention(q, k, v, **options):
    return dense.attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def test_the_reference_with_every_block_exact_is_dense_attention():
    inputs, bias = video(CPU, 300, heads=2, dtype=torch.float32), torch.randn(300)
    expected = dense_attention(*inputs, mask=bias)
    assert error(ak.sol_attn(*inputs, tau=-1e9, key_bias=bias), expected) < 1e-5
    assert error(ak.sol_attn(*inputs, sink_q=[0, 5], key_bias=bias), expected) < 1e-5


@pytest.mark.parametrize("token_aug", [0, 128])
def test_the_references_tail_is_exact_when_nothing_varies_within_a_block(token_aug):
    q, k, v = (torch.randn(1, n, 1, 64) for n in (5, 10, 10))
    q, k, v = (x.repeat_interleave(640 // x.shape[1], 1)[:, :600] for x in (q, k, v))
    assert error(ak.sol_attn(q, k, v, token_aug=token_aug), dense_attention(q, k, v)) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tail": False},
        {"tau": -0.5, "scale": -0.1},
        {"scale": 0.0},
        {"topk_ratio": 0.25, "sink_blocks": (1, 3)},
        {"topk_ratio": 0.01, "sink_blocks": (0, 99)},
        {"sink_blocks": (0, 2), "sink_q": (1, 2), "tau": 3.0},
        {"token_aug": 192, "tau": 1.3},
        {"token_aug": 64, "topk_ratio": 0.1, "tail": False},
    ],
    ids=str,
)
def test_routing_options(kernels, options):
    check_sol(*video(kernels, 700), **options)


@pytest.mark.parametrize("tokens", [1, 9, 63, 65, 129])
def test_ragged_lengths(kernels, tokens):
    check_sol(*video(kernels, tokens, head_dim=128, dtype=torch.float16), token_aug=64)


@pytest.mark.parametrize("q_offset", [0, 128, 200, 570])
def test_queries_at_an_offset(kernels, q_offset):
    q, k, v = video(kernels, 700)
    check_sol(q[:, q_offset : q_offset + 130], k, v, q_offset=q_offset, tau=2.0)


@pytest.mark.parametrize("shape", [(300,), (2, 300), (1, 1, 1, 300), (2, 1, 1, 300)])
def test_key_bias(kernels, shape):
    inputs, bias = video(kernels, 300, batch=2), kernels.randn(*shape)
    check_sol(*inputs, key_bias=bias > 0 if len(shape) == 4 else bias, token_aug=64, tau=2.0)


def test_all_keys_masked_and_no_tail_gives_zeros(kernels):
    bias = torch.zeros(100, dtype=torch.bool, device=kernels.device)
    assert not ak.sol_attn(*video(kernels, 100), key_bias=bias, tail=False).any()


@pytest.mark.parametrize(
    "options", [{"tail": False, "topk_ratio": 0.2}, {"token_aug": 64}], ids=str
)
def test_block_lengths_and_the_coarse_branch(kernels, options):
    inputs = video(kernels, 400, heads=2)
    block_len = torch.tensor([64, 0, 17, 99, 48, 63, 40], dtype=torch.int32, device=kernels.device)
    dead = ~reference.live_tokens(400, block_len, kernels.device).flatten()[:400]
    for x in inputs:
        x[:, dead] = torch.nan
    check_sol(*inputs, block_len=block_len, key_bias=kernels.randn(400), **options)
    check_sol(*inputs, block_len=block_len, coarse_gate=kernels.randn(1, 400, 2, 64), **options)


def test_with_every_block_exact_it_is_dense_attention(kernels):
    inputs = [kernels.randn(1, 330, 2, 128) for _ in "qkv"]
    assert error(ak.sol_attn(*inputs, tau=-1e9), dense_attention(*inputs)) <= 0.02


def test_gaussian_data_and_a_sink(kernels):
    q, k, v = (kernels.randn(1, 16001, 1, 64) for _ in "qkv")
    check_sol(q[:, :64], k, v)
    q[..., 0], k[..., 0], k[:, 0] = 4, 0, 0
    k[:, 0, :, 0] = 16
    v[:, 1:] += 1
    check_sol(q[:, :64], k, v, sink_blocks=(0, 1))


def test_extreme_values(kernels):
    q, k, v = video(kernels, 300, dtype=torch.float16)
    v[..., 0], v[..., 1] = 60000, 0
    out = ak.sol_attn(q.fill_(448), k.fill_(-1880), v, token_aug=64).float()
    assert (out[..., 0] == 60000).all()
    assert (
        error(out[..., 1:], v[..., 1:].float().mean(1, keepdim=True).expand(1, 300, 1, 63)) <= 0.02
    )


@pytest.mark.parametrize(("options", "cosine"), [({}, 0.998), ({"topk_ratio": 0.2}, 0.995)])
def test_end_to_end(kernels, options, cosine):
    inputs = video(kernels, 1000)
    out, expected = (
        ak.sol_attn(*inputs, **options),
        reference.sol_attention(*inputs, reference.Settings(0.125, **options)),
    )
    assert torch.cosine_similarity(out.float().flatten(), expected.flatten(), 0) > cosine


def run_every_schedule(machine, *inputs, **options):
    outputs = []
    for schedule in machine.schedules("sol_attn"):
        with module_of().pinned(f"sol_attn.{schedule}"), machine.launches() as ran:
            outputs.append(ak.sol_attn(*inputs, **options))
        assert any(name.startswith(f"sol_attn_{schedule}") for name in ran)
    assert len(outputs) > 1
    return outputs


def test_paired_blocks_give_the_bits_of_unpaired_ones(machine):
    q, k, v = video(machine, 600)
    first, *others = run_every_schedule(machine, q[:, :130], k, v, token_aug=128)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("tokens", [3137, 3200])
def test_pairing_keeps_the_bits_of_long_sequences(kernels, tokens):
    inputs = video(kernels, tokens, head_dim=128 if tokens == 3137 else 64)
    first, *others = run_every_schedule(kernels, *inputs, token_aug=256 * (tokens == 3200))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(4))
def test_members_with_very_different_routes(gpu, seed):
    """One member skips hundreds of blocks that another takes, and short blocks break up tiles."""
    torch.manual_seed(seed)
    inputs = [gpu.randn(1, 400 * 64, 2, 128) for _ in "qkv"]
    block_len = torch.randint(1, 500, (400,), dtype=torch.int32, device=gpu.device)
    options = {"tau": [0.0, 1.0, 2.0, 9.0][seed], "sink_q": (4, 5), "block_len": block_len}
    expected = check_sol(*inputs, blocks=[3, 4, 5, 399], **options)
    assert all(torch.equal(expected, out) for out in run_every_schedule(gpu, *inputs, **options))


def test_pairing_saves_global_bytes_and_keeps_the_matrix_share():
    inputs, launches = video(CPU, 2048, head_dim=128), []
    for schedule in ("paired", "unpaired"):
        with ak.emulator.device("gfx1201") as gpu, module_of().pinned(f"sol_attn.{schedule}"):
            ak.sol_attn(*inputs)
        launches.append(gpu.launches[-1].estimate)
    assert launches[0].global_bytes_read < 0.8 * launches[1].global_bytes_read
    assert launches[0].matrix_share >= 0.4


def test_views_batches_and_turns_give_the_same_bits(kernels, monkeypatch):
    inputs = video(kernels, 70, heads=3)
    expected = ak.sol_attn(*inputs)
    for views in zip(*map(layouts, inputs), strict=True):
        assert torch.equal(ak.sol_attn(*views), expected)
    assert ak.sol_attn(*(x[:0] for x in inputs)).shape == (0, 70, 3, 64)

    inputs = video(kernels, 70, heads=2, batch=2)
    options = {"key_bias": kernels.randn(2, 70), "coarse_gate": kernels.randn(2, 70, 2, 64)}
    expected = check_sol(*inputs, **options)
    monkeypatch.setattr(sol_attention, "WORKSPACE_BYTES", 1)
    assert torch.equal(ak.sol_attn(*inputs, **options), expected)


def test_the_producer_uses_the_last_steps_statistics(kernels, monkeypatch):
    qkv, described = projection(kernels, 450, 2, 64, 32)
    out, kmean, vscale = check_chunked(qkv, described, 192, token_aug=64)
    again = ak.sol_attn_chunked(iter(qkv.split(128)), *described, kmean, vscale, token_aug=64)
    assert all(map(torch.equal, again, (out, kmean, vscale)))

    monkeypatch.setattr(sol_chunked, "ATTENDING_BYTES", 1)
    block_len = torch.tensor([64, 5, 17, 64, 48, 63, 40, 9], dtype=torch.int32, device=qkv.device)
    stale = (kmean + kernels.randn(2, 64) / 4, vscale)
    gate = kernels.randn(1, 450, 2, 64)
    check_chunked(qkv, described, 64, stale, False, block_len=block_len, coarse_gate=gate)


def test_values_may_outgrow_the_scales_of_the_step_before(kernels):
    qkv, described = projection(kernels, 70, 1, 64, 8)
    qkv[:, 128:] = 3
    statistics = (
        torch.zeros(1, 64, device=qkv.device),
        torch.full((1, 64), 1 / 127, device=qkv.device),
    )
    out, _, vscale = ak.sol_attn_chunked([qkv], *described, *statistics)
    assert (out == 3).all()
    torch.testing.assert_close(vscale, 3.3 * statistics[1])


def test_the_producer_on_the_cpu_agrees_with_the_kernels():
    if not EMULATED:
        pytest.skip("needs an emulated target")
    qkv, described = projection(CPU, 300, 1, 64, 24)
    expected = ak.sol_attn_chunked(qkv.split(128), *described)
    with open_machine(EMULATED[-1]):
        found, choices = traced(ak.sol_attn_chunked, iter(qkv.split(128)), *described)
    assert choices
    assert max(map(error, found, expected)) <= 0.02


def test_each_chunk_is_released_before_the_next_is_made():
    qkv, described = projection(CPU, 200, 1, 64, 8)
    made = []

    def remembered(chunk):
        assert not any(ref() for ref in made)
        made.append(weakref.ref(chunk))
        return chunk

    ak.sol_attn_chunked(lambda: (remembered(part.clone()) for part in qkv.split(64)), *described)
    assert len(made) == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.zeros(1, 99, 1, 64), "v": torch.zeros(1, 99, 1, 64)}, "q's 2 heads"),
        ({"q": torch.zeros(1, 100, 2, 64)}, "k should be at least as long"),
        ({name: torch.zeros(1, 99, 2, 96) for name in "qkv"}, "head_dim must be one of 64, 128"),
        ({"q_offset": 1}, "q_offset should be from 0 to 0"),
        ({"topk_ratio": 1.0}, "topk_ratio should be"),
        ({"tau": torch.nan}, "tau should be"),
        ({"token_aug": 100}, "token_aug should be"),
        ({"sink_blocks": [2, 1]}, "sink_blocks should be"),
        ({"sink_q": [1]}, "sink_q should be"),
        ({"key_bias": torch.zeros(98)}, r"key_bias should be \[99\]"),
        ({"block_len": torch.ones(2)}, r"block_len should be int32 \[2\]"),
        ({"coarse_gate": torch.zeros(99, 2, 64)}, "coarse_gate should be floats"),
        (
            {"q": torch.zeros(1, 9, 2, 64), "block_len": torch.ones(2).int()},
            "None when k is longer",
        ),
        ({"key_order_from": 64}, "key_order_from is not implemented"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, ak.UnsupportedError), match=message):
        ak.sol_attn(**{name: torch.zeros(1, 99, 2, 64) for name in "qkv"} | change)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([50, 50], {}, "start at multiples of 64"),
        ([64], {}, "100 rows in all"),
        ([64, 64], {}, "cover 100 rows"),
        ([100], {"h": 2}, r"should be \[rows, 384\]"),
        ([100], {"t": 99}, "rope_freqs should be"),
        ([100], {"kmean": torch.zeros(64)}, r"kmean should be float32 \[1, 64\]"),
        ([100], {"order": torch.zeros(1)}, "order is not implemented"),
    ],
)
def test_bad_chunks_are_named(rows, options, message):
    _, described = projection(CPU, 100, 1, 64, 8)
    named = dict(zip(("t", "h", "rope_freqs", "qk_norm_weights"), described, strict=True))
    with pytest.raises((ValueError, ak.UnsupportedError), match=message):
        ak.sol_attn_chunked([torch.zeros(n, 192) for n in rows], **named | options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile_and_opcheck(device, request):
    machine = request.getfixturevalue("gpu") if device == "cuda" else CPU
    compiled = torch.compile(ak.sol_attn, fullgraph=True, backend="aot_eager")
    for tokens in (70, 300):
        inputs, options = video(machine, tokens), {"sink_blocks": [0, 1], "token_aug": 64}
        assert torch.equal(compiled(*inputs, **options), ak.sol_attn(*inputs, **options))
    chunked = torch.compile(ak.sol_attn_chunked, fullgraph=True, backend="aot_eager")
    for tokens in (70, 200):
        qkv, described = projection(machine, tokens, 1, 64, 8)
        expected = ak.sol_attn_chunked(qkv.split(64), *described)
        assert all(map(torch.equal, chunked(qkv.split(64), *described), expected))
    streamed = torch.compile(ak.sol_attn_chunked, backend="aot_eager")
    assert all(map(torch.equal, streamed(lambda: iter(qkv.split(64)), *described), expected))
    rest = (1.0, None, [0, 1], None, None, 0.0, True, None, None, 64, 0)
    torch.library.opcheck(torch.ops.archkiln.sol_attn.default, (*inputs, *rest))
