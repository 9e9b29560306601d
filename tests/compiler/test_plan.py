from dataclasses import replace

import pytest

from archkiln.cli import main
from archkiln.compiler import jobs, selection
from archkiln.compiler.matrix import load_matrix
from archkiln.compiler.plan import load_project, make_plan
from archkiln.compiler.toolchain import Compiler
from archkiln.errors import BuildError
from support.machines import MANIFEST
from support.projects import REPOSITORY, edit, run_json

MATRIX = load_matrix(REPOSITORY / "arch_matrix.toml")
GIB = 2**30


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("sm_90", ["sm90"]),
        ("9.0", ["sm90"]),
        ("GFX1100", ["gfx1100"]),
        ("8.0;9.0a+PTX;12.0", ["sm80", "sm90", "sm120"]),
        (' "sm90a, gfx1201:xnack-  90-real,"', ["gfx1201", "sm90"]),
        ("8.6 8.9", ["sm80", "sm89"]),
        ("10.3", ["sm100"]),
        ("hip", ["gfx1030", "gfx1100", "gfx1200", "gfx1201"]),
    ],
)
def test_targets_as_people_type_them(typed, expected):
    assert [target.name for target in MATRIX.select(typed)] == expected


def test_a_device_goes_to_its_own_target_where_that_is_built():
    def server(device, typed):
        return [target.name for target in MATRIX.select(typed) if device in target.serves]

    assert server("sm89", "all") == server("sm86", "release") == ["sm80"]
    assert server("sm89", "release") == ["sm89"]


def test_a_sibling_inherits_all_but_its_architecture():
    sibling, model = MATRIX.targets["gfx1103"], MATRIX.targets["gfx1100"]
    assert (sibling.arch, sibling.serves) == ("gfx1103", ("gfx1103",))
    assert (sibling.features, sibling.release_only) == (model.features, True)
    assert sibling.limits == replace(model.limits, block_registers=131072)


def test_the_matrix_of_the_first_release_still_opens(project, capsys):
    text = (project / "arch_matrix.toml").read_text()
    expected = run_json(capsys, "plan", "--project", project)[1]
    (project / "arch_matrix.toml").write_text(text[: text.index("\n[targets]\n")])
    plan = run_json(capsys, "plan", "--project", project)[1]
    assert plan == expected | {"jobs": {"images": [], "wheels": []}}
    assert "wheels: missing" in run_json(capsys, "release", "--project", project)[1]["error"]


@pytest.mark.parametrize(
    ("option", "typed", "mend"), [("--targets", "gfx1210", "gfx120"), ("--ops", "tripel", "triple")]
)
def test_an_unknown_selection_is_explained(project, capsys, option, typed, mend):
    status, result, _ = run_json(capsys, "plan", "--project", project, option, typed)
    assert status == 2
    assert f"Did you mean '{mend}" in result["error"]


def test_each_pruned_instance_names_its_rule(project, capsys):
    extra = """
a = { variant = "plain", needs = "wgmma", when = "count == 100", width = 32, defect = 0 }
b = { variant = "plain", targets = ["GFX1201"], when = "count == 102", width = 32, defect = 0 }
c = { variant = "plain", when = "count == 101", width = 32, defect = 0 }
d = { variant = "plain", when = "count < 50", width = 32, defect = 0 }
wide ="""
    edit(project / "src/ops/triple/op.toml", "wide =", extra)
    plans = run_json(capsys, "plan", "--project", project)[1]["ops"]["triple"]
    assert plans["gfx1030"]["built"] == ["triple_narrow_float32", "triple_wide_float32"]
    pruned = plans["gfx1030"]["pruned"]
    assert [pruned[f"triple_{name}_float32"] for name in "abcd"] == [
        "needs wgmma",
        "only for gfx1201",
        "no supported call meets its conditions",
        "always behind narrow",
    ]
    assert pruned["triple_wide_float16"] == "unsupported: float16 is for targets with a matrix unit"
    assert "triple_a_float16" in plans["sm90"]["built"]
    assert "triple_b_float16" in plans["gfx1201"]["built"]
    main(["plan", "--project", str(project)])
    assert "pruned: only for gfx1201" in capsys.readouterr().out


def test_an_op_brings_the_ops_that_it_calls(capsys):
    result = run_json(
        capsys, "plan", "--project", REPOSITORY, "--ops", "int8_linear", "--targets", "9.0"
    )[1]
    assert {op: list(targets) for op, targets in result["ops"].items()} == {
        "int8_linear": ["sm90"],
        "quantize_int8": ["sm90"],
    }


def test_the_installed_build_is_the_whole_plan(capsys):
    ops = run_json(capsys, "plan", "--project", REPOSITORY)[1]["ops"]
    for op, targets in ops.items():
        assert len(targets) == 7
        for target, plan in targets.items():
            assert plan["built"]
            assert plan["built"] == [
                instance["name"] for instance in MANIFEST.instances(target, op)
            ]


def test_a_cross_run_keeps_its_targets_instances(capsys):
    def plan(*options):
        return run_json(capsys, "plan", "--project", REPOSITORY, "--ops", "int8_linear", *options)[
            1
        ]

    crossed = plan("--cross-run", "sm_120")
    assert crossed["ops"] == plan("--targets", "sm120")["ops"]
    assert [(t["arch"], t["serves"]) for t in crossed["targets"]] == [("sm_90a", ["sm90"])]
    assert "one cuda target" in plan("--cross-run", "gfx1100")["error"]


def test_a_cross_run_requires_no_instruction_that_its_host_lacks():
    def required(target):
        plan = make_plan(MATRIX, load_project(REPOSITORY)[1], [target], "svdquant")
        return {instance.builds["sm80"].instruction for instance in plan.instances}

    assert required(MATRIX.targets["sm80"]) - required(MATRIX.cross_run("sm80")) == {"IMMA.16864"}


def test_missing_and_old_compilers(monkeypatch, tmp_path):
    found = {"cuda": Compiler(tmp_path / "nvcc", (12, 6))}
    monkeypatch.setattr(selection, "find_compiler", found.get)
    chosen = selection.select(MATRIX, "", "")
    assert [target.name for target in chosen.targets] == ["sm80", "sm90"]
    assert "install clang-22" in chosen.left_out["gfx1100"]
    assert chosen.left_out["sm120"] == "nvcc 12.6 is too old; it needs 12.8"
    with pytest.raises(BuildError, match="cannot build gfx1100: no clang"):
        selection.select(MATRIX, "sm90 gfx1100", "")
    found.clear()
    with pytest.raises(BuildError, match=r"no clang.*no nvcc"):
        selection.select(MATRIX, "", "")


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_96_cores_in_an_8_gib_container(tmp_path, monkeypatch, file):
    host = jobs.psutil.virtual_memory()._replace(available=512 * GIB)
    monkeypatch.setattr(jobs.psutil, "virtual_memory", lambda: host)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("max\n")
    assert jobs.job_count(96, jobs.usable_memory(tmp_path), 768) == 96
    (tmp_path / file).write_text(f"{8 * GIB}\n")
    assert jobs.job_count(96, jobs.usable_memory(tmp_path), 768) == 9
    assert jobs.job_count(96, GIB // 2, 768) == 1
