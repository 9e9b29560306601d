"""The rule language means the same in Python, after partial evaluation, and in C++."""

import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archkiln.compiler.cases import find_case
from archkiln.expressions import FUNCTIONS, Expression
from support.projects import REPOSITORY

FORMS = [
    "({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "(-{})", "({} < {})",
    "({} == {})", "({} <= {} < {})", "({} in ({}, {}))", "({} not in [{}])", "({} if {} else {})",
    "(not {})", "({} != 0 and {} > 0)", "({} != 0 or {} > 0)", "min({}, {})", "max({}, {})",
    "ceil_div({}, {})", "round_up({}, {})", "bytes_of({})",
]  # fmt: skip


def random_text(rng, depth=3):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["a", "b", "a", "b", str(rng.randrange(9)), "2**3"])
    return rng.choice(FORMS).format(*(random_text(rng, depth - 1) for _ in range(3)))


def defined_cases(seed, count):
    rng = random.Random(seed)
    while count:
        text, values = random_text(rng), {"a": rng.randint(-20, 20), "b": rng.randint(-20, 20)}
        try:
            expected = int(eval(text, dict(FUNCTIONS), values))
            for name in values:
                Expression(text).bind({name: values[name]})
        except ZeroDivisionError:
            continue
        count -= 1
        yield text, values, expected


def test_evaluation_agrees_with_python_in_one_step_or_two():
    for text, values, expected in defined_cases(0, 400):
        assert Expression(text).bind(values).constant == expected, text
        halfway = Expression(text).bind({"a": values["a"]})
        assert Expression(halfway.text).bind({"b": values["b"]}).constant == expected, text


def test_the_cpp_agrees_with_python(tmp_path):
    cases = list(defined_cases(1, 400))
    lines = [
        f'{{ long a = {v["a"]}, b = {v["b"]}; printf("%ld ", long({Expression(t).cpp(str)})); }}'
        for t, v, _ in cases
    ]
    prelude = '#include <cstdio>\n#include "runtime/rules.h"\nusing namespace ak::runtime;\n'
    (tmp_path / "main.cpp").write_text(prelude + "int main() {\n" + "\n".join(lines) + "}")
    subprocess.run(["c++", "-w", f"-I{REPOSITORY / 'src'}", "main.cpp"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"], text=True)
    assert list(map(int, printed.split())) == [expected for *_, expected in cases]


def test_and_and_or_give_truth_values_as_in_cpp():
    assert Expression("a and 5").bind({"a": 3}).constant == 1
    assert Expression("a or b").bind({"a": 0}).bind({"b": 7}).constant == 1


@pytest.mark.parametrize(
    "text", ["__import__('os')", "a.b", "a[0]", "lambda: 1", "9**9**9", "a / 2", "1e999", "a +"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"rule language|not an expression|unknown function"):
        Expression(text)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(
    st.integers(0, 300),
    st.integers(0, 300),
    st.sampled_from([1, 3, 16, 64]),
    st.sampled_from([1, 7]),
)
def test_the_search_finds_a_case_exactly_when_there_is_one(low, high, multiple, divisor):
    condition = Expression(
        f"k > {low} and ceil_div(k, {divisor}) <= {high} and k % {multiple} == 0"
    )
    exists = any(k % multiple == 0 for k in range(low + 1, high * divisor + 1))
    case = find_case({"k": range(2**31)}, condition)
    assert (case is not None) == exists
    assert case is None or condition.bind(case).constant
