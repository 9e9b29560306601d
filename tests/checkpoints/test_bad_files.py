"""Each error names the file, the layer and the cause, and leaves the model as it was."""

import copy
import json
import os
import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import archkiln as ak
from archkiln.checkpoints import CheckpointError
from support.checkpoints import load, marker, mlp, quantized, unchanged, write


def refused(path, message, **options):
    for model in (mlp(), mlp("meta")):
        with unchanged(model), pytest.raises(CheckpointError, match=message):
            load(model, path, **options)


def edited(folder, scheme, changes, config=None, **options):
    """A good file, but for these tensors of its last layer. None removes one."""
    ak.checkpoints.save(quantized(mlp(), scheme), path := folder / "a.safetensors", **options)
    tensors = load_file(path) | {f"down.{part}": tensor for part, tensor in changes.items()}
    metadata = {"quantization_config": json.dumps(config or {"bits": 4})}
    save_file({key: t.clone() for key, t in tensors.items() if t is not None}, path, metadata)
    return path


def int8(**settings):
    return {"comfy_quant": marker(format="int8_tensorwise", **settings)}


def zeros(*shape, dtype):
    return torch.zeros(shape).to(dtype)


def group(**settings):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": settings}}


FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        ("int8", {"comfy_quant": marker(format="nvfp4")}, "its format is nvfp4"),
        ("int8", {"comfy_quant": marker()}, "names no format"),
        ("int8", {"comfy_quant": torch.tensor([123, 255], dtype=torch.uint8)}, "not valid JSON"),
        ("int8", {"comfy_quant": zeros(29, dtype=torch.uint8)}, "comfy_quant is empty"),
        ("int8", {"comfy_quant": None}, "no comfy_quant or config names its format"),
        ("int8", {"comfy_quant": None, "weight": zeros(128, 256, dtype=FP8)}, "F8_E4M3"),
        ("int8", int8(num_experts=4), "a bank of experts"),
        ("int8", int8(convrot="false"), "convrot should be true or false"),
        ("int8", int8(convrot=True, convrot_groupsize=4), "group_size must be one of"),
        ("int8", {"weight_scale": None}, "weight_scale is missing"),
        (
            "int8",
            {"weight_scale": torch.ones(1, 128)},
            "should be floats [128, 1], but is F32 [1, 128]",
        ),
        ("int8", {"weight_scale": torch.full((128, 1), torch.nan)}, "weight_scale holds NaN"),
        (
            "int8",
            {"weight": zeros(128, 512, dtype=torch.int8)},
            "[128, 512], but the model's down is [128, 256]",
        ),
        ("int8", {"pre_quant_scale": torch.ones(256)}, "pre_quant_scale has no meaning"),
        ("svdquant", {"wscales": zeros(16, 128, dtype=FP8)}, "NVFP4"),
        ("svdquant", {"proj_up": torch.ones(128, 16)}, "proj_up should be floats [128, 32]"),
        (
            "w4a16",
            {
                "weight_packed": zeros(128, 128, dtype=torch.uint8),
                "weight_global_scale": torch.ones(1),
            },
            "NVFP4",
        ),
        (
            "w4a16",
            {"weight_scale": torch.ones(128, 16), "weight_zero_point": None},
            "group_size must be one of",
        ),
        ("w4a16", {"weight_g_idx": zeros(256, dtype=torch.int32)}, "g_idx should name each group"),
    ],
)
def test_a_bad_last_layer(tmp_path, scheme, changes, cause):
    refused(edited(tmp_path, scheme, changes), rf"a\.safetensors: layer down: .*{re.escape(cause)}")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        (
            {
                "config_groups": {
                    "a": {"weights": {"num_bits": 4}, "input_activations": {"num_bits": 8}}
                }
            },
            "quantized activations",
        ),
        (
            {"config_groups": {"a": {"weights": {"num_bits": 4, "symmetric": False}}}},
            "weight_zero_point is missing",
        ),
        ({"config_groups": {"W4A16_ASYM": ["Linear"]}}, "weight_zero_point is missing"),
        ({"config_groups": {"W4A8": ["Linear"]}}, "preset W4A8, which means quantized activations"),
        (group(weights={"num_bits": 4, "actorder": "group"}), "weight_g_idx is missing"),
        (group(weights={"num_bits": 4, "type": "float"}), "codes that are not integers"),
        (group(weights={"num_bits": 4}), "symmetric, but weight_zero_point is not 0"),
        (group(output_activations={"num_bits": 8}), "output_activations"),
        (group(weights={"num_bits": 8}, input_activations={"num_bits": 8}), "input_activations"),
        ({"kv_cache_scheme": {"num_bits": 8}}, "a quantized KV cache"),
        ({"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config .* does not know"),
    ],
)
def test_a_config_that_asks_for_more_than_the_tensors_show(tmp_path, config, cause):
    refused(edited(tmp_path, "w4a16", {"weight_zero_point": None}, config), cause)


def test_supports_is_asked_before_any_weight_is_read(tmp_path, monkeypatch):
    path = edited(tmp_path, "int8", int8(convrot=True, convrot_groupsize=1024))
    monkeypatch.delattr(ak.checkpoints.StoredLayer, "load")
    refused(path, "no int8 kernel serves it")


