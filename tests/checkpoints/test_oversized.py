"""Input of an absurd size is refused before it costs memory."""

import json
import os
import subprocess
import sys
import tracemalloc

import pytest
import torch
from safetensors.torch import save_file

from archkiln.checkpoints import CheckpointError
from support.checkpoints import chain, load, write

LAYER = {"weight": torch.ones(32, 32, dtype=torch.int8), "weight_scale": torch.ones(1)}
TEXTS = {
    "nested more than 32": ["[" * 60_000, '{"a":' * 900 + "1" + "}" * 900],
    "not valid JSON|should be a whole": [
        json.dumps({"format": "int8_tensorwise"})[:-1] + f', "convrot_groupsize": {"9" * digits}}}'
        for digits in (400, 5000)
    ],
}


def refused(path, message, megabytes=2):
    model = chain(a=torch.nn.Linear(32, 32, False))
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=message) as caught:
            load(model, path)
        assert tracemalloc.get_traced_memory()[1] < megabytes * 2**20
    finally:
        tracemalloc.stop()
    assert len(str(caught.value)) < 1000


def test_a_huge_marker(tmp_path):
    layer = LAYER | {"comfy_quant": torch.zeros(2**23, dtype=torch.uint8)}
    refused(write(tmp_path / "a.safetensors", {"a": layer}), "comfy_quant is too large")


@pytest.mark.parametrize(("message", "text"), [(m, t) for m in TEXTS for t in TEXTS[m]], ids=len)
def test_a_strange_marker(tmp_path, message, text):
    layer = LAYER | {"comfy_quant": torch.tensor(list(text.encode()), dtype=torch.uint8)}
    refused(write(tmp_path / "a.safetensors", {"a": layer}), message)


def test_a_name_that_claims_20_million_shards(tmp_path):
    path = write(tmp_path / "model-00001-of-20000000.safetensors", {"a": LAYER})
    for given in (path, tmp_path):
        refused(given, "shard model-00002-of-20000000.safetensors is missing")


@pytest.mark.parametrize(
    "name", ["config.json", "quantize_config.json", "a.safetensors.index.json"]
)
def test_json_files(tmp_path, name):
    write(tmp_path / "a.safetensors", {"a": LAYER})
    (file := tmp_path / name).write_text("[" * 100_000)
    refused(tmp_path, f"{name} is nested more than 32 deep")
    file.write_text('{"a": [' + "{}," * 2**19 + "{}]}")
    refused(tmp_path, f"{name} is too large: it has over 1,048,576 values", megabytes=4)
    os.truncate(file, 2**26)
    refused(tmp_path, f"{name} is too large: it has 67,108,864 bytes")


def test_headers(tmp_path):
    path = tmp_path / "a.safetensors"
    for key in ("_quantization_metadata", "quantization_config", "archkiln"):
        save_file({f"a.{part}": t for part, t in LAYER.items()}, path, {key: "[" * 100_000})
        refused(path, f"{key} is nested more than 32 deep")
    refused(write(path, {"a." * 100_000: LAYER}), "the name or shape of .* is too long")
    path.write_bytes((2**25).to_bytes(8, "little"))
    os.truncate(path, 2**26)
    refused(path, "the header is too large")


CAPPED = """import resource, sys, psutil
from archkiln.checkpoints import Checkpoint, CheckpointError
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**27] * 2)
for path in sys.argv[1:]:
    try:
        Checkpoint(path)
    except CheckpointError as error:
        print(error)"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_what_safetensors_would_allocate(tmp_path):
    def file(name, shape, size):
        tensor = {"dtype": "U8", "shape": shape, "data_offsets": [0, size]}
        header = json.dumps({"a.comfy_quant": tensor}).encode()
        (path := tmp_path / name).write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(path, path.stat().st_size + size)
        return path

    paths = file("wide.sft", [0] * 5 * 10**6, 0), file("long.sft", [2**28], 2**28)
    lines = subprocess.check_output([sys.executable, "-c", CAPPED, *paths], text=True).splitlines()
    assert "wide.sft: the header is too large: it has over 1,048,576 values" in lines[0]
    assert "long.sft is too large for this process's address space" in lines[1]
