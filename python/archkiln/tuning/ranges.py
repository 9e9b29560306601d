"""Turns wins and losses at single shapes into a range of calls."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from archkiln.compiler.model import Kernel, Schedule
from archkiln.tuning.dispatch import Site, evaluate

MARGIN = 1.5  # how far a range may reach past its wins, in each size


@dataclass(frozen=True)
class Range:
    """The calls on which `new` would replace `old`.

    Starting from what op.toml chose, and bounding the ratio of the two costs, lets a range follow
    the steps of wave quantization, which bounds on sizes cannot.
    """

    old: Schedule
    new: Schedule
    wins: tuple[Site, ...]
    bounds: dict[str, tuple[int, int]]
    max_cost_percent: int
    excluded: frozenset[tuple[str, int]] = frozenset()  # values of axes

    def holds(self, site: Site) -> bool:
        return (
            site.chosen is self.old
            and all(low <= site.values[name] <= high for name, (low, high) in self.bounds.items())
            and self.excluded.isdisjoint(site.axes.items())
            and bool(evaluate(self.new.can, site.values))
            and site.cost_percent(self.new) <= self.max_cost_percent
        )


def fit_range(
    new: Schedule, ratios: Mapping[Site, float], losses: Sequence[Site], cautious: bool = False
) -> Range | None:
    """A range around the best win and as many others as it can hold without a loss."""
    found = None
    for site in sorted(ratios, key=ratios.__getitem__):
        found = (
            _around(new, (*(found.wins if found else ()), site), ratios, losses, cautious) or found
        )
    return found


def _around(
    new: Schedule,
    wins: tuple[Site, ...],
    ratios: Mapping[Site, float],
    losses: Sequence[Site],
    cautious: bool,
) -> Range | None:
    hull = {
        name: (min(win.values[name] for win in wins), max(win.values[name] for win in wins))
        for name in wins[0].sizes
    }
    bounds = {n: (math.ceil(low / MARGIN), int(high * MARGIN)) for n, (low, high) in hull.items()}
    # The modelled cost may worsen by half of what a win had to spare.
    percent = max(int(win.cost_percent(new) / math.sqrt(ratios[win])) for win in wins)
    found = Range(wins[0].chosen, new, wins, bounds, percent)
    for loss in losses:
        if found.holds(loss):
            if (smaller := _without(found, hull, loss, cautious)) is None:
                return None
            found = smaller
    return found


def _without(
    found: Range, hull: Mapping[str, tuple[int, int]], loss: Site, cautious: bool
) -> Range | None:
    """Cut halfway to a loss: in the cost, or else in the size in which it lies furthest from the
    wins. That may be the wrong one, so a cautious cut is in all of them."""
    cuts = []
    for name, (low, high) in hull.items():
        size, (least, most) = loss.values[name], found.bounds[name]
        if size < low:
            cuts.append((low / size, name, (math.isqrt(low * size) + 1, most)))
        elif size > high:
            cuts.append((size / high, name, (least, math.isqrt(high * size))))
    dearest, percent = (
        max(w.cost_percent(found.new) for w in found.wins),
        loss.cost_percent(found.new),
    )
    if percent > dearest:
        found = replace(found, max_cost_percent=(dearest + percent - 1) // 2 or dearest)
    if not cautious:
        cuts = [] if percent > dearest else sorted(cuts)[-1:]
    if cuts or percent > dearest:
        return replace(found, bounds=found.bounds | {name: bounds for _, name, bounds in cuts})
    if unseen := loss.axes.items() - {item for win in found.wins for item in win.axes.items()}:
        return replace(found, excluded=found.excluded | unseen)
    return None


def condition(found: Range, kernel: Kernel, timed: Sequence[Site]) -> str:
    """The rule's `when`. What never varied in the timed calls is held to the value that it had."""
    terms = []
    for name, (low, high) in found.bounds.items():
        sizes = {site.values[name] for site in timed}
        terms.append(f"{low} <= {name} <= {high}" if len(sizes) > 1 else f"{name} == {min(sizes)}")
    for axis in (argument for argument in kernel.arguments if argument.values):
        codes = {site.values[axis.name] for site in timed}
        labels = [label for label, code in (axis.values or {}).items() if code in codes]
        if len(labels) < len(axis.values or {}):
            listed = f"== {labels[0]}" if len(labels) == 1 else f"in ({', '.join(labels)})"
            terms.append(f"{axis.name} {listed}")
    return " and ".join(terms) or "1"
