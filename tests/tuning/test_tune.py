"""The whole command on the emulator, with clocks that the tests choose."""

import json
import os
import signal
import sys
import zipfile
from functools import partial

import pytest

from archkiln.compiler.tables import Table
from archkiln.errors import ArchkilnError
from archkiln.expressions import Expression
from archkiln.tuning.search import Search
from archkiln.tuning.session import Session, Settings
from support import tuning as clocks
from support.commands import archkiln, run
from support.projects import edit, run_json

pytestmark = pytest.mark.xdist_group("tuning")

OP = "src/ops/leaky_relu/op.toml"
TUNED = "src/ops/leaky_relu/tuned/gfx1201-32.toml"
LAUNCHED = """
import json, torch, archkiln as ak
from tunable import ops, reference
blocks = []
for units, count in json.loads("%s"):
    x = torch.randn(count).half()
    with ak.emulator.device("gfx1201", units=units, package="tunable") as gpu:
        assert torch.equal(ops.leaky_relu(x, 0.5), reference.leaky_relu(x, 0.5))
    blocks.append(gpu.launches[0].block[0])
print(blocks)
"""


def tune(project, clock, shapes="200 400", **settings):
    settings = Settings((shapes,), **{"held_out": 3, "emulate": "gfx1201"} | settings, clock=clock)
    return Session(project, "leaky_relu", settings).tune()


def rules_in(path):
    return Table.read(path).items["kernels"]["leaky_relu"]["rules"]


def sources(project):
    return {path: path.read_bytes() for path in (project / "src").rglob("*") if path.is_file()}


def rebuilt(project, site, calls):
    """The width of the block that each call launches, and the instances that were built."""
    built = archkiln("build", "--targets", "gfx1201", cwd=project)
    assert "error" not in built, built["error"]
    zipfile.ZipFile(project / built["wheel"]).extractall(site)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    widths = json.loads(run(sys.executable, "-c", LAUNCHED % json.dumps(calls), PYTHONPATH=path))
    manifest = json.loads((site / "tunable/images/manifest.json").read_bytes())
    return widths, {instance["schedule"] for instance in manifest["instances"]}


def test_a_win_serves_the_shapes_around_it_on_that_card_alone(project, tmp_path):
    # 600 wins, and the range around it would reach 900, where only held-out shapes can show a loss.
    result = tune(project, clocks.narrow_wins_when_small, "300 600", held_out=8)
    content, (rule,) = Table.read(project / TUNED).items, rules_in(project / TUNED)
    record = content["runs"][rule["run"]]
    assert (result["written"], content["format"], content["units"]) == (True, 1, 32)
    assert ("emulated" in record["device"], "clang" in record["toolchain"]) == (True, True)
    assert record["commit"]
    assert len(set(rule["images"].values())) == 3
    assert sum("held_out" in time for time in rule["times"]) >= 8
    assert {(time["before"], time["after"]) for time in rule["times"]} == {(10, 7)}

    calls = [[32, 150], [32, 222], [32, 451], [32, 620], [32, 850], [32, 5000], [48, 451]]
    widths, schedules = rebuilt(project, tmp_path, calls)
    assert widths == [128, 64, 64, 64, 128, 256, 128]
    assert schedules == {"small", "large", rule["use"]}


def test_the_next_build_prunes_a_schedule_that_wins_nowhere(project, tmp_path):
    tune(project, clocks.narrow_always_wins, "1 3000", every_card=True)
    widths, schedules = rebuilt(project, tmp_path, [[32, 1], [48, 4096], [32, 4097]])
    assert (widths, "small" in schedules) == ([64, 64, 256], False)


def test_tuning_again_changes_only_what_it_beats(project):
    tune(project, clocks.narrow_always_wins)
    first = sources(project)
    assert not tune(project, clocks.narrow_always_wins)["written"]
    assert sources(project) == first

    tune(project, clocks.narrow_always_wins, "2000")
    assert len(rules_in(project / TUNED)) == 2
    tune(project, clocks.wide_wins_again)
    rules = rules_in(project / TUNED)
    serving = [
        next(r["use"] for r in rules if Expression(r["when"]).bind({"count": count}).constant)
        for count in (300, 2000)
    ]
    assert (len(rules), serving[0], serving[1].startswith("small_t")) == (2, "small", True)


def test_a_change_within_the_noise_is_not_written(project):
    before = sources(project)
    result = tune(project, clocks.narrow_wins_within_the_noise, "100 200 300 400")
    assert result["kernels"]["leaky_relu"]["unconfirmed"]
    assert sources(project) == before


