"""Each key of a GPTQ or AutoAWQ config is applied, cannot change the result, or is refused."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import archkiln as ak
from archkiln.checkpoints import CheckpointError
from support.checkpoints import chain, error, load, owners_module, write

N = 32
GPTQ = {"quant_method": "gptq", "bits": 4}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "data_type": "int", "sym": False}


def words(nibbles):
    return (nibbles.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def gptq(k=128, group=64, less=1, point=None, g_idx=None):
    """A layer's tensors with each zero point stored `less` lower, and the weight they stand for."""
    scales = 2.0 ** torch.randint(-9, -5, (-(-k // group), N))
    points = torch.full(scales.shape, point) if point else torch.randint(1, 16, scales.shape)
    codes, of_column = torch.randint(16, (N, k)), torch.arange(k) // group
    tensors = {"qweight": words(codes).T, "qzeros": words(points - less), "scales": scales.half()}
    if g_idx is not None:
        tensors["g_idx"] = of_column = of_column[g_idx].int()
    return tensors, (codes - points[of_column].T) * scales[of_column].T


def loaded(folder, tensors, config, k=128, **options):
    model = chain(a=torch.nn.Linear(k, N, False, "meta", torch.float16), act=torch.nn.Identity())
    load(model, write(folder / "model.safetensors", {"a": tensors}, config=config), **options)
    return model.a


@pytest.mark.parametrize(
    ("config", "less"),
    [
        (AUTO_ROUND | {"packing_format": "auto_round:gptqmodel"}, 0),
        (AUTO_ROUND | {"packing_format": "auto_round", "model_free": True}, 0),
        (AUTO_ROUND | {"packing_format": "auto_round:auto_gptq", "act_bits": 16, "iters": 5}, 1),
        (GPTQ | {"format": "gptq_v2", "rotation": None, "is_marlin_format": False}, 0),
        (GPTQ | {"sym": True, "dynamic": {"+:a": {"sym": False, "gptaq": {"a": 1}}, "-:b": {}}}, 1),
        (GPTQ | {"extra_config": {"b": {"bits": 16, "data_type": "float"}}}, 1),
    ],
)
def test_how_zero_points_are_stored(tmp_path, config, less):
    tensors, weight = gptq(less=less)
    assert torch.equal(loaded(tmp_path, tensors, config).dequantize()[0], weight)


def test_every_key_that_transformers_writes_is_known(tmp_path):
    from transformers import AutoRoundConfig, GPTQConfig

    tensors, weight = gptq(point=8)
    for config in (GPTQConfig(4, dataset="c4", model_seqlen=8, backend="auto"), AutoRoundConfig()):
        config = json.loads(config.to_json_string(use_diff=False))
        assert torch.equal(loaded(tmp_path, tensors, config).dequantize()[0], weight)


def test_a_stored_15_as_autogptq_reads_it(tmp_path):
    tensors, _ = gptq(g_idx=torch.arange(128))
    tensors["qzeros"] = words(torch.randint(14, 16, (2, N)))
    kind = owners_module("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear
    (theirs := kind(4, 64, 128, N, False)).load_state_dict(tensors)
    ours = loaded(tmp_path, tensors, {"bits": 4, "sym": False})
    assert torch.equal(ours.dequantize()[0].half(), theirs(torch.eye(128).half()).T)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"rotation": "hadamard"}, "rotation = 'hadamard', which means transformed activations"),
        ({"spinquant_config": {"r1": True}}, "spinquant_config"),
        ({"activation": "fp8"}, "quantized activations"),
        ({"adapter": {"rank": 8}}, "a low-rank adapter"),
        ({"dynamic": {"a": {"adapter": {"rank": 8}}}}, "a low-rank adapter"),
        ({"extra_config": {"a": {"act_bits": 8}}}, "act_bits = 8"),
        ({"data_type": "mx_fp"}, "codes that are not integers"),
        ({"is_marlin_format": True}, "Marlin's layout"),
        ({"method": "paroquant"}, "method is 'paroquant'"),
        ({"format": "gptq", "checkpoint_format": "gptq_v2"}, "both 'gptq' and 'gptq_v2'"),
        ({"quant_method": "auto-round"}, "packing_format 'none'"),
        ({"next_year": 1}, "next_year = 1, which archkiln does not know"),
        ({"sym": True}, "should be 8, but they read as 1 to 15"),
    ],
)
def test_what_is_refused_even_if_not_strict(tmp_path, config, cause):
    with pytest.raises(CheckpointError, match=f"model.safetensors: layer a: .*{cause}"):
        loaded(tmp_path, gptq()[0], GPTQ | config, strict=False)


