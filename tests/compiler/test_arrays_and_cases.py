"""Arrays, typed void pointers, and the search for cases among many arguments."""

import itertools
import random

import pytest

from archkiln.compiler.cases import find_case
from archkiln.expressions import Expression
from support.projects import edit, run_json

OP = "src/ops/triple/op.toml"
COUNT = 'count = "size"'


@pytest.mark.parametrize(
    ("old", "new", "mend"),
    [
        (COUNT, f'{COUNT}\nsteps = "strides[2]"', "mean 'stride'"),
        (COUNT, f'{COUNT}\nsteps = "stride[0]"', "unknown type 'stride[0]'"),
        (COUNT, f'{COUNT}\nsteps1 = "size"\nsteps = "stride[2]"', "'steps1' is already taken"),
        (COUNT, 'count = { type = "size", holds = "dtype" }', "is for void pointers"),
        ('out = "void*"', 'out = { type = "void*", holds = "dtpe" }', "mean 'dtype'"),
    ],
)
def test_a_bad_argument_is_explained(project, capsys, old, new, mend):
    edit(project / OP, old, new)
    status, result, _ = run_json(capsys, "plan", "--project", project)
    assert status == 2
    assert mend in result["error"]


def test_the_plan_finds_the_element_that_breaks_an_alignment(project, capsys):
    edit(project / OP, COUNT, f'{COUNT}\nsteps = "stride [ 3 ]"')
    edit(project / OP, "width = 256", 'when = "steps_alignment >= 4", width = 256')
    error = run_json(capsys, "plan", "--project", project)[1]["error"]
    assert "no schedule serves" in error
    assert "steps2=" in error


def test_the_search_agrees_with_trying_everything():
    draw, axes, outcomes = random.Random(0), dict.fromkeys("abcd", (0, 1, 2)), set()
    tests = ["a < 1", "b == 2", "c != 0", "d > a", "b + c < 3", "d == 1", "a"]
    for _ in range(200):
        first, second, third = (" and ".join(draw.sample(tests, draw.randint(1, 3))) for _ in "123")
        condition = Expression(f"{first} and not ({second}) and ({third} or d == 0)")
        cases = (dict(zip(axes, c, strict=True)) for c in itertools.product(*axes.values()))
        found = find_case(axes, condition)
        assert (found is not None) == any(condition.bind(case).constant for case in cases)
        assert found is None or condition.bind(dict.fromkeys(axes, 0) | found).constant
        outcomes.add(found is None)
    assert outcomes == {False, True}
