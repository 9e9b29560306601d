"""The RoPE functions: comfy-kitchen's contract, layouts, and refusals."""

import inspect
import random
from itertools import product

import comfy_kitchen
import pytest
import torch

import archkiln as ak
from archkiln.checks import norm as checks
from archkiln.ops.in_place import check_apart
from support.layouts import views
from support.machines import Machine

CPU = Machine("cpu", "cpu")


def operands(machine, head_dim=32, dtype=torch.bfloat16):
    """q and k of one projection, as [B, H, L, D] with grouped heads; matrices; and two scales."""
    q, k, _ = machine.randn(2, 3, 10, head_dim, dtype=dtype).transpose(1, 2).split([6, 2, 2], 1)
    scales = (machine.randn(head_dim, dtype=dtype) for _ in range(2))
    return q, k, checks.freqs(machine, 2, 1, 3, rot_dim=head_dim), *scales


@pytest.mark.parametrize("name", [*checks.ROPES, "adaln", "rms_adaln"])
def test_parameters_are_those_of_comfy_kitchen(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (ak, comfy_kitchen)
    )
    assert ours == theirs


@pytest.mark.parametrize("name", checks.ROPES)
def test_the_reference_agrees_with_comfy_kitchen(name):
    q, k, _, *scales = operands(CPU, dtype=torch.float32)
    options = {"rot_dim": 24} if name.rstrip("_") == "rms_rope_split_half" else {}
    tokens = 3 if "split" in name else 5  # the interleaved forms trim
    freqs = checks.freqs(CPU, 2, 1, tokens, rot_dim=options.get("rot_dim", 32))
    ours, theirs = (
        getattr(module, name)(
            *checks.rope_arguments(name, q.clone(), k.clone(), freqs, *scales), **options
        )
        for module in (ak, comfy_kitchen)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", checks.ROPES)
def test_every_form_is_one_launch_on_views_of_a_projection(anywhere, name):
    q, k, *rest = operands(anywhere)
    v = q._base[:, :, 8:]
    before = v.clone()
    checks.check_rope(name, q, k, *rest)
    assert torch.equal(v, before)
    if anywhere.emulator:
        assert [launch.name for launch in anywhere.emulator.launches] == ["rope_aligned_bfloat16"]


@pytest.mark.parametrize("name", ["rms_rope", "rms_rope_split_half_"])
def test_any_broadcast_of_any_layout(kernels, name):
    draw = random.Random(0)
    for _ in range(30):
        leading = [draw.choice((1, 2, 3)) for _ in range(draw.randrange(6))]
        shared = [draw.random() < 0.5 for _ in leading]
        k_leading = [
            draw.choice((n, n, 2)) if s else n for n, s in zip(leading, shared, strict=True)
        ]
        q, k = (checks.shuffled(kernels, draw, *sizes, 8) for sizes in (leading, k_leading))
        sizes = [1 if s else n for n, s in zip(leading, shared, strict=True)]
        freqs = checks.shuffled(kernels, draw, *sizes, 16).unflatten(-1, (4, 2, 2))
        results = checks.check_rope(name, q, k, freqs, kernels.randn(8))
        assert name.endswith("_") or results[0].stride() == torch.empty_like(q).stride()


def test_awkward_views_give_the_bits_of_a_packed_copy(kernels):
    x, freqs = kernels.randn(6, 32), checks.freqs(kernels, rot_dim=32)
    expected = ak.apply_rope1(x, freqs)
    for view in list(views(x.clone())):
        assert torch.equal(ak.apply_rope1(view, freqs).reshape(6, 32), expected)
        assert torch.equal(ak.apply_rope1_(view, freqs).reshape(6, 32), expected)
    transposed = freqs.mT.contiguous().mT
    assert torch.equal(ak.apply_rope1(x, transposed), expected)


def test_long_freqs_are_trimmed_and_leading_ones_dropped(kernels):
    q, k = kernels.randn(1, 2, 3, 16), kernels.randn(1, 2, 5, 16)
    freqs = checks.freqs(kernels, 1, 1, 7, rot_dim=16)
    for x, out in zip((q, k), ak.apply_rope(q, k, freqs), strict=True):
        assert torch.equal(out[0], ak.apply_rope1(x[0], freqs[:, :, : x.shape[2]].clone()))
    with pytest.raises(ValueError, match="freqs_cis should be"):
        ak.apply_rope_split_half1(q, freqs)


def test_q_and_k_may_differ_in_type(kernels):
    q, k, freqs, q_scale, k_scale = operands(kernels)
    checks.check_rope("rms_rope_", q, k.half(), freqs, q_scale, k_scale)
    checks.check_rope("rms_rope_", q, k, freqs, q_scale, k_scale.float().repeat(2)[::2])


def test_extreme_rows(anywhere):
    x = torch.tensor([0, 6e-8, 65504, -65504], device=anywhere.device).half()[:, None].repeat(1, 64)
    scale = anywhere.randn(64)
    (out,) = checks.check_rope("rms_rope1", x, None, checks.freqs(anywhere, rot_dim=64), scale)
    assert not out[0].any()


@pytest.mark.parametrize("shape", [(0, 2, 3, 16), (2, 0, 3, 16)])
def test_empty_tensors(anywhere, shape):
    q, freqs = anywhere.randn(*shape), checks.freqs(anywhere, 3, rot_dim=16)
    checks.check_rope("apply_rope_split_half_", q, anywhere.randn(2, 1, 3, 16), freqs)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": lambda t: t.double()}, ak.UnsupportedError, "q should be float32"),
        ({"k": lambda t: t[..., :31]}, ValueError, "k should be a tensor whose last axis is even"),
        ({"k": lambda t: None}, TypeError, "k should be a tensor"),
        ({"freqs_cis": lambda t: t[..., :8, :, :]}, ValueError, r"should be \[..., 16, 2, 2\]"),
        ({"freqs_cis": lambda t: t[:, :, :2]}, ValueError, r"broadcast to \[2, 6, 3\]"),
        ({"freqs_cis": lambda t: t.cfloat()}, ak.UnsupportedError, "freqs_cis should be float32"),
        ({"freqs_cis": lambda t: t.to("meta")}, ValueError, "freqs_cis should be .* on meta"),
        ({"q_scale": lambda t: None}, TypeError, "scale should be a tensor"),
        ({"k_scale": lambda t: t[:16]}, ValueError, r"k_scale should be floats \[32\]"),
        ({"rot_dim": lambda n: 34}, ValueError, "rot_dim should be an even number from 0 to 32"),
        ({"rot_dim": lambda n: -2}, ValueError, "rot_dim should be"),
        ({"epsilon": lambda n: -1.0}, ak.UnsupportedError, "epsilon must not be negative"),
    ],
)
@pytest.mark.parametrize("name", ["rms_rope_split_half", "rms_rope_split_half_"])
def test_bad_arguments_are_named_and_change_nothing(kernels, name, change, error, message):
    names = inspect.signature(ak.rms_rope_split_half).parameters
    arguments = dict(zip(names, (*operands(kernels), 1e-6, 0), strict=True))
    projection = arguments["q"]._base
    before = projection.clone()
    with pytest.raises(error, match=message):
        getattr(ak, name)(**arguments | {key: f(arguments[key]) for key, f in change.items()})
    assert torch.equal(projection, before)


