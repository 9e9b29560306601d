"""Runs a model on sample inputs, and keeps a sample of what each layer receives."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from archkiln.nn.padding import Padding


class _Reservoir:
    """An even sample of at most `capacity` rows, on the host. It repeats from run to run."""

    def __init__(self, capacity: int, padding: Padding) -> None:
        self.padding = padding
        self.capacity, self.generator = capacity, torch.Generator().manual_seed(0)
        self.rows: Tensor | None = None
        self.lots = torch.empty(0, device="cpu")

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        rows = self.padding.real_rows(x.detach())
        if not len(rows):
            return
        lots, chosen = self._first(torch.rand(len(rows), generator=self.generator, device="cpu"))
        rows = rows[chosen].cpu()
        self.lots, chosen = self._first(torch.cat([self.lots, lots]))
        self.rows = (rows if self.rows is None else torch.cat([self.rows, rows]))[chosen]

    def _first(self, lots: Tensor) -> tuple[Tensor, Tensor]:
        return lots.topk(min(self.capacity, len(lots)))


@torch.no_grad()
def sample_inputs(
    model: nn.Module, layers: Mapping[str, nn.Module], calibration: Any, rows: int
) -> dict[str, Tensor]:
    """Up to `rows` inputs [rows, K] for each of the layers that ran. Padding is left out."""
    with ExitStack() as undo:
        padding = Padding(model, undo)
        reservoirs = {name: _Reservoir(rows, padding) for name in layers}
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for name, layer in layers.items():
            undo.enter_context(layer.register_forward_pre_hook(reservoirs[name], with_kwargs=True))
        _run(model, calibration)
    samples = {name: kept.rows for name, kept in reservoirs.items() if kept.rows is not None}
    if not samples:
        raise ValueError("quantize: the calibration is empty, or ran none of the chosen layers")
    return samples


def _run(model: nn.Module, calibration: Any) -> None:
    if callable(calibration):
        calibration(model)
        return
    batches: Iterable[Any] = (
        [calibration] if isinstance(calibration, Tensor | Mapping) else calibration
    )
    for batch in batches:
        if isinstance(batch, str):
            raise TypeError("quantize: calibration takes the model's inputs; tokenize text first")
        if isinstance(batch, Mapping):
            model(**batch)
        else:
            model(*(batch if isinstance(batch, tuple | list) else [batch]))
