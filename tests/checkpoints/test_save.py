import copy
import sys

import pytest
import torch

import archkiln as ak
from archkiln.checkpoints import CheckpointError
from archkiln.checks.w4a16 import layer, shuffled
from support.checkpoints import chain, load, mlp, quantized
from support.machines import Machine

CPU = Machine("cpu", "cpu")
KINDS = ["int8", "w4a16", "svdquant", "float zeros", "g_idx"]


def model_of(kind):
    model = quantized(
        mlp(),
        kind if kind in ("int8", "svdquant") else "w4a16",
        **({} if kind == "svdquant" else {"group_size": 64}),
    )
    if kind == "float zeros":
        model.up = ak.nn.W4A16Linear(**layer(CPU, 256, 128))
    if kind == "g_idx":
        up = model.up
        model.up = ak.nn.W4A16Linear(
            up.qweight, up.wscales, up.wzeros, up.bias, 64, shuffled(CPU, 128) // 64
        )
    return model.requires_grad_(False)


def assert_same_state(found, expected):
    torch.testing.assert_close(
        found.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_reloads_to_the_same_bits(anywhere, tmp_path, kind):
    original, x = model_of(kind), anywhere.randn(3, 128)
    model = copy.deepcopy(original).to(anywhere.device)
    formats = ak.checkpoints.save(model, tmp_path)
    expected = {"w4a16": "compressed-tensors", "svdquant": "nunchaku", "g_idx": "gptq"}
    assert set(formats.values()) == {expected.get(kind, "comfyui")}
    again = mlp("meta")
    assert load(again, tmp_path, device=anywhere.device).quantized == formats
    assert_same_state(again, original)
    assert torch.equal(again.up(x), model.up(x))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_moving_copying_and_offloading(device, tmp_path, kind):
    from accelerate import cpu_offload

    ak.checkpoints.save(model_of(kind), tmp_path)
    load(model := mlp(device), tmp_path)
    load(from_the_host := mlp(), tmp_path, device=device)
    x = torch.randn(3, 128, device=device).bfloat16()
    expected = model(x)
    offloaded = [
        cpu_offload(copy.deepcopy(model).cpu(), torch.device(device), offload_buffers=buffers)
        for buffers in (False, True)
    ]
    refilled = copy.deepcopy(model).to("meta")
    refilled.load_state_dict(model.state_dict(), assign=True)
    for twin in (
        *offloaded,
        *offloaded,
        refilled,
        from_the_host,
        copy.deepcopy(model).cpu().to(device),
    ):
        assert torch.equal(twin(x), expected)


def test_a_shared_layer_is_stored_once_and_stays_shared(tmp_path):
    def build():
        return chain(a=(linear := torch.nn.Linear(64, 64)), b=linear)

    model = quantized(build(), "int8")
    assert list(ak.checkpoints.save(model, tmp_path)) == ["a"]
    load(again := build(), tmp_path)
    assert again.a is again.b
    assert_same_state(again, model)


def test_saving_again_replaces_the_earlier_shards_alone(tmp_path):
    (tmp_path / "config.json").write_text('{"mine": 1}')
    (notes := tmp_path / "notes.txt").touch()
    ak.checkpoints.save(model_of("w4a16"), tmp_path, max_shard_bytes=1)
    ak.checkpoints.save(model := model_of("int8"), tmp_path)
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "config.json",
        "model.safetensors",
        "notes.txt",
    ]
    assert (tmp_path / "config.json").read_text().split() == ["{", '"mine":', "1", "}"]
    assert (tmp_path / "model.safetensors").stat().st_mode == notes.stat().st_mode
    load(again := mlp("meta"), tmp_path)
    assert_same_state(again, model)


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_failed_save_keeps_the_old_files(tmp_path, monkeypatch, name):
    def fill_the_disk(_, path, __):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    ak.checkpoints.save(model_of("int8"), tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(sys.modules["archkiln.checkpoints.saving"], "save_file", fill_the_disk)
    with pytest.raises(CheckpointError, match="could not be written: No space"):
        ak.checkpoints.save(model_of("w4a16"), tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("kind", "name", "options", "message"),
    [
        ("int8", "a.pt", {}, "should be a folder, or end in .safetensors"),
        ("int8", "a.safetensors", {"max_shard_bytes": 5}, "needs a folder"),
        ("int8", "a", {"max_shard_bytes": "5GB"}, "max_shard_bytes should be a positive"),
        ("w4a16", "a", {"w4a16_format": "comfy"}, "Did you mean 'comfyui'"),
        ("float zeros", "a", {"w4a16_format": "gptq"}, "gptq cannot hold up: its zeros"),
        ("g_idx", "a", {"w4a16_format": "comfyui"}, "comfyui cannot hold up: it has a g_idx"),
    ],
)
def test_what_save_refuses(tmp_path, kind, name, options, message):
    with pytest.raises((ValueError, CheckpointError), match=message):
        ak.checkpoints.save(model_of(kind), tmp_path / name, **options)
    with pytest.raises(ValueError, match=r"up.weight is on the meta device"):
        ak.checkpoints.save(mlp("meta"), tmp_path / "a")
    assert not list(tmp_path.iterdir())
