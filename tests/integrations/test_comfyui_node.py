"""The example node, against stand-ins for ComfyUI's ModelPatcher and attention wrapper."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from archkiln.checks.attention import TOLERANCE, error
from archkiln.integrations import comfy
from archkiln.integrations.comfy.selection import selection

PACK = runpy.run_path(str(Path(__file__).parents[2] / "examples/comfyui/__init__.py"))
NODE = PACK["NODE_CLASS_MAPPINGS"]["UseArchkiln"]
KEY = "optimized_attention_override"


class Patcher:
    def __init__(self, **options):
        self.model_options = {"transformer_options": options}

    def clone(self):
        return Patcher(**self.model_options["transformer_options"])

    def attention(self, *arguments, **options):
        """As a model's call of optimized_attention."""
        given = self.model_options["transformer_options"]
        options |= {"transformer_options": given, "_inside_attn_wrapper": True}
        if KEY in given:
            return given[KEY](float_attention, *arguments, **options)
        return float_attention(*arguments, **options)


def float_attention(
    q, k, v, heads, mask=None, attn_precision=None, skip_reshape=False, skip_output_reshape=False,
    **options,
):  # fmt: skip
    if not skip_reshape:
        head_dim = q.shape[2] // heads
        q, k, v = (x.view(*x.shape[:2], -1, head_dim).transpose(1, 2) for x in (q, k, v))
    if mask is not None:
        mask = mask.view(-1, 1, *mask.shape[-2:]) if mask.ndim < 4 else mask
    extra = {name: options[name] for name in ("scale", "enable_gqa") if name in options}
    out = scaled_dot_product_attention(q, k, v, mask, **extra)
    return out if skip_output_reshape else out.transpose(1, 2).flatten(2)


def patched(model, backend=False, attention="always"):
    """As ComfyUI runs a node: by keyword, with the inputs that it declares."""
    inputs = {"model": model, "backend": backend, "attention": attention}
    declared = NODE.INPUT_TYPES()["required"]
    assert list(declared) == list(inputs)
    assert attention in declared["attention"][0]
    outputs = getattr(NODE(), NODE.FUNCTION)(**inputs)
    assert len(outputs) == len(NODE.RETURN_TYPES)
    return outputs[0]


@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (9, 13), (2, 9, 13), (2, 1, 1, 13)])
def test_layouts_and_masks(device, mask_shape, skip_reshape, skip_output_reshape):
    q, k, v = (torch.randn(2, n, h * 16, device=device) for n, h in [(9, 2), (13, 1), (13, 1)])
    if skip_reshape:
        q, k, v = (x.unflatten(2, (-1, 16)).transpose(1, 2) for x in (q, k, v))
    mask = mask_shape and torch.randn(mask_shape, device=device)
    options = {
        "skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape, "scale": 0.1,
        "enable_gqa": True,
    }  # fmt: skip
    expected = Patcher().attention(q, k, v, 2, mask, **options)
    found = patched(Patcher()).attention(q, k, v, 2, mask, **options)
    assert found.shape == expected.shape
    assert 0 < error(found, expected) < TOLERANCE


def test_real_kernels(kernels):
    q, k, v = kernels.randn(1, 20, 3, 128).unbind(2)
    with kernels.launches() as names:
        found = patched(Patcher()).attention(q, k, v, heads=2)
    assert names
    assert error(found, float_attention(q, k, v, 2)) < TOLERANCE


@pytest.mark.parametrize(
    "options", [{"low_precision_attention": False}, {"attn_precision": torch.float32}]
)
def test_a_call_that_asks_for_precision_goes_back_with_a_warning(options):
    q = torch.randn(1, 9, 32)
    with pytest.warns(UserWarning, match="full-precision"):
        found = patched(Patcher()).attention(q, q, q, 2, **options)
    assert torch.equal(found, float_attention(q, q, q, 2))


def test_short_calls_reach_the_override_that_was_there_and_the_input_model_is_unchanged():
    def previous(function, *arguments, **options):
        return -function(*arguments, **options)

    model, q = Patcher(**{KEY: previous}), torch.randn(1, 9, 32)
    found = patched(model, attention="when faster").attention(q, q, q, 2)
    assert torch.equal(found, -float_attention(q, q, q, 2))
    assert model.model_options["transformer_options"] == {KEY: previous}


def test_the_backend_switch():
    model = Patcher()
    for backend in (True, False):
        assert patched(model, backend, "off") is model
        assert (comfy.NAME in selection().priority) == backend
