"""Races every candidate at the given shapes, then confirms ranges on shapes that were not given."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from statistics import fmean, geometric_mean
from time import monotonic

from tqdm import tqdm

from archkiln.compiler.model import Schedule
from archkiln.errors import ArchkilnError
from archkiln.isolation import WorkerError
from archkiln.tuning.dispatch import Site, evaluate
from archkiln.tuning.races import HOPELESS, Races, Timing
from archkiln.tuning.ranges import MARGIN, Range, fit_range
from archkiln.tuning.workload import Shape, Trial, Workload

_MIN_GAIN = 0.03  # at the given shapes
_MIN_HELD_OUT_GAIN = 0.02
_LOSS = 1.01
_AS_GOOD = 1.03  # as the best candidate. Within this, code that is already built is preferred.
_MAX_COST_PERCENT = 160  # what the variant's `cost` puts beyond this is not timed
_NEARBY = 3  # times, in each size. What was hopeless at two such shapes is not timed.
_SEARCH_SHARE = 0.55  # of a time limit
_ROUNDS = 3
_ATTEMPTS = 6  # at one win with one candidate, each with a smaller range
_BOLD_ATTEMPTS = 2
_DRAWS = 40  # for each held-out shape that is wanted
_AT_AN_EDGE = 0.3


@dataclass(frozen=True)
class Finding:
    range: Range
    timings: dict[Site, Timing]  # those of its wins first

    @property
    def ratio(self) -> float:
        return geometric_mean(timing.ratio for timing in self.timings.values())


class Search:
    def __init__(
        self,
        races: Races,
        workload: Workload,
        candidates: dict[str, list[Schedule]],
        held_out: int,
        max_new: int,
    ) -> None:
        self._races, self._workload, self._candidates = races, workload, candidates
        self._held_out, self._max_new = held_out, max_new
        options = [tuple(named.items()) for named in workload.options]
        self._cases = [(dtype, named) for named, dtype in product(options, workload.dtypes)]
        self._random = random.Random(0)
        self._losses: dict[tuple[str, str], list[Site]] = {}  # by kernel and candidate
        self._attempts = Counter[tuple[Site, str]]()
        self._new: set[tuple[str, str]] = set()
        self._fitted: dict[tuple[object, ...], Range | None] = {}
        self.screened: dict[Site, dict[str, Timing]] = {}
        self.cut_short = False

    def run(self, seconds: float) -> list[Finding]:
        entrants = self._entrants()
        self._races.build(
            (site, schedule) for site, some in entrants.items() for schedule in (site.today, *some)
        )
        deadline = monotonic() + seconds
        self._screen(entrants, monotonic() + _SEARCH_SHARE * seconds)
        open_sites = [site for site in self.screened if self._contenders(site)]
        self._races.build(
            (other, schedule)
            for site in open_sites
            for case in self._cases
            for other in self._sites_or_none(Trial(site.trial.shape, *case))
            if other.kernel is site.kernel
            for schedule in (other.today, *self._contenders(site))
        )
        findings = []
        total = len(open_sites)
        with tqdm(desc="confirming", total=total, mininterval=1) as progress:
            while proposal := self._propose(open_sites):
                if monotonic() > deadline:
                    self.cut_short = True
                    break
                if finding := self._confirm(proposal):
                    findings.append(finding)
                    if not self._is_built(proposal.wins[0], proposal.new):
                        self._new.add((proposal.wins[0].kernel.name, proposal.new.name))
                    open_sites = [site for site in open_sites if site not in proposal.wins]
                open_sites = [site for site in open_sites if self._contenders(site)]
                progress.update(total - len(open_sites) - progress.n)
        # Where two ranges overlap either beats today's choice, so the better one goes first.
        kept = (
            f for f in findings if not self._races.is_discarded(f.range.wins[0].kernel, f.range.new)
        )
        return sorted(kept, key=lambda finding: finding.ratio)

    def unconfirmed(self, findings: Sequence[Finding]) -> Iterator[tuple[Site, str, Timing]]:
        """The best candidate at each shape where one seemed to win, and that got no rule."""
        for site, timings in self.screened.items():
            name, best = min(timings.items(), key=lambda item: item[1].ratio)
            if best.ratio < 1 - _MIN_GAIN and not any(f.range.holds(site) for f in findings):
                yield site, name, best

    def _entrants(self) -> dict[Site, list[Schedule]]:
        entrants = {}
        for shape in self._workload.shapes:
            trial = Trial(tuple(shape), *self._cases[0])
            try:
                sites = self._races.sites(trial)
            except WorkerError as error:
                raise ArchkilnError(f"cannot tune at {trial}: {error}") from None
            for site in sites:
                entrants[site] = [
                    schedule
                    for schedule in self._candidates[site.kernel.name]
                    if schedule.name != site.today.name
                    and evaluate(schedule.can, site.values)
                    and not (
                        schedule.variant == site.chosen.variant
                        and site.cost_percent(schedule) > _MAX_COST_PERCENT
                    )
                ]
        return {site: schedules for site, schedules in entrants.items() if schedules}

    def _screen(self, entrants: dict[Site, list[Schedule]], deadline: float) -> None:
        """In a random order, so that a search that is cut short has still seen every kind."""
        order = self._random.sample(list(entrants), len(entrants))
        with tqdm(desc="timing", total=sum(map(len, entrants.values())), mininterval=1) as progress:
            for site in order:
                if monotonic() > deadline:
                    self.cut_short = True
                    break
                nearby = self._nearby(site)
                for schedule in entrants[site]:
                    known = [near[schedule.name] for near in nearby if schedule.name in near][:2]
                    lost = len(known) == 2 and all(timing.ratio > HOPELESS for timing in known)
                    if not lost and (timing := self._races.race(site, schedule, 1)):
                        self.screened.setdefault(site, {})[schedule.name] = timing
                        lost = timing.ratio > _LOSS
                    if lost:
                        self._losses.setdefault((site.kernel.name, schedule.name), []).append(site)
                    progress.update()
        self.screened = {site: self.screened[site] for site in entrants if site in self.screened}

    def _nearby(self, site: Site) -> list[dict[str, Timing]]:
        """The timings of the kernel's similar calls, the most similar first."""

        def distance(other: Site) -> float:
            pairs = zip(site.sizes.values(), other.sizes.values(), strict=True)
            return max((max(pair) / max(1, min(pair)) for pair in pairs), default=1)

        others = (other for other in self.screened if other.kernel is site.kernel)
        return [self.screened[o] for o in sorted(others, key=distance) if distance(o) <= _NEARBY]

    def _is_built(self, site: Site, schedule: Schedule) -> bool:
        known = any(schedule is other for other in site.kernel.schedules)
        return known or (site.kernel.name, schedule.name) in self._new

    def _contenders(self, site: Site) -> list[Schedule]:
        """Those that may still win here, and are about as good as the best of them."""
        timings = self.screened[site]
        winners = [
            schedule
            for schedule in self._candidates[site.kernel.name]
            if schedule.name in timings
            and timings[schedule.name].ratio < 1 - _MIN_GAIN
            and self._attempts[site, schedule.name] < _ATTEMPTS
            and (self._is_built(site, schedule) or len(self._new) < self._max_new)
            and not self._races.is_discarded(site.kernel, schedule)
        ]
        tried = sum(self._attempts[site, name] for name in timings)
        best = min((timings[schedule.name].ratio for schedule in winners), default=1)
        close = [s for s in winners if timings[s.name].ratio <= _AS_GOOD * best]
        if tried >= 2 * _ATTEMPTS:
            return []
        return [schedule for schedule in close if self._is_built(site, schedule)] or close

    def _propose(self, sites: Sequence[Site]) -> Range | None:
        groups: dict[tuple[str, str, str], tuple[Schedule, dict[Site, float]]] = {}
        for site in sites:
            for new in self._contenders(site):
                key = (site.kernel.name, new.name, site.chosen.name)
                groups.setdefault(key, (new, {}))[1][site] = self.screened[site][new.name].ratio
        scored = []
        for key, (new, ratios) in groups.items():
            losses = self._losses.get(key[:2], [])
            cautious = any(self._attempts[site, new.name] >= _BOLD_ATTEMPTS for site in ratios)
            if (state := (*key, len(losses), cautious, *ratios)) not in self._fitted:
                self._fitted[state] = fit_range(new, ratios, losses, cautious)
            if found := self._fitted[state]:
                scored.append((-sum(math.log(ratios[win]) for win in found.wins), found))
        return max(scored, key=lambda pair: pair[0])[1] if scored else None

    def _confirm(self, found: Range) -> Finding | None:
        """The wins are timed again too, since the best of many noisy times flatters."""
        name, timings = found.new.name, dict[Site, Timing]()
        self._attempts.update((win, name) for win in found.wins)
        for site in self._calls_within(found):
            timing = self._races.race(site, found.new, _ROUNDS)
            if timing is None or timing.ratio > max(_LOSS, 1 + timing.noise):
                self._losses.setdefault((site.kernel.name, name), []).append(site)
                if site in found.wins:
                    self._attempts[site, name] = _ATTEMPTS
                return None
            timings[site] = timing
        unseen = [timing for site, timing in timings.items() if site not in found.wins]
        if len(unseen) >= self._held_out and all(
            1 - geometric_mean(t.ratio for t in some) > max(least, 2 * fmean(t.noise for t in some))
            for some, least in (
                ([timings[win] for win in found.wins], _MIN_GAIN),
                (unseen, _MIN_HELD_OUT_GAIN),
            )
        ):
            return Finding(
                found, dict(sorted(timings.items(), key=lambda t: t[0] not in found.wins))
            )
        for win in found.wins:
            self._attempts[win, name] = _ATTEMPTS
        return None

    def _calls_within(self, found: Range) -> Iterator[Site]:
        """Held-out calls, through every type and option in turn, and then the wins."""
        seen = set(map(tuple, self._workload.shapes))
        wanted = self._held_out + len(found.wins) // 2
        cases = cycle(reversed(self._cases))
        case = next(cases)
        for draw in range(1, _DRAWS * wanted):
            if (shape := self._shape_near(found.wins)) not in seen:
                sites = self._sites_or_none(Trial(shape, *case))
                same = (s for s in sites if s.kernel is found.wins[0].kernel and found.holds(s))
                if site := next(same, None):
                    yield site
                    seen.add(shape)
                    case, wanted = next(cases), wanted - 1
                    if not wanted:
                        break
            if draw % _DRAWS == 0:
                case = next(cases)  # this one may lie outside the range altogether
        yield from found.wins

    def _shape_near(self, wins: Sequence[Site]) -> Shape:
        shape, model = [], self._random.choice(wins).trial.shape
        for axis, step in enumerate(self._workload.axes.values()):
            sizes = [win.trial.shape[axis] for win in wins]
            low, high = min(sizes) / MARGIN, max(sizes) * MARGIN
            # Past 0 and 1, so that some fall on the edges, where a range is most often wrong.
            place = min(1, max(0, self._random.uniform(-_AT_AN_EDGE / 2, 1 + _AT_AN_EDGE / 2)))
            steps = round(low * (high / low) ** place / (step or 1))
            steps = max(math.ceil(low / (step or 1)), min(steps, int(high / (step or 1))))
            shape.append(steps * step or model[axis])
        return tuple(shape)

    def _sites_or_none(self, trial: Trial) -> list[Site]:
        try:
            return self._races.sites(trial)
        except WorkerError as error:
            if error.kind != "refused":
                raise ArchkilnError(f"cannot tune at {trial}: {error}") from None
            return []