def test_in_place_refuses_overlaps_and_gradients(kernels):
    q, k, freqs, scale, _ = operands(kernels)
    with pytest.raises(ValueError, match="q is written, so k must not overlap it"):
        ak.apply_rope_(q, q[:, 4:], freqs)
    with pytest.raises(ValueError, match="k is written, so q_scale must not overlap it"):
        ak.rms_rope_(q, k, freqs, k[1, 1, 1], scale)
    with pytest.raises(ValueError, match="its axes must not overlap"):
        ak.apply_rope1_(k[:, :1].expand_as(q), freqs)
    weight = torch.nn.Parameter(scale)
    with pytest.raises(NotImplementedError, match="q_scale requires grad"):
        ak.rms_rope_(q, k, freqs, weight)
    version = q._version
    with torch.no_grad():
        ak.rms_rope_(q, k, freqs, weight)
    assert q._version > version


def test_overlap_is_found_exactly():
    draw, memory, outcomes = random.Random(0), torch.arange(400), set()
    for _ in range(400):
        shape = [draw.randint(1, 4) for _ in range(3)]
        a = memory.as_strided(shape, (draw.choice((40, 48)), draw.choice((8, 9)), 1), 20)
        strides = [draw.choice((0, 1, 2, 8, 9, 40, 48)) for _ in shape]
        b = memory.as_strided(draw.sample(shape, 3), strides, draw.randrange(60))
        try:
            check_apart("test", {"a": a}, {"b": b})
            refused = False
        except ValueError:
            refused = True
        assert refused == bool(torch.isin(a.flatten(), b.flatten()).any())
        outcomes.add(refused)
    assert outcomes == {False, True}


def test_supports_agrees_with_the_call(kernels):
    where = {"target": kernels.target} if kernels.emulator else {"device": kernels.device}
    for head_dim, dtype in product((2, 7, 8), (torch.float16, torch.float64)):
        x, freqs = kernels.randn(3, head_dim, dtype=dtype), checks.freqs(kernels, rot_dim=head_dim)
        if ak.supports("rope", **where, head_dim=head_dim, dtype=dtype):
            checks.check_rope("apply_rope1", x, None, freqs)
        else:
            with pytest.raises((ValueError, ak.UnsupportedError)):
                ak.apply_rope1(x, freqs)
