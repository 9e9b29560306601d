"""Saving never loses a model: not the one that was there, and not the one being saved."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

import archkiln as ak
from archkiln.checkpoints import CheckpointError
from support.checkpoints import load, mlp, quantized


def version(number):
    """Its weights, its config and its generation config each say which version it is."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=8, num_hidden_layers=1, bos_token_id=number, **sizes)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(number)
    model.generation_config.max_new_tokens = number
    return model


def versions_in(model):
    weights = torch.cat([parameter.flatten() for parameter in model.parameters()]).unique()
    return {*weights.tolist(), model.config.bos_token_id, model.generation_config.max_new_tokens}


def loaded(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    load(model := AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)), folder)
    (number,) = versions_in(model)
    return number


def contents(folder):
    return {file.name: file.is_file() and file.read_bytes() for file in folder.iterdir()}


@contextmanager
def after_each_change(action):
    """Calls `action` after each thing that is done to a folder, but for what it does itself."""
    busy = False

    def watched(function):
        def call(*arguments, **options):
            nonlocal busy
            function(*arguments, **options)
            if not busy:
                busy = True
                try:
                    action()
                finally:
                    busy = False

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def states_of(folder, saving):
    """Copies of the folder as a kill would leave it, at each point."""
    states = []

    def copy():
        states.append(folder.with_name(f"{folder.name}-{len(states)}"))
        shutil.copytree(folder, states[-1], symlinks=True)

    with after_each_change(copy):
        saving()
    return states


SHARDED = {"max_shard_bytes": 12_000}


@pytest.mark.parametrize(("old", "new"), [(SHARDED, SHARDED), ({}, SHARDED), (SHARDED, {})])
def test_a_kill_at_any_point(tmp_path, old, new):
    from transformers import AutoModelForCausalLM

    ak.checkpoints.save(version(1), folder := tmp_path / "m", **old)
    model, last, found = version(2), version(3), []
    for state in states_of(folder, lambda: ak.checkpoints.save(model, folder, **new)):
        found.append(loaded(state))
        if any(state.glob("model.safetensors*")):
            assert versions_in(AutoModelForCausalLM.from_pretrained(state)) == {found[-1]}
        ak.checkpoints.save(last, state)
        assert sorted(contents(state)) == [
            "config.json",
            "generation_config.json",
            "model.safetensors",
        ]
    assert found == sorted(found)
    assert set(found) == {1, 2}


def test_a_kill_while_the_leftovers_of_a_kill_are_swept(tmp_path):
    ak.checkpoints.save(version(1), folder := tmp_path / "m", **SHARDED)
    model = version(2)
    states = states_of(folder, lambda: ak.checkpoints.save(model, folder, **SHARDED))
    bare = [state for state in states if not any(state.glob("model*"))]
    assert [loaded(state) for state in bare[:1] + bare[-1:]] == [1, 2]
    for state in (bare[0], bare[-1]):
        before = loaded(state)
        again = states_of(state, lambda: ak.checkpoints.save(version(3), state))  # noqa: B023
        assert {loaded(each) for each in again} == {before, 3}


@pytest.mark.skipif(os.name == "nt", reason="a hub's cache holds copies there")
def test_a_kill_in_a_hubs_cache(tmp_path):
    version(1).save_pretrained(tmp_path / "blobs", max_shard_size=12_000)
    (folder := tmp_path / "m").mkdir()
    for blob in (tmp_path / "blobs").iterdir():
        (folder / blob.name).symlink_to(f"../blobs/{blob.name}")
    states = states_of(folder, lambda: ak.checkpoints.save(version(2), folder, overwrite=True))
    assert {loaded(state) for state in states} == {1, 2}
    assert loaded(tmp_path / "blobs") == 1


def test_what_another_program_saved_after_a_kill_stays(tmp_path):
    ak.checkpoints.save(version(1), folder := tmp_path / "m")
    states = states_of(folder, lambda: ak.checkpoints.save(version(2), folder))
    for state in [state for state in states if not any(state.glob("model*"))]:
        version(3).save_pretrained(state, max_shard_size=12_000)
        with pytest.raises(CheckpointError, match="did not write"):
            ak.checkpoints.save(version(4), state)
        assert loaded(state) == 3