def test_each_faulty_candidate_is_discarded_with_its_reason(project):
    families = "defect = [0, 1, 2, 3, 4, 5] }, { width = [48, 2048], per_thread = [1] }]"
    edit(project / OP, "per_thread = [1] }", f"per_thread = [1], {families}")
    edit(
        project / OP,
        "candidates = {",
        'requires."whole waves" = "width % 32 == 0"\ncandidates = [{',
    )
    found = tune(project, clocks.narrow_always_wins, timeout=5)["kernels"]["leaky_relu"]
    expected = {
        (48, 0): "whole waves",
        (2048, 0): "threads is 2048, but gfx1201 allows 1 to 1024",
        (64, 1): "does not compile: static assertion failed",
        (64, 2): "bytes of scratch",
        (64, 3): "00 bfloat16: its bits differ",
        (64, 4): "crashes at",
        (64, 5): "hangs at",
    }
    assert len(found["discarded"]) == len(expected)
    for (width, defect), reason in expected.items():
        assert reason in found["discarded"][f"plain width={width} per_thread=1 defect={defect}"]
    (schedule,) = Table.read(project / TUNED).items["kernels"]["leaky_relu"]["schedules"].values()
    assert schedule == {"variant": "plain", "width": 64, "per_thread": 1, "defect": 0}


def test_without_the_promise_a_close_result_is_accepted(project):
    edit(project / OP, "same_bits = true\n", "")
    edit(project / OP, "per_thread = [1] }", "per_thread = [1], defect = [3] }")
    assert tune(project, clocks.narrow_always_wins)["written"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("leaky_relu, leaky_relu(x)", "`draw` calls leaky_relu"),
        ("lambda x: x.copy_(leaky_relu(x)), x", "writes to an input"),
        ("lambda x: leaky_relu(x).shape, x", "returns no tensor"),
    ],
)
def test_a_workload_that_would_hide_a_wrong_candidate_is_refused(project, call, cause):
    file = project.parent / "site/tunable/workloads.py"
    text, x = file.read_bytes(), "torch.randn(count, dtype=dtype, device=device)"
    edit(file, f"return partial(leaky_relu, {x})", f"x = {x}; return partial({call})")
    try:
        with pytest.raises(ArchkilnError, match=cause):
            tune(project, clocks.narrow_always_wins)
    finally:
        file.write_bytes(text)


def test_an_interrupted_run_leaves_the_files_as_they_were(project, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    tune(project, clocks.narrow_always_wins)
    before = sources(project)
    with pytest.raises(KeyboardInterrupt):
        tune(project, partial(clocks.interrupting, os.getpid()), fresh=True)
    assert sources(project) == before

    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tune(project, clocks.narrow_always_wins, "2000")
    assert sources(project) == before


def test_a_time_limit_keeps_the_rules_confirmed_by_then(project, monkeypatch):
    # The time runs out when a first rule has been confirmed.
    now, confirm = [0], Search._confirm
    monkeypatch.setattr("archkiln.tuning.search.monotonic", lambda: now[0])
    monkeypatch.setattr(Search, "_confirm", lambda *given: now.insert(0, 11) or confirm(*given))
    result = tune(project, clocks.narrow_always_wins, "200 7000", seconds=10)
    assert (result["cut_short"], len(rules_in(project / TUNED))) == (True, 1)


def test_a_file_that_no_longer_fits_can_be_replaced(project, capsys):
    tune(project, clocks.narrow_always_wins)
    edit(project / OP, "small = ", "tiny = ")
    status, result, _ = run_json(capsys, "plan", "--project", project)
    assert (status, "gfx1201-32.toml" in result["error"], "--fresh" in result["error"]) == (
        2,
        True,
        True,
    )
    tune(project, clocks.narrow_always_wins, fresh=True)
    assert [rule["replace"] for rule in rules_in(project / TUNED)] == ["tiny"]


def test_candidates_from_another_machine_need_no_compiler(project, tmp_path, capsys, monkeypatch):
    options = ("--project", project, "--cache", tmp_path)
    assert run_json(capsys, "tune", "leaky_relu", *options, "--compile-for", "gfx1201")[0] == 0
    monkeypatch.setattr("archkiln.tuning.images.find_compiler", lambda backend: None)
    before = sources(project)
    status, result, progress = run_json(
        capsys, "tune", "Leaky_Relu", *options, "--emulate", "GFX1201", "--shapes", "100,", "200"
    )
    calls = [shape["call"] for shape in result["kernels"]["leaky_relu"]["shapes"]]
    assert (status, calls, "timing: 100%" in progress) == (
        0,
        ["100 bfloat16", "200 bfloat16"],
        True,
    )
    assert sources(project) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["leaky"], "Did you mean 'leaky_relu'"),
        (["leaky_relu", "--held-out", "0"], "at least 1"),
        (["leaky_relu", "--compile-for", "hip"], "one target"),
        (["leaky_relu", "--emulate", "gfx1201", "--shapes", "4x4"], "shapes as COUNT"),
        (["leaky_relu", "--emulate", "gfx1100"], "no code for gfx1100"),
    ],
)
def test_bad_input_names_its_cause(project, capsys, arguments, cause):
    status, result, _ = run_json(capsys, "tune", *arguments, "--project", project)
    assert status == 2
    assert cause in result["error"]
