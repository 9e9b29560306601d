"""A linear layer whose columns are held by several layers."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from archkiln.nn.quantized_linear import accepted


class SplitLinear(nn.Module):
    """Each of `linears` takes the next run of input channels, and their results are added.

    Nunchaku quantizes the two halves of a Flux single block's proj_out apart.
    """

    def __init__(self, linears: Iterable[Any]) -> None:
        super().__init__()
        parts = list(linears)
        self.widths = [part.in_features for part in parts]
        self.in_features, self.out_features = sum(self.widths), parts[0].out_features
        self.linears = nn.ModuleList(parts)

    def forward(self, x: Tensor | None = None, *, input: Tensor | None = None) -> Tensor:
        runs = accepted(self, input if x is None else x).split_with_sizes(self.widths, -1)
        first, *rest = (linear(run) for linear, run in zip(self.linears, runs, strict=True))
        total: Tensor = sum(rest, first)
        return total