@pytest.mark.parametrize(
    ("config", "less", "point"), [({"sym": True}, 0, 9), ({}, 0, 9), ({"format": "gptq_v2"}, 1, 7)]
)
def test_symmetric_zero_points_of_the_other_version(tmp_path, config, less, point):
    with pytest.raises(CheckpointError, match=f"should be 8, but they read as {point}"):
        loaded(tmp_path, gptq(less=less, point=8)[0], GPTQ | config)


def test_a_config_that_changes_float_layers(tmp_path):
    config = {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}
    with pytest.raises(CheckpointError, match="transformed activations"):
        loaded(tmp_path, {"weight": torch.ones(N, 128)}, config)


def test_gptqmodels_own_file_counts_too(tmp_path):
    (tensors, weight), side = gptq(less=0), tmp_path / "quantize_config.json"
    side.write_text('{"checkpoint_format": "gptq_v2"}')
    assert torch.equal(loaded(tmp_path, tensors, GPTQ).dequantize()[0], weight)
    with pytest.raises(CheckpointError, match="disagree on checkpoint_format"):
        loaded(tmp_path, tensors, GPTQ | {"checkpoint_format": "gptq"})
    side.write_text('{"rotation": "random"}')
    with pytest.raises(CheckpointError, match="rotation"):
        loaded(tmp_path, tensors, GPTQ)


def test_autoawqs_scaled_activation_is_refused_even_if_not_strict(tmp_path):
    path = write(tmp_path / "a.sft", {"a": gptq()[0], "act": {"scales": torch.ones(N)}}, None, GPTQ)
    model = chain(a=torch.nn.Linear(128, N, False), act=torch.nn.GELU())
    with pytest.raises(CheckpointError, match=r"act.scales divides an activation's result"):
        load(model, path, strict=False)


def test_a_comfyui_header_and_marker_that_disagree(tmp_path):
    layer = ak.nn.Int8Linear.from_float(torch.nn.Linear(256, N), convrot=True)
    header = {"_quantization_metadata": {"layers": {"a": {"convrot": False}}}}
    path = write(tmp_path / "a.safetensors", {"a": layer.state_dict()}, header)
    with pytest.raises(CheckpointError, match="header disagree on convrot"):
        load(chain(a=torch.nn.Linear(256, N)), path)


def test_any_group_size_with_a_short_last_group(tmp_path):
    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.integers(1, 20), st.integers(1, 16), st.sampled_from([None, "arange", "randperm"]))
    def check(columns, group, order):
        k, group = 32 * columns, 32 * group
        tensors, weight = gptq(k, group, g_idx=order and getattr(torch, order)(k))
        layer, x = loaded(tmp_path, tensors, GPTQ | {"group_size": group}, k), torch.randn(2, k)
        assert torch.equal(layer.dequantize()[0], weight)
        assert error(layer(x.half()), x @ weight.T) < 1e-3

    check()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [128, 128.0, "128"])
def test_autoawq_with_a_short_last_group(tmp_path, size):
    tensors, weight = gptq(192, 128, less=0)
    unpack = owners_module("awq.utils.packing_utils")
    shifts = torch.arange(0, 32, 4)

    def reordered(nibbles):
        return words(nibbles.unflatten(1, (-1, 8))[..., unpack.AWQ_ORDER].flatten(1))

    codes = (tensors["qweight"].T[..., None] >> shifts & 15).flatten(1)
    points = (tensors["qzeros"][..., None] >> shifts & 15).flatten(1)
    tensors |= {"qweight": reordered(codes.T), "qzeros": reordered(points)}
    layer = loaded(tmp_path, tensors, {"w_bit": 4, "q_group_size": size}, 192)
    assert torch.equal(layer.dequantize()[0], weight)
