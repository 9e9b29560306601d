"""Puts a checkpoint into a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from archkiln.checkpoints import libraries, refilling, unfinished
from archkiln.checkpoints.derived import recomputed
from archkiln.checkpoints.errors import CheckpointError, listed
from archkiln.checkpoints.files import PathName
from archkiln.checkpoints.planning import Job, LoadReport, Plan
from archkiln.checkpoints.reading import Checkpoint
from archkiln.checkpoints.stored import Device
from archkiln.checkpoints.wrappers import unwrapped
from archkiln.nn import SplitLinear
from archkiln.nn.swapping import is_transposed

_Change = tuple[str, nn.Module | Tensor]


def load(
    model: nn.Module,
    path: PathName,
    *,
    device: Device | None = None,
    prefix: str | None = None,
    rename: Callable[[str], str] | None = None,
    strict: bool = True,
    unsigned: Callable[[str], bool] | None = None,
    linear_types: Iterable[type] = (),
    progress: bool = True,
) -> LoadReport:
    """Swaps the model's layers for the checkpoint's quantized ones, and fills its other tensors.

    `path` is a safetensors file, a folder or an index. Everything keeps the model's float type
    and goes to `device`: by default where it is, or to the CPU from the meta device. `prefix` is
    what the file's keys have in front of the model's, and is found if it is not given. `rename`
    changes the name of each stored module first. Unless `strict` is off, the file and the model
    must cover each other. An error leaves the model as it was, and an interrupt either that or
    unable to run until it is loaded again.
    """
    where = None if device is None else torch.empty(0, device=device).device
    if where is not None and where.type == "meta":
        raise ValueError("load: the meta device cannot hold a checkpoint")
    with (
        Checkpoint(path, unsigned=unsigned) as checkpoint,
        unwrapped(model) as plain,
        torch.no_grad(),
        torch.device("cpu"),
    ):
        plan = Plan(plain, checkpoint, where, prefix, rename or str, linear_types)
        checkpoint.check_config()
        lacking = [key for key in plan.unsaved if plan.tensor(key).is_meta]
        derived = recomputed(plan.layers.modules, lacking)
        _check_coverage(plan, strict, [key for key in lacking if key not in derived])
        if (generator := libraries.generator_in(plain)) is not None:
            generation_config = libraries.generation_config_for(generator, checkpoint.files)

        # What is replaced can wait for an undo, unless it takes room that the new tensors need.
        # Then every layer is first read and dropped, so that no error is left to find.
        in_the_way = any(tensor.device == plan.destination(tensor) for tensor in plain.parameters())
        if in_the_way:
            for _ in _changes(plan, derived, "Checking", progress):
                pass
            unfinished.mark([model, *_affected(plan)])
        again = in_the_way and refilling.suits(plain)
        with ExitStack() as undo:
            for name, new in _changes(plan, derived, "Loading", progress):
                if not (again and refilling.refill(plan, name, new)):
                    _apply(plan, name, new, None if in_the_way else undo)
            undo.pop_all()
        if generator is not None:
            generator.generation_config = generation_config
        unfinished.clear([*_affected(plan), model])
    return plan.report


def _affected(plan: Plan) -> list[nn.Module]:
    """The modules that the load changes, and those that they are parts of."""
    keys = [tied for key in plan.copies for tied in plan.ties[key]]
    keys += [f"{name}.weight" for job in plan.jobs for name in job.targets]
    paths = {tuple(key.split(".")[:-1]) for key in keys}
    names = {".".join(path[:depth]) for path in paths for depth in range(len(path) + 1)}
    return [plan.layers.modules[name] for name in names]


def _check_coverage(plan: Plan, strict: bool, underived: list[str]) -> None:
    path, report, faults = plan.checkpoint.path, plan.report, []
    if plan.unexpected:
        faults.append(f"the model has no place for {listed(plan.unexpected)}")
    if report.missing:
        faults.append(f"the file has nothing for {listed(report.missing)}")
    if not plan.jobs and not plan.copies:
        raise CheckpointError(f"{path}: no name matches the model: {'; '.join(faults)}")
    if strict and faults:
        raise CheckpointError(
            f"{path}: {'; '.join(faults)}. Build the model from this checkpoint's own config, "
            "or pass rename= if only the names differ."
        )
    if strict and underived:
        raise CheckpointError(
            f"{path}: no file holds {listed(underived)}, which the model computes when built. "
            "Keep only its parameters on the meta device, as accelerate's init_empty_weights does."
        )
    report.missing += underived


def _changes(plan: Plan, derived: dict[str, Tensor], title: str, shown: bool) -> Iterator[_Change]:
    """Reads one layer or tensor at a time."""
    total = len(plan.jobs) + len(plan.copies)
    with tqdm(total=total, desc=title, unit="layer", disable=not shown) as bar:
        for job in plan.jobs:
            yield from _layer_changes(plan, job)
            bar.update()
        for key, stored in plan.copies.items():
            tensor = plan.checkpoint.tensor(stored)
            dtype = torch.float32 if key in plan.widened else plan.tensor(key).dtype
            yield key, tensor.to(plan.destination(plan.tensor(key)), dtype)
            bar.update()
    for key in plan.unsaved + plan.report.missing:
        old = plan.tensor(key)
        module, attribute = plan.slot(key)
        # As .to() does, this leaves plain attributes on the host.
        device = torch.device("cpu") if attribute in vars(module) else plan.destination(old)
        if key in derived:
            yield key, derived[key].to(device, old.dtype)
        elif not old.is_meta and attribute not in vars(module) and old.device != device:
            yield key, old.to(device)


def _layer_changes(plan: Plan, job: Job) -> Iterator[_Change]:
    layers = [source.load(job.device, job.dtype) for source in job.sources]
    for name, (start, end) in zip(job.targets, pairwise([0, *accumulate(job.rows)]), strict=True):
        parts = layers if len(job.targets) == 1 else [layers[0].take_rows(slice(start, end))]
        if name in plan.report.quantized:
            yield name, parts[0] if len(parts) == 1 else SplitLinear(parts)
            continue
        weights, biases = zip(*(part.dequantize() for part in parts), strict=True)
        weight = torch.cat(weights, 1).to(job.dtype)
        yield (
            f"{name}.weight",
            weight.T.contiguous() if is_transposed(plan.layers.modules[name]) else weight,
        )
        if terms := [bias for bias in biases if bias is not None]:
            yield f"{name}.bias", torch.stack([term.float() for term in terms]).sum(0).to(job.dtype)


def _apply(plan: Plan, name: str, new: nn.Module | Tensor, undo: ExitStack | None) -> None:
    if isinstance(new, nn.Module):
        if undo:
            undo.callback(plan.layers.swap, name, plan.layers.modules[name])
        plan.layers.swap(name, new)
        return
    old = getattr(*plan.slot(name), None)
    if old is None or isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old is not None and old.requires_grad)
    for key in plan.ties.get(name, [name]):
        module, attribute = plan.slot(key)
        if undo:
            undo.callback(setattr, module, attribute, getattr(module, attribute, None))
        setattr(module, attribute, new)
