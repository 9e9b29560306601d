"""Matches a checkpoint with a model. Nothing here changes the model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from archkiln.checkpoints import libraries, naming
from archkiln.checkpoints.derived import unsaved_tensors
from archkiln.checkpoints.errors import CheckpointError, listed
from archkiln.checkpoints.files import FLOATS
from archkiln.checkpoints.reading import Checkpoint
from archkiln.checkpoints.stored import Quantized, StoredLayer
from archkiln.nn import Int8Linear
from archkiln.nn.swapping import Layers, is_linear, names_kept_in_fp32, supported_on, weight_of
from archkiln.nn.w4a16_linear import input_dtype

# Constants that older versions of transformers saved with the weights.
_CONSTANTS = re.compile(r"\.(inv_freq|position_ids|masked_bias|(attn|attention)\.bias)$")
_HALVES = (torch.float16, torch.bfloat16)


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
        self.copies: dict[str, str] = {}  # the stored key for a tensor and those tied to it
        self.untied: set[str] = set()  # tensors that the model shares, and the file has apart
        self.widened: set[str] = set()  # 16-bit tensors that from_pretrained would keep in fp32
        self.unexpected: list[str] = []  # unused, though inside the prefix
        self.ties = self._tied_keys()
        self._followers = {  # transformers' ties: a head follows its embedding
            f"{name}.{key}".lstrip("."): f"{name}.{source}".lstrip(".")
            for name, module in self.layers.modules.items()
            for key, source in vars(module).get("all_tied_weights_keys", {}).items()
        }
        self.unsaved = [
            f"{name}.{attribute}".lstrip(".")
            for name, module in self.layers.modules.items()
            for attribute, _ in unsaved_tensors(module)
        ]
        self._names = self._translate(prefix, rename)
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

    def _translate(self, prefix: str | None, rename: Callable[[str], str]) -> dict[str, str | None]:
        """The model's key for each stored one, or None outside the prefix."""
        checkpoint, model, keys = self.checkpoint, self.layers.model, {}
        for key in (*checkpoint.plain_keys, *(f"{name}.weight" for name in checkpoint)):
            name, dot, attribute = key.rpartition(".")
            keys[key] = rename(name) + dot + attribute
        weights = (f"{name}.weight" for name, m in self.layers.modules.items() if shape_of(m))
        wanted = {*self.ties, *weights}
        to_model = naming.translator(set(keys.values()), wanted, prefix, checkpoint.path)
        names = {stored: to_model(key) for stored, key in keys.items()}
        if prefix is not None:
            keys = {stored: key for stored, key in names.items() if key is not None}
        return names | libraries.renamed(model, keys, wanted, checkpoint)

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
            key = self._names[f"{stored}.weight"]
            if key is None or (key.rpartition(".")[0] not in modules and self._is_ignored(key)):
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
        matched = []
        for stored in self.checkpoint.plain_keys:
            name = self._names[stored]
            owner, dot, attribute = (name or "").rpartition(".")
            keys = (spelling + dot + attribute for spelling in naming.spellings(owner))
            if key := next((key for key in keys if key in self.ties), None):
                self._check_tensor(stored, key)
                matched.append((key, stored))
                continue
            report.unused.append(stored)
            if name is None or self._is_ignored(name):
                continue
            if attribute == "scales" and owner in self.layers.modules and self.jobs:
                raise CheckpointError(
                    f"{self.checkpoint.path}: {stored} divides an activation's result, as AutoAWQ "
                    "does in some models, and archkiln does not"
                )
            self.unexpected.append(stored)
        kept = {dtype: names_kept_in_fp32(self.layers.model, dtype) for dtype in _HALVES}
        for key, stored in sorted(matched, key=lambda pair: pair[0] in self._followers):
            self._add_copy(key, stored)
            if key in kept.get(self.tensor(key).dtype, ()) and self._may_widen(stored, key):
                self.widened.update(self.ties[key])
        found = {f"{name}.{part}" for name in report.dequantized for part in ("weight", "bias")}
        found |= self.copies.keys()
        self._restore_declared_ties(found)
        report.missing = [key for key, keys in self.ties.items() if found.isdisjoint(keys)]

    def _add_copy(self, key: str, stored: str) -> None:
        """As in transformers, a head that the file has apart is untied, as Flan-T5's must be."""
        tied, read = self.ties[key], self.checkpoint.tensor
        earlier = next((self.copies[other] for other in tied if other in self.copies), None)
        if earlier is not None and torch.equal(read(earlier), read(stored)):
            return
        owners = (other.rpartition(".")[0] for other in tied)
        taken = earlier is not None or not self.report.dequantized.keys().isdisjoint(owners)
        if taken and key in self._followers and key not in self.copies:
            self.ties |= dict.fromkeys(rest := [other for other in tied if other != key], rest)
            self.ties[key] = [key]
            self.untied.add(key)
        elif earlier is not None:
            raise CheckpointError(
                f"{self.checkpoint.path}: {earlier} and {stored} differ, but the model ties them"
            )
        self.copies[key] = stored

    def _may_widen(self, stored: str, key: str) -> bool:
        """Not if the model that we saved, or the one that we were given, ran in 16 bits."""
        files = self.checkpoint.files
        is_fresh = files.stamp is None and self.tensor(key).is_meta
        return is_fresh or files.headers[stored].dtype == "F32"

    def _is_ignored(self, key: str) -> bool:
        constant = key in self.unsaved or _CONSTANTS.search(key) is not None
        return constant or libraries.ignores(self.layers.model, key)

    def _restore_declared_ties(self, found: set[str]) -> None:
        """accelerate's init_empty_weights() unties a head from its embedding."""
        for keys in self._followers.items():
            if all(key in self.ties for key in keys):
                present, absent = sorted((self.ties[key] for key in keys), key=found.isdisjoint)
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
