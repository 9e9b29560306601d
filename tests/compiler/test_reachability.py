"""The plan prunes only what no call reaches, and finds the calls that nothing serves."""

import itertools
import random

import pytest

from archkiln.compiler.cases import find_case, may_hold
from archkiln.compiler.plan import load_project
from archkiln.expressions import Expression
from archkiln.tuning.dispatch import evaluate
from support.projects import edit, run_json

OP = "src/ops/triple/op.toml"
ARGUMENTS = 'm = "size"\nn = "size"\noffset = "integer"\nslope = "float"\ncount = "size"'
SQUARISH = "m * n < 2**24 and n <= 2 * m and m <= 2 * n"
TERMS = ["{} + {}", "{} - {}", "{} * {}", "{} // {}", "{} % {}", "min({}, {})", "max({}, {})"]
TERMS += [
    "ceil_div({}, {})",
    "round_up({}, {})",
    "{} if {} < {} else 2",
    "-{}",
    "{} % 4",
    "{} > {}",
]


def planned(project, capsys, *whens):
    """The plan of gfx1030, with a schedule s0, s1, ... for each condition."""
    edit(project / OP, 'count = "size"', ARGUMENTS)
    text = (project / OP).read_text().partition("narrow =")[0]
    for index, when in enumerate(whens):
        text += f's{index} = {{ variant = "plain", when = "{when}", width = 32, defect = 0 }}\n'
    (project / OP).write_text(text)
    result = run_json(capsys, "plan", "--project", project, "--targets", "gfx1030")[1]
    return result.get("error") or result["ops"]["triple"]["gfx1030"]


@pytest.mark.parametrize(
    ("first", "second", "reached"),
    [
        ("m * n < 65536", SQUARISH, True),
        ("m != n", "m > 5000", True),
        ("m < 2 or n < 2", "m * n == 10007 * 10009", True),
        ("m < 1000", "(m - 3000) * (m - 3002) < 0", True),
        ("offset >= 0", "m > 0", True),
        ("slope <= 0 or slope >= 1", "m > 0", True),
        ("slope < 1 or slope >= 1", "m > 0", True),  # NaN
        ("m % 3 != 2 or m % 5 != 3", "m % 7 == 4", True),
        ("m * n < 2**25", SQUARISH, False),
        ("n <= 2 * m", "2 * m > n", False),
        ("m % 8 == 0", "m % 16 == 0 and m * n > 99", False),
        ("slope < 1", "slope < 1 and m > 9", False),
    ],
)
def test_a_schedule_is_pruned_only_if_unreachable(project, capsys, first, second, reached):
    plan = planned(project, capsys, first, second, "1")
    assert plan["pruned"].get("triple_s1_float32") == (None if reached else "always behind s0")


@pytest.mark.parametrize(
    "whens",
    [
        ["m * n < 65536", f"not ({SQUARISH})"],
        ["m < n", "m > n", "m < 777"],
        ["m + n != 12345 or m < 3 * n"],
        ["ceil_div(m, 128) * n < units", "n > 100 or m > 1000 * n"],
        ["n // (m // 128) > 3"],
        ["offset > -5"],
        ["slope <= 0", "slope >= 1"],
    ],
)
def test_a_gap_is_reported_with_a_call_that_falls_into_it(project, capsys, whens):
    error = planned(project, capsys, *whens)
    named = error.partition("no schedule serves dtype=float32, ")[2].partition(" on gfx1030")[0]
    call = {name: float(value) for name, value in (pair.split("=") for pair in named.split(", "))}
    assert [evaluate(Expression(when), call) for when in whens] == [0] * len(whens)


def test_a_gap_that_a_rule_on_another_size_closes_is_none(project, capsys):
    edit(project / OP, '"count must be even"', '"fits" = "m <= n and n <= 64"\n"even"')
    assert planned(project, capsys, "m <= 64")["built"] == ["triple_s0_float32"]


def test_a_cheaper_sibling_is_reached_past_another_variant(project, capsys):
    text = (project / OP).read_text()
    variant = text[text.index("[kernels.triple.variants") : text.index("[kernels.triple.schedules")]
    edit(project / OP, variant, f'{variant}cost = "width"\n{variant.replace("plain", "other")}')
    edit(project / OP, 'wide = { variant = "plain"', 'wide = { variant = "other"')
    with (project / OP).open("a") as file:
        file.write('cheap = { variant = "plain", width = 16, defect = 0 }\n')
    plans = run_json(capsys, "plan", "--project", project, "--targets", "sm80")[1]["ops"]["triple"]
    assert plans["sm80"]["pruned"] == {}


def test_the_search_agrees_with_trying_every_value():
    draw, outcomes = random.Random(0), set()
    domains = {"a": range(-3, 6), "b": range(12), "c": (1, 4, 6)}
    cases = [dict(zip(domains, c, strict=True)) for c in itertools.product(*domains.values())]

    def term(depth):
        if depth == 0 or draw.random() < 0.3:
            return draw.choice(["a", "b", "c", str(draw.randint(1, 9))])
        return f"({draw.choice(TERMS).format(*(term(depth - 1) for _ in range(3)))})"

    def test():
        return f"{term(2)} {draw.choice(['<', '<=', '==', '!=', '>', '>='])} {term(1)}"

    for _ in range(300):
        condition = Expression(f"{test()} and ({test()} or {test()}) and not ({test()})")
        try:
            exists = any([evaluate(condition, case) for case in cases])  # noqa: C419
        except ZeroDivisionError:
            continue
        found = find_case(domains, condition)
        assert (may_hold(domains, condition), found is not None) == (exists, exists), condition.text
        assert found is None or all(value in domains[name] for name, value in found.items())
        outcomes.add(exists)
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        (["float8_e4m3fn", "float8_e5m2"], [1, 1]),
        (["e4m3", "e5m2", "bf16", "int32", "int8"], [1, 1, 2, 4, 1]),
        (["float16", "float32"], [2, 4]),
    ],
)
def test_bytes_of_goes_by_the_type_and_not_by_its_place(project, words, sizes):
    call = f"""
[calls.sized]
doc = ""
args = {{ kind = {words} }}
let = {{ alias = "kind if count else {words[1]}" }}
queries = {{ direct = "bytes_of(kind)", aliased = "bytes_of(alias)" }}
steps = [{{ kernel = "triple" }}]
[kernels.triple]"""
    edit(project / OP, "\n[kernels.triple]", call)
    launch = load_project(project)[1]["sized"]
    codes = next(a for a in launch.arguments if a.name == "kind").values.values()
    direct, aliased = (Expression(query.text) for query in launch.queries.values())
    assert [direct.bind({"kind": code}).constant for code in codes] == sizes
    assert [aliased.bind({"kind": code, "count": 1}).constant for code in codes] == sizes
    assert aliased.bind({"count": 0}).constant == sizes[1]


@pytest.mark.parametrize("word", ["relu", "int4", "float4_e2m1fn"])
def test_bytes_of_refuses_what_has_no_size_in_bytes(project, capsys, word):
    edit(project / OP, 'count = "size"', f'count = "size"\nkind = ["e4m3", "{word}"]')
    edit(project / OP, "count % 2", "count % bytes_of(kind)")
    assert f"size of '{word}'" in run_json(capsys, "plan", "--project", project)[1]["error"]
