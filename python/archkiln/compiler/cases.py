"""Search for argument values that make a condition true.

Conditions in op files are thresholds and multiples, so trying the values on both sides of each
one settles them. Axes are tried in full.
"""

import ast
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache

from archkiln.expressions import Expression, all_of

_SEARCHED = range(2**41)

Case = dict[str, int]


def find_case(condition: Expression, axes: Mapping[str, Sequence[int]]) -> Case | None:
    settled: dict[str, Case | None] = {}

    def search(rest: Expression) -> Case | None:
        if rest.constant is not None:
            return {} if rest.constant else None
        case: Case = {}
        for part in _independent_parts(rest):
            if part.text not in settled:
                settled[part.text] = try_values(part)
            if (found := settled[part.text]) is None:
                return None
            case |= found
        return case

    def try_values(part: Expression) -> Case | None:
        name = min(part.names, key=lambda candidate: (candidate not in axes, candidate))
        for value in axes.get(name) or _edges(part, name):
            try:
                found = search(part.bind({name: value}))
            except ZeroDivisionError:
                continue
            if found is not None:
                return {name: value, **found}
        return None

    return search(_without_repeats(condition))


def _without_repeats(condition: Expression) -> Expression:
    """A comparison that the whole requires is true wherever else it appears.

    "B and not A" then keeps only what two schedules do not have in common.
    """
    terms = _terms(condition.tree)
    required = {ast.dump(term) for term in terms if isinstance(term, ast.Compare)}

    def simplify(node: ast.expr) -> ast.expr:
        match node:
            case ast.BoolOp(logic, parts):
                return ast.BoolOp(logic, [simplify(part) for part in parts])
            case ast.UnaryOp(ast.Not() as negation, operand):
                return ast.UnaryOp(negation, simplify(operand))
        return ast.Constant(True) if ast.dump(node) in required else node

    return all_of(*(Expression(t if isinstance(t, ast.Compare) else simplify(t)) for t in terms))


def _independent_parts(condition: Expression) -> list[Expression]:
    """Conditions that share no name. Searching them apart keeps their costs from multiplying."""
    groups: list[tuple[frozenset[str], list[ast.expr]]] = []
    for term in _terms(condition.tree):
        names, terms = Expression(term).names, list[ast.expr]()
        for group in [group for group in groups if group[0] & names]:
            groups.remove(group)
            names, terms = names | group[0], terms + group[1]
        groups.append((names, [*terms, term]))
    return [Expression(ast.BoolOp(ast.And(), t) if len(t) > 1 else t[0]) for _, t in groups]


def _terms(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And):
        return [term for value in node.values for term in _terms(value)]
    return [node]


def _edges(condition: Expression, name: str) -> list[int]:
    edges, moduli = {1}, {1}
    for node in ast.walk(condition.tree):
        match node:
            case ast.BinOp(left, ast.Mod(), ast.Constant(value=int() as modulus)) if modulus > 0:
                if name in Expression(left).names:
                    moduli.add(modulus)
            case ast.Compare(left, _, [right]) if Expression(node).names == {name}:
                edges.add(_crossing(ast.unparse(ast.BinOp(left, ast.Sub(), right)), name))
    near = {edge // m * m + step * m for edge in edges for m in moduli for step in (-1, 0, 1)}
    return sorted(value for value in near | {2**20, 2**30} if value >= 0)


@cache
def _crossing(text: str, name: str) -> int:
    """The first value at which a difference changes sign, taking it to be monotonic."""
    difference = Expression(text)

    def sign(value: int) -> int:
        try:
            gap = difference.bind({name: value}).constant
        except ZeroDivisionError:
            return 0
        return int(gap > 0) - int(gap < 0)

    first = sign(1)
    return bisect_left(_SEARCHED, True, lo=1, key=lambda value: sign(value) != first)
