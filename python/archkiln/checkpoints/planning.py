"""Matches a checkpoint with a model, from the headers alone. Nothing here changes the model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from archkiln.checkpoints import naming
from archkiln.checkpoints.derived import unsaved_tensors
from archkiln.checkpoints.files import FLOATS, CheckpointError
from archkiln.checkpoints.reading import Checkpoint
from archkiln.checkpoints.stored import Quantized, StoredLayer
from archkiln.nn import Int8Linear
from archkiln.nn.swapping import Layers, is_linear, supported_on, weight_of
from archkiln.nn.w4a16_linear import input_dtype

# Constants that older versions of transformers saved with the weights.
_CONSTANTS = re.compile(r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")


@dataclass
class LoadReport:
    """By the model's names, but for `unused`."""

    quantized: dict[str, str] = field(default_factory=dict)  # each layer's format
    dequantized: dict[str, str] = field(default_factory=dict)  # why it could not be swapped
    missing: list[str] = field(default_factory=list)  # what the file has no value for
    unused: list[str] = field(default_factory=list)  # what the model has no place for

    def __str__(self) -> str:
        lines = [f"{len(self.quantized)} layers swapped, {len(self.dequantized)} dequantized"]
        lines += [f"  {name}: {why}" for name, why in self.dequantized.items()]
        lists = {"missing": self.missing, "unused": self.unused}
        return "\n".join(
            lines + [f"{what}: {listed(keys)}" for what, keys in lists.items() if keys]
        )


@dataclass
class Job:
    """Several sources share the columns of a target, and several targets the rows of a source."""

    sources: list[StoredLayer]
    targets: list[str]
    rows: list[int]  # of each target
    device: torch.device
    dtype: torch.dtype | None


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def shape_of(module: Any) -> tuple[int, ...] | None:
    """[N, K], for a module that a stored layer can stand for."""
    if isinstance(module, Quantized):
        return module.out_features, module.in_features
    if is_linear(module) or isinstance(module, nn.Embedding):
        return tuple(weight_of(module).shape)
    return None


