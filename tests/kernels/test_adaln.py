"""adaLN: comfy-kitchen's contract, layouts, and refusals."""

import random
from itertools import product

import comfy_kitchen
import pytest
import torch

import archkiln as ak
from archkiln.checks import norm as checks
from support.layouts import views
from support.machines import DTYPES

NAMES = ["adaln", "rms_adaln"]


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_agrees_with_comfy_kitchen(name):
    arguments = torch.randn(2, 5, 48) + 1, torch.randn(2, 1, 48), torch.randn(48), 1e-2
    torch.testing.assert_close(*(getattr(m, name)(*arguments) for m in (ak, comfy_kitchen)))


def test_any_broadcast_of_any_layout(kernels):
    draw = random.Random(0)
    for _ in range(40):
        shape = [*(draw.choice((1, 2, 3)) for _ in range(draw.randrange(6))), draw.choice((1, 16))]
        x = checks.shuffled(kernels, draw, *shape)
        terms = (
            kernels.randn([draw.choice((1, n, n)) for n in shape[draw.choice((0, 0, 1, 9)) :]])
            for _ in range(2)
        )
        out = checks.check_adaln("rms_adaln", x, *terms)
        assert out.stride() == torch.empty_like(x).stride()


def test_every_mix_of_types(kernels):
    for dtypes in product(DTYPES, repeat=3):
        checks.check_adaln("adaln", *(kernels.randn(2, 24, dtype=dtype) for dtype in dtypes))


def test_awkward_views(kernels):
    matrices = [kernels.randn(6, 32) for _ in range(3)]
    for x, scale, shift in zip(*map(views, matrices), strict=True):
        checks.check_adaln("adaln", x, scale, shift)


@pytest.mark.parametrize("width", [4096, 4224, 8192, 32776])
def test_long_rows(machine, width):
    checks.check_adaln("adaln", machine.randn(2, width), machine.randn(width), machine.randn(width))


@pytest.mark.parametrize("name", NAMES)
def test_extreme_rows(anywhere, name):
    x = torch.tensor([0, 6e-8, 65504], device=anywhere.device).half()[:, None].repeat(1, 64)
    x[:, ::2] *= -1
    scale, shift = (anywhere.randn(64, dtype=torch.float16) for _ in range(2))
    assert torch.equal(checks.check_adaln(name, x, scale, shift)[0], shift)


def test_a_large_mean_does_not_cancel_the_variance(anywhere):
    x, zero = anywhere.randn(2, 512, dtype=torch.float32), anywhere.randn(512) * 0
    moved, still = (ak.adaln(rows, zero, zero) for rows in (x + 4096, x))
    torch.testing.assert_close(moved, still, rtol=0, atol=2e-3)


def test_a_constant_row_gives_the_shift(anywhere):
    x, term = anywhere.randn(9, 1).repeat(1, 5376) * 1000, anywhere.randn(5376)
    assert torch.equal(ak.adaln(x, term, term), term.expand_as(x))


def test_a_nan_stays_in_its_row(anywhere):
    x, term = anywhere.randn(9, 40), anywhere.randn(40)
    x[4, 7] = torch.nan
    assert ak.adaln(x, term, term).isnan().sum(-1).tolist() == [0] * 4 + [40] + [0] * 4


@pytest.mark.parametrize("shape", [(0, 3, 16), (2, 0, 16), (2, 3, 0)])
def test_empty_tensors(anywhere, shape):
    term = anywhere.randn(shape[-1])
    assert ak.adaln(anywhere.randn(*shape), term, term).shape == shape


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": lambda t: t.double()}, ak.UnsupportedError, "x should be float32"),
        ({"x": lambda t: t[0, 0]}, ValueError, "x should be a tensor with at least one axis"),
        ({"scale": lambda t: t[:, :8]}, ValueError, r"scale should be .* broadcast to \[3, 16\]"),
        ({"shift": lambda t: t.expand(2, 3, 16)}, ValueError, "shift should be"),
        ({"shift": lambda t: t.int()}, ak.UnsupportedError, "shift should be float32"),
        ({"shift": lambda t: t.to("meta")}, ValueError, "shift should be .* on meta"),
        ({"scale": lambda t: 0.5}, TypeError, "scale should be a tensor"),
        ({"eps": lambda n: -1.0}, ak.UnsupportedError, "eps must not be negative"),
    ],
)
def test_bad_arguments_are_named(anywhere, change, error, message):
    arguments = {name: anywhere.randn(3, 16) for name in ("x", "scale", "shift")} | {"eps": 1e-6}
    with pytest.raises(error, match=message):
        ak.adaln(**arguments | {key: f(arguments[key]) for key, f in change.items()})
