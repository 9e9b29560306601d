import copy
import sys

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import archkiln as ak
from archkiln.checkpoints import CheckpointError
from archkiln.checks.w4a16 import layer, shuffled
from support.checkpoints import chain, load, mlp, quantized, unchanged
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


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("inference", [False, True])
@torch.no_grad()
def test_loading_again_reaches_a_captured_graph(device, tmp_path, kind, inference):
    (other := model_of(kind)).norm.weight.uniform_(1, 2)
    ak.checkpoints.save(other, tmp_path)
    ak.checkpoints.save(model_of(kind), saved := tmp_path / "first")
    with torch.inference_mode(inference):
        load(model := mlp("meta"), saved, device=device)
    x = torch.randn(3, 128, device=device).bfloat16()

    def addresses():
        return [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]

    before, out = addresses(), model(x)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = model(x)
    with torch.inference_mode(not inference):
        load(model, tmp_path)
    assert addresses() == before
    if device == "cuda":
        graph.replay()
    assert torch.equal(out if device == "cuda" else model(x), other.to(device)(x))


def test_a_shared_layer_is_stored_once_and_stays_shared(tmp_path):
    def build():
        return chain(a=(linear := torch.nn.Linear(64, 64)), b=linear)

    model = quantized(build(), "int8")
    assert list(ak.checkpoints.save(model, tmp_path)) == ["a"]
    load(again := build(), tmp_path)
    assert again.a is again.b
    assert_same_state(again, model)


def test_a_preferred_route_is_kept(tmp_path):
    model = model_of("svdquant")
    model.up.preferred_route = "w4a16"
    assert ak.checkpoints.save(model, tmp_path) == {"up": "comfyui", "down": "nunchaku"}
    load(again := mlp("meta"), tmp_path)
    assert_same_state(again, model)
    assert again.up.preferred_route == "w4a16"


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_formats_that_share_a_config(tmp_path, format):
    model = model_of("svdquant")
    model.up = model_of("w4a16").up
    assert ak.checkpoints.save(model, tmp_path, w4a16_format=format)["up"] == format
    load(again := mlp("meta"), tmp_path)
    assert_same_state(again, model)


@pytest.mark.parametrize(
    "name",
    ["a-00001-of-00003.safetensors", ".a.SFT", "model.safetensors", "ü [1] x.safetensors", "v1.pt"],
)
@pytest.mark.parametrize("kind", ["int8", "svdquant", "g_idx"])
def test_any_name_loads_back_beside_any_config(tmp_path, name, kind):
    (tmp_path / "v1.pt").mkdir()
    (tmp_path / "config.json").write_text('{"quantization_config": {"rotation": "random"}}')
    ak.checkpoints.save(model := model_of(kind), tmp_path / name)
    load(again := mlp("meta"), tmp_path / name)
    assert_same_state(again, model)


def offloaded_to_disk(model, folder):
    from accelerate import disk_offload

    return disk_offload(model, folder, torch.device("cpu"), offload_buffers=True)


def offloaded_whole(model, _):
    from accelerate import cpu_offload

    return cpu_offload(model, torch.device("cpu"), preload_module_classes=["Sequential"])


def wrapped_in_parts(model, _):
    model.up, model.norm = checkpoint_wrapper(model.up), torch.nn.DataParallel(model.norm)
    model.down = torch.compile(model.down, backend="eager")
    return model


@pytest.mark.parametrize("wrap", [offloaded_to_disk, offloaded_whole, wrapped_in_parts])
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrapped_model_loads_into_the_plain_one(tmp_path, kind, wrap):
    plain = model_of(kind)
    plain.norm.weight.uniform_(1, 2)
    model = wrap(copy.deepcopy(plain), tmp_path / "offloaded")
    with unchanged(model):
        assert list(ak.checkpoints.save(model, tmp_path)) == ["up", "down"]
    for again in (mlp("meta"), wrapped_in_parts(mlp(), None)):
        load(again, tmp_path)
        x = torch.randn(3, 128).bfloat16()
        assert torch.equal(again(x), plain(x))


def test_a_model_that_would_not_load_back_is_refused(tmp_path):
    model = mlp()
    model.up.weight = torch.nn.Parameter(model.up.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(CheckpointError, match="up would not load back"):
        ak.checkpoints.save(model, tmp_path)
    with pytest.raises(TypeError, match=r"should be a torch.nn.Module, but is OrderedDict"):
        ak.checkpoints.save(model.state_dict(), tmp_path)
    assert not list(tmp_path.iterdir())


def test_what_diffusers_has_offloaded_to_disk_is_refused(tmp_path):
    from diffusers.hooks import apply_group_offloading

    apply_group_offloading(
        model := mlp(), "cpu", offload_type="leaf_level", offload_to_disk_path=str(tmp_path / "o")
    )
    with pytest.raises(ValueError, match=r"diffusers has offloaded .* to disk"):
        ak.checkpoints.save(model, tmp_path)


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
        ("int8", "a", {"overwrite": "no"}, "overwrite should be True or False"),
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
