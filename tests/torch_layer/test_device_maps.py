"""quantize on models that accelerate has placed or offloaded."""

import accelerate
import pytest
import torch
from accelerate.hooks import remove_hook_from_module
from transformers import AutoModelForCausalLM

import archkiln as ak
from support.checkpoints import chain, llama, mlp, quantized

TOKENS = torch.arange(24).view(2, 12)


def places(first, second, ends):
    around = ("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head")
    return {"model.layers.0": first, "model.layers.1": second} | dict.fromkeys(around, ends)


@pytest.mark.parametrize("scheme", ["int8", "w4a16", "svdquant"])
@pytest.mark.parametrize(
    "device_map",
    [
        places("cpu", "disk", "cpu"),
        places("cpu", "disk", "disk"),
        pytest.param(places(0, "cpu", 0), marks=pytest.mark.gpu),
        pytest.param(places("disk", 0, "cpu"), marks=pytest.mark.gpu),
    ],
    ids=lambda places: "-".join(map(str, list(places.values())[:3])),
)
@torch.no_grad()
def test_a_device_map_gives_the_same_model(request, tmp_path, scheme, device_map):
    device = request.getfixturevalue("gpu").device if 0 in device_map.values() else "cpu"
    llama().save_pretrained(tmp_path)
    whole, mapped = (
        AutoModelForCausalLM.from_pretrained(tmp_path, device_map=each, offload_folder=tmp_path)
        for each in (device, device_map)
    )
    tokens = TOKENS.to(device)
    options = {} if scheme == "int8" else {"calibration": tokens}
    expected, found = (ak.nn.quantize(m, scheme, **options) for m in (whole, mapped))
    assert (len(found.quantized), found) == (14, expected)
    for _ in range(2):
        assert torch.equal(mapped(tokens).logits, whole(tokens).logits)
    for i, block in enumerate(mapped.model.layers):
        offloaded = device_map[f"model.layers.{i}"] != (0 if device == "cuda" else "cpu")
        assert {tensor.is_meta for tensor in block.mlp.parameters()} == {offloaded}


@torch.no_grad()
def test_hooks_that_offload_nothing_and_hooks_that_were_removed():
    whole, hooked, unhooked = (llama() for _ in range(3))
    for model in (hooked, unhooked):
        model.load_state_dict(whole.state_dict())
        accelerate.dispatch_model(model, places(*["cpu"] * 3), "cpu", force_hooks=True)
    remove_hook_from_module(unhooked, recurse=True)
    quantized(whole, "int8")
    for model in (hooked, unhooked):
        assert torch.equal(quantized(model, "int8")(TOKENS).logits, whole(TOKENS).logits)
    assert hooked.model.layers[0].mlp.up_proj._hf_hook.execution_device == "cpu"


@pytest.mark.parametrize("scheme", ["int8", "w4a16"])
def test_an_offloaded_model_can_be_brought_back(scheme):
    model, x = quantized(accelerate.cpu_offload(mlp(), "cpu"), scheme), torch.randn(2, 128)
    expected = model(x.bfloat16())
    remove_hook_from_module(model, recurse=True)
    assert not any(tensor.is_meta for tensor in model.state_dict().values())
    assert torch.equal(model(x.bfloat16()), expected)


def test_hooks_that_a_swap_would_break_are_named():
    model = chain(block=torch.nn.ModuleList([torch.nn.Linear(8, 8)]), other=mlp())
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["ModuleList"])
    hooked = model.other.up.forward
    model.other.up.forward = lambda x: 2 * hooked(x)
    assert ak.nn.quantize(model, "int8").skipped == {
        "block.0": "it is offloaded as a part of ModuleList",
        "other.up": "its forward has been replaced",
    }
