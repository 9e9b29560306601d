"""Search for argument values that make conditions true, or prove that there are none.

It splits the cases until the ranges of the names settle each condition: first by the tests that
the conditions make, and then by halving a range. The work is bounded by a count and not by a clock,
so every machine gets the same answer. A search that runs out has proved nothing.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from itertools import islice, pairwise, product
from math import inf, isqrt, lcm

from archkiln.compiler.terms import Range, Term, condition_of, parts_of, reduced, reduced_fact
from archkiln.expressions import Expression, Number, all_of

Domains = Mapping[str, Sequence[int] | None]  # a range, an axis's codes, or None for a float
Box = dict[str, Range]
Case = dict[str, Number]

# Work is counted in the parts of the conditions that are looked at.
_WORK = 60_000  # for each group of conditions that share names
_HALVING_WORK = 20_000  # the most of that which one way of meeting them may take
_FLOAT_TRIALS = 500
_ANY = (-(2**63), 2**63 - 1)
_UNDECIDED: Case = {}  # told apart from the case that needs no values by `is`


def may_hold(domains: Domains, *conditions: Expression) -> bool:
    """False only if no values make them all true."""
    return _ask(domains, conditions) is not None


def find_case(domains: Domains, *conditions: Expression) -> Case | None:
    """Values that do make them all true, if the search meets any."""
    whole = all_of(*conditions)
    # A case that divides by zero is none, unless `and`, `or` or `if` keeps it from getting there.
    divisors = [Expression(node) for node in _divisors(whole.tree)]
    return _checked(domains, whole, *divisors) or _checked(domains, whole)


def _divisors(tree: ast.expr) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), divisor):
                yield divisor
            case ast.Call(ast.Name(id="ceil_div" | "round_up"), [_, divisor]):
                yield divisor


def _checked(domains: Domains, whole: Expression, *also: Expression) -> Case | None:
    found = _ask(domains, [whole, *also])
    if found is None or found is _UNDECIDED:
        return None
    floats = sorted(name for name in whole.names if domains[name] is None)
    # The search left the floats open. They are tried at, beside and between the constants.
    constants = (Expression(n).constant for n in ast.walk(whole.tree) if isinstance(n, ast.expr))
    marks = sorted({0, *constants} - {None})
    tried = [*marks, *((a + b) / 2 for a, b in pairwise(marks)), marks[0] - 1, marks[-1] + 1]
    for values in islice(product(map(float, tried), repeat=len(floats)), _FLOAT_TRIALS):
        case = found | dict(zip(floats, values, strict=True))
        with suppress(ZeroDivisionError):
            if whole.bind(case).constant:
                return {name: case[name] for name in domains if name in whole.names}
    return None


def _ask(domains: Domains, conditions: Sequence[Expression]) -> Case | None:
    floats = frozenset(name for name, values in domains.items() if values is None)
    return _answer(tuple(_condition(c, floats) for c in conditions), tuple(domains.items()))


@lru_cache(maxsize=64)
def _condition(expression: Expression, floats: frozenset[str]) -> Term:
    return condition_of(expression.tree, floats)


@cache
def _answer(terms: Term, domains: tuple[tuple[str, Sequence[int] | None], ...]) -> Case | None:
    """Most targets and template values ask the same questions."""
    box = dict.fromkeys(_names(("and", *terms)), _ANY)
    for name, values in domains:
        if name in box and isinstance(values, range):
            box[name] = (values[0], values[-1])
        elif name in box and values:
            box[name] = (min(values), max(values))
            terms += (("or", *(("in", name, value, value) for value in values)),)
    if (settled := _settled(terms, box)) is None:
        return None
    return _joined(settled[1], (_alone(*group) for group in _groups(*settled)))


@cache
def _alone(terms: Term, ranges: Term) -> Case | None:
    return _Search().run(terms, ranges, _WORK)


class _Search:
    def __init__(self) -> None:
        self._work = 0
        self._answers: dict[Term, Case | None] = {}

    def run(self, terms: Term, ranges: Term, until: int) -> Case | None:
        """For settled conditions. It gives up when all the work so far reaches `until`."""
        if (terms, ranges) not in self._answers:
            if _open_test(terms) is None:
                until = min(until, self._work + _HALVING_WORK)
                # Halving a wide range never ends in a proof about remainders.
                periodic = tuple(term for term in terms if all(_periods([term]).values()))
                if 0 < len(periodic) < len(terms) and self.run(periodic, ranges, until) is None:
                    return None
            self._answers[terms, ranges] = self._depth_first(terms, dict(ranges), until)
        return self._answers[terms, ranges]

    def _depth_first(self, terms: Term, box: Box, until: int) -> Case | None:
        waiting, verdict = _branches(terms, box)[::-1], None
        while waiting:
            if self._work >= until:
                return _UNDECIDED
            terms, box = waiting.pop()
            self._work += sum(len(_parts(term)) for term in terms)
            if (settled := _settled(terms, box)) is None:
                continue
            groups = _groups(*settled)
            # Anew only for a smaller kind of problem, which bounds the depth of these calls.
            if len(groups) == 1 and (_open_test(settled[0]) or not _open_test(terms)):
                waiting += _branches(*settled)[::-1]
                continue
            found = _joined(settled[1], (self.run(*group, until) for group in groups))
            if found is _UNDECIDED:
                verdict = found
            elif found is not None:
                return found
        return verdict


def _settled(terms: Term, box: Box) -> tuple[Term, Box] | None:
    """What is left once each condition has been used on the others. None if they conflict."""
    while True:
        known: dict[Term, Range] = dict(box)
        choices = []
        for term in (part for t in terms for part in (t[1:] if t[0] == "and" else [t])):
            if term[0] != "in" or isinstance(term[1], int):
                choices.append(term)
                continue
            low, high = known.get(term[1], (-inf, inf))
            known[term[1]] = low, high = max(low, term[2]), min(high, term[3])
            if low > high:
                return None
        box = {name: known[name] for name in box}
        facts = [reduced_fact(term, known) for term in known if term not in box]
        rest = [*facts, *(reduced(choice, known)[0] for choice in choices)]
        if 0 in rest:
            return None
        before, terms = terms, tuple(dict.fromkeys(term for term in rest if term != 1))
        if terms == before:
            return terms, box


def _groups(terms: Term, box: Box) -> list[tuple[Term, Term]]:
    """Conditions that share no name. Searching them apart keeps their costs from multiplying."""
    groups: list[frozenset[str]] = []
    for names in map(_names, terms):
        touched = [group for group in groups if group & names]
        groups = [*(group for group in groups if not group & names), names.union(*touched)]
    return [
        (tuple(t for t in terms if _names(t) <= group), tuple((n, box[n]) for n in sorted(group)))
        for group in groups
    ]


def _joined(box: Box, answers: Iterator[Case | None]) -> Case | None:
    """A name that no group has may be anything in its range."""
    case: Case = {name: min(max(low, 1), high) for name, (low, high) in box.items()}
    decided = True
    for found in answers:
        if found is None:
            return None
        case, decided = case | found, decided and found is not _UNDECIDED
    return case if decided else _UNDECIDED


def _branches(terms: Term, box: Box) -> list[tuple[Term, Box]]:
    """Between them they have a case if there is any. The likeliest comes first."""
    if test := _open_test(terms):
        _, term, low, high = test
        sides = [(low, high), (high + 1, inf), (-inf, low - 1)]
        return [((*terms, ("in", term, a, b)), box) for a, b in sides if a != inf and b != -inf]
    periods = _periods(terms)
    starts = {n: max(box[n][0], min(0, box[n][1] - p)) for n, p in periods.items() if p}
    box = box | {n: (low, min(box[n][1], low + periods[n])) for n, low in starts.items()}

    def spread(name: str) -> float:
        near, far = sorted(map(abs, box[name]))
        return inf if box[name][0] < 0 <= box[name][1] else (far + 1) / (near + 1)

    name = max(periods, key=lambda name: (spread(name), box[name][1] - box[name][0]))
    return [(terms, box | {name: half}) for half in _halves(*box[name])]


def _halves(low: int, high: int) -> list[Range]:
    """Sizes matter by their ratios, so a range is cut at its geometric mean."""
    if high < 0:
        return [(-b, -a) for a, b in _halves(-high, -low)]
    if low <= 0:
        return [(1, high), (low, 0)] if high else [(0, 0), (low, -1)]
    middle = isqrt(low * high)
    return [(low, middle), (middle + 1, high)]


def _open_test(terms: Term) -> Term:
    """A test inside one of the conditions, or None. The shortest leaves the fewest ways."""
    holding = (term for term in terms if _inner_test(term))
    return _inner_test(min(holding, key=len, default=0))


@lru_cache(maxsize=2**14)
def _parts(term: Term) -> list[Term]:
    return list(parts_of(term))


@lru_cache(maxsize=2**14)
def _inner_test(term: Term) -> Term:
    tests = (part for part in _parts(term) if isinstance(part, tuple) and part[0] == "in")
    return next((test for test in tests if test != term), None)


@lru_cache(maxsize=2**14)
def _names(term: Term) -> frozenset[str]:
    return frozenset(part for part in _parts(term) if isinstance(part, str))


def _periods(terms: Term) -> dict[str, int]:
    """For each name, a step that changes none of the conditions, or 0."""
    periods: dict[str, int] = {}

    def visit(term: Term, modulus: int) -> None:
        match term:
            case str():
                periods[term] = lcm(periods.get(term, 1), modulus)
            case ("%", dividend, int() as divisor):
                visit(dividend, abs(divisor))
            case ("//", dividend, int() as divisor):
                visit(dividend, modulus * abs(divisor))
            case (operator, a, b):
                for part in (a, b):
                    visit(part, modulus if operator in ("+", "-", "*") else 0)

    for _, term, _, _ in terms:
        visit(term, 0)
    return periods
