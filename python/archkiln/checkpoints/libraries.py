"""What transformers and diffusers save and load beside a model's tensors."""

import copy
import json
import re
from collections.abc import Collection
from importlib import import_module
from typing import Any

import torch
from torch import nn

from archkiln.checkpoints import configs
from archkiln.checkpoints.derived import twin_of
from archkiln.checkpoints.documents import Document, as_object
from archkiln.checkpoints.errors import CheckpointError
from archkiln.checkpoints.files import Files
from archkiln.checkpoints.folders import CONFIG, GENERATION_CONFIG
from archkiln.checkpoints.formats import gptq
from archkiln.checkpoints.naming import unfused
from archkiln.checkpoints.reading import Checkpoint


def settings_of(model: Any) -> Document:
    """The config of a transformers or diffusers model."""
    if hasattr(type(getattr(model, "config", None)), "to_json_string"):
        dtype = str(getattr(model, "dtype", torch.float32)).removeprefix("torch.")
        own = {"architectures": [type(model).__name__], "dtype": dtype}
        return without_storage(json.loads(model.config.to_json_string()) | own)
    if hasattr(type(model), "to_json_string"):
        return without_storage(json.loads(model.to_json_string()))
    return {}


def without_storage(settings: Document) -> Document:
    """Less what describes the files that the model came from."""
    return {
        key: without_storage(value)
        if key in configs.TEXT_CONFIGS and isinstance(value, dict)
        else value
        for key, value in settings.items()
        if key not in (*configs.KEYS, "transformers_weights")
    }


def generator_in(model: nn.Module) -> Any:
    """The model if it has a generation config, or else its only part that has. Or None."""
    if hasattr(vars(model).get("generation_config"), "from_model_config"):
        return model
    found = {generator_in(child) for child in model.children()} - {None}
    return found.pop() if len(found) == 1 else None


def generation_settings_of(model: Any) -> Document:
    settings: Document = json.loads(model.generation_config.to_json_string())
    settings.pop("compile_config", None)  # transformers cannot read it back
    type(model.generation_config).from_dict(settings)  # raises now what a load would raise
    return settings


def generation_config_for(model: Any, files: Files) -> Any:
    """What from_pretrained would give the model, or its own if the checkpoint has none."""
    present, stamp = model.generation_config, files.stamp
    alone = stamp is not None and CONFIG not in stamp  # its neighbours are not its own
    settings = None if alone else files.beside(GENERATION_CONFIG)
    if settings is None and stamp is not None:
        settings = stamp.get(GENERATION_CONFIG)
    try:
        if settings is not None:
            return type(present).from_dict(as_object(settings, GENERATION_CONFIG))
        old_style = {} if alone else files.beside(CONFIG) or {}
        if old_style.get("model_type", "") != getattr(model.config, "model_type", None):
            return present
        # Older models keep these in config.json, and the model's config drops them.
        config = copy.deepcopy(present)
        for key, value in vars(type(present).from_model_config(old_style)).items():
            if getattr(config, key, None) is None:
                setattr(config, key, value)
        return config
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"{files.folder}: transformers refuses the generation config: {error!s:.300}"
        ) from None


def ignores(model: nn.Module, key: str) -> bool:
    """A model's class can name stored tensors that it never uses, such as a draft head."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def renamed(
    model: Any, keys: dict[str, str], wanted: Collection[str], checkpoint: Checkpoint
) -> dict[str, str]:
    """transformers' key for each stored one, if it renames any. `keys` has ours for each."""
    if not hasattr(model, "base_model_prefix") or all(key in wanted for key in keys.values()):
        return {}
    try:
        loading = import_module("transformers.core_model_loading")
        table = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    except ImportError:  # before version 5
        return {}
    converters = [step for step in table if isinstance(step, loading.WeightConverter)]
    renamings = [step for step in table if step not in converters]
    conversions = {
        pattern: " and ".join(type(operation).__name__ for operation in step.operations)
        for step in converters
        for pattern in step.source_patterns
    }
    found, any_renamed = {}, False
    base, state = model.base_model_prefix, dict.fromkeys(wanted, True)
    for stored in sorted(keys, key=loading.dot_natural_key):  # some renamings have a memory
        new, pattern = loading.rename_source_key(keys[stored], renamings, converters, base, state)
        if new not in wanted:
            continue
        differs = new != loading.rename_source_key(keys[stored], [], [], base, state)[0]
        name = stored.rpartition(".")[0]
        if pattern is None or not differs:
            found[stored], any_renamed = new, any_renamed or differs
        # Splitting a quantized layer by rows is the one conversion that we make too.
        elif not (conversions[pattern] == "Chunk" and name in checkpoint and unfused(name)):
            raise CheckpointError(
                f"{checkpoint.path}: transformers turns {stored} into {new} by "
                f"{conversions[pattern]}, which archkiln does not do"
            )
    return found if any_renamed else {}


def reads_back(model: nn.Module, formats: dict[str, str]) -> bool:
    """Whether from_pretrained would find every layer. What it misses, it fills at random."""
    if not hasattr(type(model), "_from_config"):
        return False
    if not formats:
        return True
    twin: Any = twin_of(model)
    ties = getattr(twin, "all_tied_weights_keys", ())
    linears = {
        name
        for name, module in twin.named_modules()
        if isinstance(module, nn.Linear) and f"{name}.weight" not in ties
    }
    if gptq.NAME in formats.values():  # it takes each linear layer of a block, and no other
        return formats.keys() == {name for name in linears if re.search(r"\.\d+\.", name)}
    return formats.keys() <= linears
