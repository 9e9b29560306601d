"""Finds a checkpoint's quantization config, and accounts for each of its keys.

A key is read by a format, cannot change the result, or is refused. The lists come from the loaders
of AutoGPTQ, GPTQModel, optimum, auto-round, AutoAWQ, compressed-tensors and transformers.
"""

import reprlib
from collections.abc import Iterator
from typing import Any

from archkiln.checkpoints.documents import Document, as_object, word
from archkiln.checkpoints.errors import CheckpointError
from archkiln.checkpoints.files import Files
from archkiln.checkpoints.folders import CONFIG

KEY = "quantization_config"
# GPTQModel prefers these to config.json. auto-round writes the last one, as a copy.
SIDE_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
TEXT_CONFIGS = ("decoder", "generator", "text_config")
KEYS = (KEY, "compression_config")
# What the tensors cannot show, and so two configs must agree on.
_DECISIVE = ("checkpoint_format", "format", "packing_format", "sym", "version")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_READ = _names("""
    quant_method method checkpoint_format format version packing_format backend group_size
    q_group_size sym desc_act dynamic extra_config config_groups weights symmetric actorder
""")
# The tensors show the same: their widths and types, and which layers are quantized.
_SHOWN = _names("""
    bits w_bit wbits num_bits type strategy block_structure pack_dtype scale_dtype zp_dtype
    zero_point lm_head targets ignore modules_to_not_convert modules_in_block_to_quantize
    block_name_to_quantize to_quant_block_names quant_block_list regex_config supported_types
    quantization_status sparsity_config
""")
# How the codes were chosen, and by whom.
_HISTORY = _names("""
    act_group_aware amp autoround_version batch_size cache_block_outputs damp_auto_increment
    damp_percent dataset enable_alg_ext enable_full_range enable_minmax_tuning
    enable_norm_bias_tuning enable_quanted_input fallback foem global_compression_ratio gptaq
    gradient_accumulate_steps hessian hyb_act iters low_gpu_mem_usage lr meta minmax_lr
    model_file_base_name model_free model_name_or_path model_seqlen
    module_name_preceding_first_block mse n_samples nsamples observer observer_kwargs pack_impl
    pad_token_id provider seqlen smooth smoother static_groups tokenizer train_bs true_sequential
    use_quant_input
""")
# Which of the owner's kernels runs, and details of what is refused when it is switched on.
_KERNELS = _names("""
    device disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse
    use_cuda_fp16 use_exllama act_data_type act_dynamic act_group_size act_sym
    static_attention_granularity static_kv_granularity
""")
_HARMLESS = _READ | _SHOWN | _HISTORY | _KERNELS
_ACTIVATIONS = ("input_activations", "output_activations")
_REFUSED = {
    **dict.fromkeys(("act_bits", "activation", *_ACTIVATIONS), "quantized activations"),
    **dict.fromkeys(
        ("rotation", "rotation_config", "spinquant_config", "transform_config"),
        "transformed activations",
    ),
    **dict.fromkeys(
        ("kv_cache_scheme", "static_kv_dtype", "static_attention_dtype"), "a quantized KV cache"
    ),
    "adapter": "a low-rank adapter",
    "data_type": "codes that are not integers",
    "is_marlin_format": "Marlin's layout",
}


def find(files: Files) -> Document:
    """From a header, or from the JSON files beside the weights. Or empty."""
    if (config := files.in_header(KEY)) is not None or files.stamp is not None:
        return config or {}
    model = files.beside(CONFIG) or {}
    holders = [model, *(model[key] for key in TEXT_CONFIGS if isinstance(model.get(key), dict))]
    found = (holder[key] for holder in holders for key in KEYS if holder.get(key) is not None)
    config = as_object(next(found, {}), f"{files.folder / CONFIG}: {KEY}")
    for name in SIDE_FILES[:2] if config else SIDE_FILES:
        if (side := files.beside(name)) is None:
            continue
        methods = {word(each["quant_method"]) for each in (config, side) if "quant_method" in each}
        if len(methods) > 1:
            continue  # left by another quantizer
        for key in _DECISIVE:
            if key in config and key in side and word(config[key]) != word(side[key]):
                raise CheckpointError(f"{files.folder}: {CONFIG} and {name} disagree on {key}")
        return side | {key: value for key, value in config.items() if value is not None}
    return config


def overrides(config: Document) -> Iterator[Document]:
    """The settings of some layers: GPTQModel's, auto-round's and compressed-tensors'."""
    for key in ("dynamic", "extra_config", "config_groups"):
        table = config.get(key)
        for entry in table.values() if isinstance(table, dict) else ():
            if isinstance(entry, dict):
                yield entry
                if isinstance(entry.get("weights"), dict):
                    yield entry["weights"]


def objection(config: Document, whole_model: bool) -> str:
    """What the config asks for that we would not do, or "". A 4-bit layer alone may be spared."""
    if config.get("method") == "svdquant":  # we share one config with Nunchaku's layers
        config = {k: v for k, v in config.items() if k not in ("rank", "weight", "activation")}
    groups = config.get("config_groups")
    for name, group in groups.items() if isinstance(groups, dict) else ():
        # compressed-tensors lets a group be the name of a preset, with its targets.
        counts = not isinstance(group, dict) and (whole_model or word(name).startswith("w4a"))
        if counts and not word(name).endswith(("a16", "a16_asym", "unquantized")):
            return f"its config has the preset {name:.60}, which means quantized activations"
    for settings in (config, *overrides(config)):
        weights = settings.get("weights")
        if not whole_model and isinstance(weights, dict) and word(weights.get("num_bits")) != "4":
            continue
        for key, value in settings.items():
            if value and key.lower() not in _HARMLESS and not _is_off(key, value, settings):
                meaning = _REFUSED.get(key)
                cause = (
                    f"which means {meaning}, and archkiln has no kernel for that"
                    if meaning
                    else "which archkiln does not know. Remove it if it cannot change the result."
                )
                return f"its config has {key:.60} = {reprlib.repr(value)}, {cause}"
    return ""


def _is_off(key: str, value: Any, settings: Document) -> bool:
    if key == "data_type":
        return "int" in word(value).split("_") or word(settings.get("bits")) in ("16", "32")
    return key == "act_bits" and word(value) in ("16", "32")
