"""Small models, and files written without archkiln's own packers."""

import json
import sys
from collections import OrderedDict
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

import torch
from safetensors.torch import save_file

import archkiln as ak
from support.projects import REPOSITORY


def chain(**layers):
    return torch.nn.Sequential(OrderedDict(layers))


def mlp(device="cpu", dtype=torch.bfloat16):
    options = {"device": device, "dtype": dtype}
    return chain(
        up=torch.nn.Linear(128, 256, **options),
        norm=torch.nn.LayerNorm(256, **options),
        down=torch.nn.Linear(256, 128, bias=False, **options),
    )


def llama(device="cpu", dtype=torch.bfloat16, tied=True, width=128):
    transformers = import_module("transformers")
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=width,
        intermediate_size=192,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        tie_word_embeddings=tied,
    )
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def quantized(model, scheme, sample=None, **options):
    """SVDQuant is calibrated on `sample`, by default an input of mlp()."""
    if scheme == "svdquant":
        options["calibration"] = (
            torch.randn(64, 128).to(next(model.parameters())) if sample is None else sample
        )
    ak.nn.quantize(model, scheme, progress=False, **options)
    return model


def load(model, path, **options):
    return ak.checkpoints.load(model, path, progress=False, **options)


def error(out, exact):
    return float((out.double() - exact.double()).norm() / exact.double().norm())


def marker(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def write(path, layers, metadata=None, config=None):
    """`layers` gives the tensors under each name. `config` goes into config.json."""
    tensors = {
        f"{name}.{part}": tensor.detach().contiguous().clone()
        for name, parts in layers.items()
        for part, tensor in parts.items()
    }
    save_file(tensors, path, metadata and {k: json.dumps(v) for k, v in metadata.items()})
    if config is not None:
        path.with_name("config.json").write_text(json.dumps({"quantization_config": config}))
    return path


@contextmanager
def unchanged(model):
    """The same modules hold the same tensors, with the same values, after the block."""

    def parts():
        return [*model.modules(), *model.parameters(), *model.buffers()]

    before = parts()
    values = {key: t.clone() for key, t in model.state_dict().items() if not t.is_meta}
    yield
    assert [id(part) for part in parts()] == [id(part) for part in before]
    after = model.state_dict()
    torch.testing.assert_close(
        {k: after[k] for k in values}, values, rtol=0, atol=0, equal_nan=True
    )


def owners_module(name):
    """A module of AutoAWQ or AutoGPTQ, without the __init__ files that need an old transformers."""
    path = REPOSITORY / ".venv/formats"
    assert path.is_dir(), "run ci/setup vendor, which installs autoawq and auto-gptq"
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(path.joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return import_module(name)
