"""Turns the linear layers of a model into quantized ones."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from archkiln.names import suggest
from archkiln.nn.calibration import sample_inputs
from archkiln.nn.int8_linear import Int8Linear
from archkiln.nn.offloading import is_offloaded, onloaded
from archkiln.nn.quantized_linear import QuantizedLinear
from archkiln.nn.svdquant_linear import SVDQuantLinear
from archkiln.nn.swapping import Layers, group_sizes, is_linear, supported_on, weight_of
from archkiln.nn.w4a16_linear import W4A16Linear, input_dtype
from archkiln.ops.tensors import FLOAT_CODES, mismatch

_OP = "quantize"
_LARGE = 2**20  # elements
_DEFAULTS: dict[str, dict[str, Any]] = {
    "int8": {"convrot": True, "group_size": 256},
    "w4a16": {"group_size": 128, "symmetric": False},
    "svdquant": {"rank": 32, "alpha": 0.5},
}


@dataclass
class QuantizeReport:
    quantized: dict[str, str] = field(default_factory=dict)  # each new layer's settings
    skipped: dict[str, str] = field(default_factory=dict)  # why each other linear layer stayed
    other_weights: dict[str, str] = field(default_factory=dict)  # large, and in no linear layer

    def __str__(self) -> str:
        lines = [f"{len(self.quantized)} layers quantized, {len(self.skipped)} left in float"]
        lines += [f"  {name}: {why}" for name, why in self.skipped.items()]
        if self.other_weights:
            lines.append("Large weights that are in no linear layer, and so stay in float:")
        return "\n".join(lines + [f"  {key}: {what}" for key, what in self.other_weights.items()])


def quantize(
    model: nn.Module,
    scheme: str,
    *,
    filter: Callable[[str, nn.Module], bool] | None = None,
    calibration: Any = None,
    calibration_rows: int = 4096,
    linear_types: Iterable[type] = (),
    progress: bool = True,
    **options: Any,
) -> QuantizeReport:
    """Swaps, in place, each linear layer for which `filter(name, layer)` holds.

    The schemes and their options are "int8" (convrot, group_size), "w4a16" (group_size, symmetric)
    and "svdquant" (rank, alpha). A layer takes the largest legal group up to `group_size`.
    `calibration` is batches of the model's inputs, or a function that runs the model it is given.
    It is an error if no layer can be swapped, and an error leaves the model as it was.
    """
    options = _checked_options(scheme, options, calibration is not None)
    if calibration_rows < 1:
        raise mismatch(_OP, "calibration_rows", "positive", calibration_rows)
    layers, report, chosen = Layers(model, linear_types), QuantizeReport(), {}
    ties = _ties(layers)
    for name, layer in model.named_modules():
        if not is_linear(layer):
            continue
        if filter is not None and not filter(name, layer):
            report.skipped[name] = "the filter left it out"
            continue
        reason = layers.obstacle(name) or ties.get(name, "")
        if not reason:
            with onloaded(layer):
                arguments, reason = _arguments(scheme, options, _checked_weight(name, layer))
        if reason:
            report.skipped[name] = reason
        else:
            chosen[name] = arguments
    sizes = (weight_of(layers.modules[name]).numel() for name in chosen)
    report.other_weights = _other_weights(model, min([_LARGE, *sizes]))
    if not chosen:
        raise ValueError(f"{_OP}: the model has no float layer that {scheme} can take. {report}")

    samples: dict[str, Tensor] = {}
    if calibration is not None:
        floats = {name: layers.modules[name] for name in chosen}
        samples = sample_inputs(model, floats, calibration, calibration_rows)
    elif scheme == "svdquant":
        warnings.warn(
            "quantize: without calibration, SVDQuant cannot smooth the activations' outliers, "
            "and a trained model loses much more accuracy",
            stacklevel=2,
        )
    made = {}
    for name in tqdm(chosen, desc="Quantizing", unit="layer", disable=not progress):
        sample = samples.pop(name, None)
        if sample is not None and not sample.any():
            sample = None
        try:
            with onloaded(old := layers.modules[name]):
                new = _made(scheme, old, chosen[name], sample)
        except ValueError as error:
            raise ValueError(f"{_OP}: layer {name}: {error}") from error
        made[name] = new.cpu() if is_offloaded(old) else new
        unreached = ", not calibrated" if calibration is not None and sample is None else ""
        report.quantized[name] = made[name].extra_repr() + unreached
    for name, layer in made.items():
        layers.swap(name, layer)
    return report


def _ties(layers: Layers) -> dict[str, str]:
    """For each module whose weight is also another's, the reason to leave it."""
    sharers = defaultdict(list)
    for key, parameter in layers.model.named_parameters(remove_duplicate=False):
        sharers[id(parameter)].append(key)
    # Offloading gives each module a placeholder of its own, but transformers knows the ties.
    declared = getattr(layers.model, "all_tied_weights_keys", {})
    ties = {}
    for name, module in layers.modules.items():
        own = {f"{alias}.weight" for alias in layers.aliases[name]}
        keys = sharers[id(module._parameters.get("weight"))]
        if is_offloaded(module) and f"{name}.weight" in declared:
            keys = [declared[f"{name}.weight"]]
        if other := next((key for key in keys if key not in own), None):
            ties[name] = f"its weight is tied to {other}"
    return ties