def test_plain_tensors_that_do_not_fit(tmp_path):
    model = quantized(mlp(), "int8")
    model.norm = torch.nn.LayerNorm(255)
    ak.checkpoints.save(model, tmp_path)
    refused(tmp_path, r"model.safetensors: norm.\w+ is F32 \[255\], but the model's")
    ak.checkpoints.save(model := mlp(), tmp_path)
    model.norm.bias = model.norm.weight
    with unchanged(model), pytest.raises(CheckpointError, match="differ, but the model ties them"):
        load(model, tmp_path)


def test_an_interrupt_leaves_a_meta_model_as_it_was(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    path, model = edited(tmp_path, "int8", {}), mlp("meta")
    monkeypatch.setattr(ak.checkpoints.Checkpoint, "tensor", interrupt)
    with unchanged(model), pytest.raises(KeyboardInterrupt):
        load(model, path)


def test_an_interrupted_load_in_place_cannot_run_until_it_is_done_again(tmp_path, monkeypatch):
    ak.checkpoints.save(source := quantized(mlp(), "int8"), tmp_path)
    model, x, read = mlp(), torch.randn(2, 128).bfloat16(), ak.checkpoints.Checkpoint.tensor

    def interrupt_once_swapped(*arguments):
        if isinstance(model.up, ak.nn.Int8Linear):
            raise KeyboardInterrupt
        return read(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(ak.checkpoints.Checkpoint, "tensor", interrupt_once_swapped)
        load(model, tmp_path)
    for use in (model, model.forward, model.up, copy.deepcopy(model)):
        with pytest.raises(CheckpointError, match="interrupted, so the model is partly loaded"):
            use(x)
    with pytest.raises(CheckpointError, match="partly loaded"):
        ak.checkpoints.save(model, tmp_path)
    load(model, write(tmp_path / "part.sft", {"up": source.up.state_dict()}), strict=False)
    with pytest.raises(CheckpointError, match="partly loaded"):
        model(x)
    load(model, tmp_path)
    assert torch.equal(model(x), source(x))


@pytest.fixture
def shards(tmp_path):
    ak.checkpoints.save(quantized(mlp(), "w4a16"), tmp_path, max_shard_bytes=1)
    return sorted(tmp_path.glob("*.safetensors"))


def test_every_way_to_name_a_sharded_checkpoint(tmp_path, shards):
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text(), "utf-8-sig")
    (tmp_path / "._model.safetensors").touch()
    for path in (tmp_path, f"{tmp_path}/", index, shards[1]):
        assert len(load(mlp("meta"), path).quantized) == 2
    index.unlink()
    assert len(load(mlp("meta"), tmp_path).quantized) == 2
    (tmp_path / "other.safetensors").touch()
    refused(tmp_path, "several checkpoints; name one of")


def test_damaged_shards(tmp_path, shards):
    os.truncate(shards[2], shards[2].stat().st_size - 1)
    refused(tmp_path, r"00003-of-00003.safetensors, which holds down\.\w+, is truncated")
    shards[2].write_text("version https://git-lfs.github.com/spec/v1")
    refused(tmp_path, r"not safetensors \(it has 42 bytes\)")
    ak.checkpoints.save(quantized(mlp(), "w4a16"), tmp_path / "other", max_shard_bytes=1)
    (tmp_path / "other" / shards[2].name).replace(shards[2])
    refused(tmp_path, "come from different saves")
    save_file({"other": torch.ones(1)}, shards[2])
    refused(tmp_path, r"00003-of-00003.safetensors lacks down\.")
    shards[2].unlink()
    refused(tmp_path, r"shard model-00003-of-00003.safetensors, which holds down\.\w+, is missing")
    refused(shards[0], "shard model-00003-of-00003.safetensors is missing")
    refused(tmp_path / "config.json", "has no weight_map")
    refused(tmp_path / "absent", "does not exist")
    (index := tmp_path / "a.json").write_text('{"weight_map": {"up.weight": "../a.safetensors"}}')
    refused(index, "should be in a file of this folder")


def test_a_pickle_is_refused_by_its_name(tmp_path, monkeypatch):
    torch.save(mlp().state_dict(), path := tmp_path / "pytorch_model.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"up.weight": path.name}}))
    (disguised := tmp_path / "sub/a.safetensors").parent.mkdir()
    disguised.write_bytes(path.read_bytes())
    refused(disguised, "not safetensors")
    monkeypatch.delattr(sys.modules["archkiln.checkpoints.files"], "safe_open")
    for given_path in (path, tmp_path, index):
        refused(given_path, "pytorch_model.bin is a pickle")


@pytest.mark.parametrize(
    ("scheme", "format"),
    [("int8", None), ("svdquant", None), *(("w4a16", f) for f in ("gptq", "comfyui", None))],
)
def test_any_misshapen_tensor_is_an_error_of_ours(tmp_path, scheme, format):
    path = edited(tmp_path, scheme, {}, w4a16_format=format)
    good = {key: tensor.clone() for key, tensor in load_file(path).items()}
    shapes = st.lists(st.sampled_from([0, 1, 2, 3, 32]), max_size=3)
    keys = st.sampled_from([key for key in good if not key.endswith("_orig")])

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(keys, shapes, st.booleans())
    def check(key, shape, same_type):
        dtype = good[key].dtype if same_type and torch.Size(shape).numel() != 1 else torch.int16
        if tuple(shape) != good[key].shape or dtype is torch.int16:
            tensors = good | {key: zeros(*shape, dtype=dtype)}
            save_file(tensors, path, {"quantization_config": '{"bits": 4}'})
            with pytest.raises(CheckpointError, match=key.partition(".")[0]):
                load(mlp("meta"), path)

    check()
