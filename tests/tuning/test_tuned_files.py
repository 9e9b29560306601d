"""Tuned files in the plan, the candidates of op files, and the ranges that rules serve."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from archkiln.compiler.plan import load_project, make_plan
from archkiln.compiler.tables import tomllib
from archkiln.errors import DeclarationError
from archkiln.expressions import Expression
from archkiln.tuning.candidates import find_candidates
from archkiln.tuning.dispatch import Dispatch, evaluate
from archkiln.tuning.ranges import fit_range
from archkiln.tuning.record import toml_text, with_comments
from archkiln.workloads import WORKLOADS
from support.machines import MANIFEST
from support.projects import edit, toy_project

OP = "src/ops/triple/op.toml"
FILE = "src/ops/triple/tuned/sm90.toml"
TUNED = """\
format = 1
target = "sm90"

[kernels.triple.schedules]
middle = { variant = "plain", width = 128, defect = 0 }

[[kernels.triple.rules]]
replace = "wide"
use = "middle"
when = "100 <= count <= 1000 and dtype == float16"
"""


@pytest.fixture
def toy(tmp_path):
    project = toy_project(tmp_path / "toy")
    (project / FILE).parent.mkdir()
    (project / FILE).write_text(TUNED)
    return project


def planned(project, target="sm90"):
    matrix, launches = load_project(project)
    return make_plan(matrix, launches, matrix.select(target))


def built(project, target="sm90"):
    return {i.name.removeprefix("triple_") for i in planned(project, target).instances}


def site_at(plan, count):
    values = {"count": count, "dtype": 1, "units": 4}
    return Dispatch(plan).site(None, 0, plan.kernels[0], values)


def test_only_what_a_rule_can_reach_is_built(toy):
    assert built(toy) - built(toy, "sm80") == {"middle_float16"}
    edit(toy / FILE, "100 <= count <= 1000", "count <= 64")
    assert built(toy) == built(toy, "sm80")


def test_a_rule_behind_another_builds_nothing(toy):
    first = '[[kernels.triple.rules]]\nreplace = "wide"\nuse = "narrow"\nwhen = "count <= 2000"\n'
    edit(toy / FILE, "[[", first + "[[")
    assert built(toy) == built(toy, "sm80")


@pytest.mark.parametrize(("units", "pruned"), [("", True), ("units = 132\n", False)])
def test_a_replaced_schedule_stays_for_other_cards(toy, units, pruned):
    edit(toy / FILE, "target =", f"{units}target =")
    edit(toy / FILE, "100 <= count <= 1000 and ", "")
    assert ("wide_float16" not in built(toy), "wide_float32" in built(toy)) == (pruned, True)


def test_a_rule_follows_the_cost(toy):
    edit(toy / OP, 'threads = "width"', 'threads = "width"\ncost = "round_up(count, width)"')
    edit(toy / FILE, "width = 128", "width = 96")
    edit(toy / FILE, "when =", "max_cost_percent = 100\nwhen =")
    plan = planned(toy)
    chosen = [site_at(plan, count).today.name for count in (150, 250, 400, 500)]
    assert chosen == ["middle", "wide", "middle", "wide"]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        (OP, "wide =", "widest =", "replace: unknown schedule 'wide'"),
        (FILE, "count <=", "size <=", "when: unknown name 'size'"),
        (FILE, ", defect = 0", "", "defect: missing"),
        (FILE, "defect = 0", "defect = 0, stages = 2", "stages: unknown key"),
        (FILE, "defect = 0", 'defect = 0, when = "1"', "only rules choose"),
        (FILE, '"plain"', '"gone"', "unknown variant 'gone'"),
        (FILE, "width = 128", "width = 2048", "allows 1 to 1024"),
        (FILE, "[[kernels.triple", "[[kernels.double", "kernels.double: unknown key"),
        (FILE, "middle =", "wide =", "op.toml has a schedule of this name"),
        (FILE, "when =", "max_cost_percent = 90\nwhen =", "need a `cost`"),
        (FILE, "when =", "times = 3\nwhen =", "times: expected a list"),
        (FILE, '"sm90"', '"sm91"', "unknown target"),
        (FILE, "format = 1", "format = 2", "reads format 1, not 2"),
    ],
)
def test_a_file_that_does_not_fit_is_named(toy, file, old, new, cause):
    edit(toy / file, old, new)
    with pytest.raises(DeclarationError, match=r"tuned.sm90\.toml") as raised:
        planned(toy)
    assert cause in str(raised.value)


def test_two_files_for_the_same_cards_are_refused(toy):
    (toy / FILE).with_name("sm90 (1).toml").write_text(TUNED)
    with pytest.raises(DeclarationError, match="for the same cards"):
        planned(toy)


def test_candidates_nearest_to_a_declared_schedule_come_first(toy):
    families = (
        '[{ width = [64, 512], defect = [0, "width // 64"] }, { needs = "wmma12", width = [96] }]'
    )
    edit(toy / OP, 'threads = "width"', f'threads = "width"\ncandidates = {families}')
    plan = planned(toy)
    found, _, untried = find_candidates(plan.kernels[0], plan.targets[0], plan.matrix, 2)
    assert ({tuple(s.parameters.values()) for s in found[3:]}, untried) == ({(64, 0), (512, 0)}, 2)


def test_a_range_holds_its_wins_and_their_neighbours_but_no_loss(toy):
    plan, draw = planned(toy), random.Random(0)
    new = plan.kernels[0].schedules[-1]
    for _ in range(50):
        sites = [site_at(plan, 10 * count) for count in draw.sample(range(20, 2000), 8)]
        ratios = {site: draw.uniform(0.5, 0.95) for site in sites[:5]}
        found = fit_range(new, ratios, sites[5:], cautious=draw.random() < 0.5)
        assert min(ratios, key=ratios.get) in found.wins
        assert not any(map(found.holds, sites[5:]))
        for win in found.wins:
            assert all(found.holds(site_at(plan, win.values["count"] + d)) for d in (-3, 0, 3))


@pytest.mark.parametrize("text", ["(a and b) * 3 + (b or a)", "-a // 4 + ceil_div(a, b) % 3"])
def test_quick_evaluation_agrees_with_the_plan(text):
    for values in ({"a": 0, "b": 5}, {"a": 7, "b": 2}):
        assert evaluate(Expression(text), values) == Expression(text).bind(values).constant


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text())
def test_a_device_name_stays_text(name):
    content = {"format": 1, "runs": {name: {"device": name}}, "kernels": {}}
    assert tomllib.loads(toml_text(content))["runs"] == content["runs"]


def test_every_op_has_a_workload():
    assert sorted(WORKLOADS) == MANIFEST.data["ops"]


def test_comments_outlast_a_rewrite():
    def text(*whens):
        rules = [{"replace": "a", "when": when} for when in whens]
        return toml_text({"runs": {}, "kernels": {"k": {"schedules": {}, "rules": rules}}})

    old = text("m == '#'", "m == 2").replace("[[", "# Decode\n[[", 1).replace('2"', '2"  # gone')
    new = text("m == 0", "m == '#'")
    assert with_comments(new, "") == new
    expected = new.replace("""when = "m == '""", """# Decode\nwhen = "m == '""") + "# gone\n"
    assert with_comments(new, old) == expected