class Plan:
    def __init__(
        self,
        model: nn.Module,
        checkpoint: Checkpoint,
        device: torch.device | None,
        prefix: str | None,
        rename: Callable[[str], str],
        linear_types: Iterable[type],
    ) -> None:
        self.checkpoint, self.device, self.report = checkpoint, device, LoadReport()
        self.layers = Layers(model, linear_types)
        self.jobs: list[Job] = []
        self.copies: dict[str, list[str]] = defaultdict(list)  # the stored keys for a tensor
        self.unexpected: list[str] = []  # unused, though inside the prefix
        self.ties = self._tied_keys()
        self.unsaved = [
            f"{name}.{attribute}".lstrip(".")
            for name, module in self.layers.modules.items()
            for attribute, _ in unsaved_tensors(module)
        ]
        self._renamed = {}
        for key in (*checkpoint.plain_keys, *(f"{name}.weight" for name in checkpoint)):
            name, dot, attribute = key.rpartition(".")
            self._renamed[key] = rename(name) + dot + attribute
        self._to_model = naming.translator(
            set(self._renamed.values()),
            {*self.ties, *(f"{n}.weight" for n, m in self.layers.modules.items() if shape_of(m))},
            prefix,
            checkpoint.path,
        )
        self._match_layers()
        self._match_tensors()

    def slot(self, key: str) -> tuple[nn.Module, str]:
        name, _, attribute = key.rpartition(".")
        return self.layers.modules[name], attribute

    def tensor(self, key: str) -> Tensor:
        tensor: Tensor = getattr(*self.slot(key))
        return tensor

    def destination(self, tensor: Tensor) -> torch.device:
        return self.device or (torch.device("cpu") if tensor.is_meta else tensor.device)

    def _tied_keys(self) -> dict[str, list[str]]:
        """For each key of the model's state, all the keys that share its tensor."""
        sharing: dict[int, list[str]] = defaultdict(list)
        for name, module in self.layers.modules.items():
            if hasattr(module, "_hf_hook"):
                raise ValueError(
                    f"load: {name or 'the model'} has accelerate's hooks; load it first"
                )
            for attribute, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and attribute not in module._non_persistent_buffers_set:
                    sharing[id(tensor)].append(f"{name}.{attribute}".lstrip("."))
        return {key: keys for keys in sharing.values() for key in keys}

    def _match_layers(self) -> None:
        modules = self.layers.modules
        columns: dict[str, dict[int, StoredLayer]] = defaultdict(dict)
        for stored in self.checkpoint:
            if (key := self._to_model(self._renamed[f"{stored}.weight"])) is None:
                self.report.unused.append(stored)
                continue
            name, source = key.rpartition(".")[0], self.checkpoint[stored]
            for spelling in naming.spellings(name):
                rows, part = naming.unfused(spelling), naming.column_part(spelling)
                if shape_of(modules.get(spelling)):
                    self._add_job([source], [spelling])
                elif rows and all(shape_of(modules.get(row)) for row in rows):
                    self._add_job([source], rows)
                elif part and shape_of(modules.get(part[0])):
                    columns[part[0]][part[1]] = source
                else:
                    continue
                break
            else:
                if name in modules:
                    raise source.entry.error(
                        f"the model has {type(modules[name]).__name__} there, not a linear layer"
                    )
                self.report.unused.append(stored)
                self.unexpected.append(stored)
        for name, parts in columns.items():
            self._add_job([parts[place] for place in sorted(parts)], [name])

    def _add_job(self, sources: list[StoredLayer], targets: list[str]) -> None:
        modules, error = [self.layers.modules[name] for name in targets], sources[0].entry.error
        shapes = [shape_of(module) or () for module in modules]
        n, k = sum(shape[0] for shape in shapes), sum(source.in_features for source in sources)
        if any(s.out_features != n for s in sources) or any(shape[1] != k for shape in shapes):
            found = " beside ".join(str([s.out_features, s.in_features]) for s in sources)
            wanted = ", ".join(
                f"{name} is {list(shape)}" for name, shape in zip(targets, shapes, strict=True)
            )
            raise error(f"its shape is {found}, but the model's {wanted}")
        has_bias = any("bias" in source.entry for source in sources)
        for name, module in zip(targets, modules, strict=True):
            if name in self.report.quantized or name in self.report.dequantized:
                raise error(f"another stored layer also goes to the model's {name}")
            if not has_bias and getattr(module, "bias", None) is not None:
                raise error(f"it has no bias, but the model's {name} has one")
            reason = "" if isinstance(module, Quantized) else self.layers.obstacle(name)
            if not reason:
                self.report.quantized[name] = sources[0].format
            elif f"{name}.weight" in self.ties:
                self.report.dequantized[name] = reason
            else:
                raise error(f"the model's {name} cannot take it: {reason}")
        tensors = list(modules[0].state_dict().values())
        floats = list(modules[0].parameters()) if isinstance(modules[0], Int8Linear) else tensors
        dtype = next((tensor.dtype for tensor in floats if tensor.is_floating_point()), None)
        job = Job(
            sources, targets, [shape[0] for shape in shapes], self.destination(tensors[0]), dtype
        )
        for source in sources:
            if source.scheme == "w4a16" and dtype in (None, torch.float32):
                asked: torch.dtype | None = input_dtype()
            else:
                asked = dtype
            for rows in job.rows:
                case = {"n": rows, "k": source.in_features, "dtype": asked, **source.settings}
                if reason := supported_on(job.device, f"{source.scheme}_linear", **case).reason:
                    raise source.entry.error(f"no {source.scheme} kernel serves it: {reason}")
        self.jobs.append(job)

    def _match_tensors(self) -> None:
        report, aliases = self.report, self.layers.aliases
        swapped = {alias for name in report.quantized for alias in aliases[name]}
        self.ties = {
            key: [other for other in keys if other.rpartition(".")[0] not in swapped]
            for key, keys in self.ties.items()
            if key.rpartition(".")[0] not in swapped
        }
        found = {f"{name}.{part}": "" for name in report.dequantized for part in ("weight", "bias")}
        for stored in self.checkpoint.plain_keys:
            name = self._to_model(self._renamed[stored])
            owner, dot, attribute = (name or "").rpartition(".")
            keys = (spelling + dot + attribute for spelling in naming.spellings(owner))
            if key := next((key for key in keys if key in self.ties), None):
                self._check_tensor(stored, key)
                found[key] = stored
                self.copies[self.ties[key][0]].append(stored)
                continue
            report.unused.append(stored)
            if name is not None and name not in self.unsaved and not _CONSTANTS.search(name):
                self.unexpected.append(stored)
        self._restore_declared_ties(set(found))
        report.missing = [key for key, keys in self.ties.items() if found.keys().isdisjoint(keys)]

    def _restore_declared_ties(self, found: set[str]) -> None:
        """accelerate's init_empty_weights() unties a head from its embedding."""
        for name, module in self.layers.modules.items():
            for pair in vars(module).get("all_tied_weights_keys", {}).items():
                keys = [f"{name}.{key}".lstrip(".") for key in pair]
                if all(key in self.ties for key in keys):
                    absent, present = sorted(
                        (self.ties[key] for key in keys), key=found.isdisjoint
                    )[::-1]
                    if absent != present and found.isdisjoint(absent):
                        self.ties |= dict.fromkeys(joined := present + absent, joined)

    def _check_tensor(self, stored: str, key: str) -> None:
        header, tensor = self.checkpoint.files.headers[stored], self.tensor(key)
        is_float = header.dtype in FLOATS or header.dtype.startswith("F8")
        if header.shape != tensor.shape or is_float != tensor.is_floating_point():
            raise CheckpointError(
                f"{header.file}: {stored} is {header}, but the model's {key} is "
                f"{tensor.dtype} {list(tensor.shape)}"
            )
