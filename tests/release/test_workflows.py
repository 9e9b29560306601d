"""The workflows and cibuildwheel's settings, ours and a new project's. Nothing here runs them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from archkiln.compiler.matrix import load_matrix
from support.commands import run
from support.projects import REPOSITORY, run_json

MATRIX = load_matrix(REPOSITORY / "arch_matrix.toml")
LINT = Path(sys.prefix, "lint/bin")


@pytest.fixture(params=["ours", "new"])
def project(request, tmp_path, capsys):
    if request.param == "new":
        assert run_json(capsys, "new", tmp_path / "project")[0] == 0
    else:
        shutil.copytree(REPOSITORY / ".github", tmp_path / "project/.github")
        shutil.copy(REPOSITORY / "pyproject.toml", tmp_path / "project")
    # actionlint follows local actions and workflows only inside a repository.
    run("git", "init", "-q", tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.skipif(not LINT.is_dir(), reason="run `ci/setup vendor` with micromamba")
def test_actionlint_accepts_the_workflows(project):
    assert len(list(project.glob(".github/workflows/*.yml"))) == 3
    assert not run(LINT / "actionlint", f"-shellcheck={LINT / 'shellcheck'}", cwd=project)


def test_cibuildwheel_builds_one_wheel_on_each_platform(project):
    command = [sys.executable, "-m", "cibuildwheel", "--print-build-identifiers", "--platform"]
    printed = [run(*command, name, cwd=project).split() for name in ("linux", "windows")]
    assert printed == [["cp310-manylinux_x86_64"], ["cp310-win_amd64"]]


def test_the_matrix_is_the_only_list_of_targets_and_lines():
    for file in (REPOSITORY / ".github").rglob("*.yml"):
        words = set(re.findall(r"\w+", file.read_text()))
        assert not words & {*MATRIX.targets, *MATRIX.release.lines}, file


def test_the_jobs_cover_every_wheel(capsys):
    def jobs(targets):
        options = ["--project", REPOSITORY, "--ops", "quantize_int8", "--targets", targets]
        return run_json(capsys, "plan", *options)[1]["jobs"]

    assert {job["target"] for job in jobs("all")["images"]} == {
        "gfx1030", "gfx1100", "gfx1200", "gfx1201", "sm80", "sm90", "sm120",
    }  # fmt: skip
    release = jobs("release")
    assert {job["target"] for job in release["images"]} == set(MATRIX.targets)
    assert {"line": "cu13", "target": "sm121"} in release["images"]
    assert {"line": "cu12", "target": "sm121"} not in release["images"]
    assert [(job["wheel"], job["platform"]) for job in release["wheels"]] == [
        (wheel, platform)
        for wheel in ("cu12", "cu13", "rocm", "default")
        for platform in ("manylinux_2_28_x86_64", "win_amd64")
    ]