@pytest.mark.parametrize("name", ["", "a.safetensors"])
def test_an_interrupt_at_any_point(tmp_path, name):
    old, new, options = mlp(), mlp(), {} if name else {"max_shard_bytes": 1}
    for point in count():
        ak.checkpoints.save(old, tmp_path / name, **options)
        assert not list(tmp_path.glob(".*"))
        changes = count()

        def interrupt():
            if next(changes) == point:  # noqa: B023
                raise KeyboardInterrupt

        try:
            with after_each_change(interrupt):
                ak.checkpoints.save(new, tmp_path / name, **options)
            break
        except KeyboardInterrupt:
            load(model := mlp("meta"), tmp_path / name)
            x = torch.randn(128).bfloat16()
            assert any(torch.equal(model(x), whole(x)) for whole in (old, new))
    assert point > 3


def test_a_file_that_another_program_holds_open_on_windows(tmp_path, monkeypatch):
    def replace(source, destination, replace=os.replace):
        if os.fspath(source) == os.fspath(tmp_path / "model-00002-of-00003.safetensors"):
            raise PermissionError(13, "The file is being used by another process")
        replace(source, destination)

    ak.checkpoints.save(mlp(), tmp_path, max_shard_bytes=1)
    before = contents(tmp_path)
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(CheckpointError, match="used by another process"):
        ak.checkpoints.save(mlp(), tmp_path)
    assert contents(tmp_path) == before


def test_a_dead_process_holds_no_lock(tmp_path):
    script = """import os, sys, torch, archkiln as ak
os.fsync = lambda _: os._exit(9)
ak.checkpoints.save(torch.nn.LayerNorm(4), sys.argv[1])"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert contents(tmp_path)
    ak.checkpoints.save(mlp(), tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors"]


def test_saves_at_once_take_turns(tmp_path):
    models = [version(number) for number in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda model: ak.checkpoints.save(model, tmp_path, **SHARDED), models))
    assert loaded(tmp_path) in (1, 2, 3)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("config.json", ""),
        ("quantize_config.json", ""),
        ("model.safetensors.index.json", ""),
        ("model-00001-of-00005.safetensors", ""),
        ("diffusion_pytorch_model.safetensors", ""),
        ("a.safetensors", "a.safetensors"),
    ],
)
def test_only_overwrite_replaces_what_we_did_not_write(tmp_path, monkeypatch, file, name):
    monkeypatch.chdir(tmp_path)
    (notes := tmp_path / "notes.txt").touch()
    if file.endswith(".json"):
        (tmp_path / file).write_text('{"mine": 1}')
    else:
        save_file({"a": torch.ones(1)}, file)
    before, model = contents(tmp_path), quantized(mlp(), "int8")
    with pytest.raises(CheckpointError, match=f"holds {file}, which .* overwrite=True"):
        ak.checkpoints.save(model, name)
    assert contents(tmp_path) == before
    ak.checkpoints.save(model, name, overwrite=True)
    expected = {name} if name else {"config.json", "model.safetensors"}
    assert contents(tmp_path).keys() == expected | {"notes.txt"}
    assert len({file.stat().st_mode for file in tmp_path.iterdir()} | {notes.stat().st_mode}) == 1
    assert len(load(mlp("meta"), name).quantized) == 2


def test_our_own_files_are_replaced_until_someone_edits_them(tmp_path):
    ak.checkpoints.save(version(1), tmp_path, **SHARDED)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()), indent=8), newline="\r\n")
    ak.checkpoints.save(mlp(), tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "model.safetensors"]
    config.write_text('{"mine": 1}')
    with pytest.raises(CheckpointError, match=r"holds config.json, which"):
        ak.checkpoints.save(mlp(), tmp_path)
    ak.checkpoints.save(mlp(), tmp_path, overwrite=True)
    assert json.loads(config.read_text()) == {"mine": 1}