def _other_weights(model: nn.Module, large: int) -> dict[str, str]:
    """Such as embeddings, convolutions and stacked experts."""
    linear = [m for m in model.modules() if is_linear(m) or isinstance(m, QuantizedLinear)]
    inside, found = {part for layer in linear for part in layer.modules()}, {}
    for name, module in model.named_modules():
        for key, weight in () if module in inside else module.named_parameters(name, recurse=False):
            if weight.dim() > 1 and weight.is_floating_point() and weight.numel() >= large:
                size = f"{weight.nbytes / 1e6:,.1f} MB"
                found[key] = f"{list(weight.shape)} in {type(module).__name__}, {size}"
    return found


def _checked_options(scheme: str, given: dict[str, Any], calibrated: bool) -> dict[str, Any]:
    if scheme not in _DEFAULTS:
        raise ValueError(f"{_OP}: unknown scheme {scheme!r}. {suggest(str(scheme), _DEFAULTS)}")
    defaults = _DEFAULTS[scheme]
    for name in given.keys() - defaults:
        raise TypeError(f"{_OP}: {scheme} has no option {name!r}. {suggest(name, defaults)}")
    options = defaults | given
    if scheme == "int8" and calibrated:
        raise TypeError(f"{_OP}: int8 takes no calibration")
    if scheme == "svdquant":
        if answer := supported_on(
            torch.device("cpu"), "svdquant_linear", rank=options["rank"]
        ).reason:
            raise ValueError(f"{_OP}: {answer}")
        return options
    if not options.get("convrot", True) and "group_size" in given:
        raise TypeError(f"{_OP}: group_size has no effect with convrot=False")
    sizes = group_sizes(f"{scheme}_linear") + [-1] * (scheme == "w4a16")
    if options["group_size"] not in sizes:
        raise mismatch(_OP, "group_size", f"one of {sizes}", options["group_size"])
    return options


def _checked_weight(name: str, layer: nn.Module) -> Tensor:
    weight = weight_of(layer)
    if weight.is_meta:
        raise ValueError(f"{_OP}: layer {name} is on the meta device; load its weights first")
    if weight.dtype in FLOAT_CODES and not weight.isfinite().all():
        raise ValueError(f"{_OP}: the weight of layer {name} holds NaN or infinity")
    return weight


def _arguments(scheme: str, options: dict[str, Any], weight: Tensor) -> tuple[dict[str, Any], str]:
    """Those of from_float, and why the layer must stay in float if it must."""
    (n, k), op = weight.shape, f"{scheme}_linear"
    if not weight.numel():
        return {}, "it is empty"
    case = {"n": n, "k": k, "dtype": weight.dtype}
    if scheme == "svdquant":
        arguments = options | {"rank": min(options["rank"], n, k)}
        return arguments, supported_on(weight.device, op, **case, rank=arguments["rank"]).reason
    sizes, limit = group_sizes(op), options["group_size"]
    group = next((size for size in sizes if size <= limit and k % size == 0), None)
    if scheme == "int8":
        group = group if options["convrot"] else None
        arguments = {"convrot": True, "convrot_groupsize": group} if group else {}
        return arguments, supported_on(weight.device, op, **case, group_size=group or 1).reason
    group = -1 if limit == -1 else group or sizes[-1]
    if weight.dtype is torch.float32:
        case["dtype"] = input_dtype(weight.dtype)
    reason = supported_on(weight.device, op, **case, group_size=group).reason
    return options | {"group_size": group}, reason


@torch.no_grad()
def _made(scheme: str, layer: Any, arguments: dict[str, Any], sample: Tensor | None) -> nn.Module:
    linear = nn.Linear(1, 1, device="meta")
    linear.weight, linear.bias = nn.Parameter(weight_of(layer).contiguous()), layer.bias
    if scheme == "int8":
        return Int8Linear.from_float(linear, **arguments)
    kind = W4A16Linear if scheme == "w4a16" else SVDQuantLinear
    return kind.from_float(linear, **arguments, calibration=sample)
