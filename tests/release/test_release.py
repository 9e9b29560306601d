"""A real release of a small project."""

import re
import shutil
import sys
import zipfile

import pytest

from archkiln.compiler.wheel_checks import open_wheel
from support.commands import archkiln, run
from support.projects import edit, run_json

pytestmark = pytest.mark.xdist_group("new")

TAG = "cp310-abi3-manylinux_2_28_x86_64"
VERSIONS = {"cu12": "0.1.0+cu12", "cu13": "0.1.0+cu13", "rocm": "0.1.0+rocm", "default": "0.1.0"}
CUDA = ["sm80", "sm90", "sm120", "sm89", "sm100"]
HIP = ["gfx1030", "gfx1100", "gfx1200", "gfx1201", "gfx1101", "gfx1151"]


@pytest.fixture
def copy(released, tmp_path):
    """The released project with its images, to be edited."""
    ignored = shutil.ignore_patterns("build", "dist")
    return shutil.copytree(released[0], tmp_path / "copy", ignore=ignored)


def test_each_wheel_has_its_label_tag_and_targets(released, capsys):
    *wheels, sdist = released[1]
    assert [wheel.name for wheel in wheels] == [
        f"fast_relu-{version}-{TAG}.whl" for version in VERSIONS.values()
    ]
    assert sdist.name == "fast_relu-0.1.0.tar.gz"
    expected = [CUDA, [*CUDA, "sm121"], HIP, [*CUDA, "sm121", *HIP]]
    for wheel, targets in zip(wheels, expected, strict=True):
        with open_wheel(wheel) as (archive, manifest):
            assert {target["name"] for target in manifest.targets} == set(targets)
            assert b"toolchains" not in archive.read("fast_relu/launch.abi3.so")
    with open_wheel(wheels[0]) as (_, manifest):
        assert manifest.data["compilers"] == {"cuda": "nvcc 12.9"}
    status, report, _ = run_json(capsys, "verify", wheels[-1])
    assert (status, [row["kernels"] for row in report["rows"]]) == (0, [6] * 12)


def test_a_packed_wheel_runs_a_target_that_was_compiled_alone(released, tmp_path):
    zipfile.ZipFile(released[1][2]).extractall(tmp_path)
    code = """
import torch, archkiln as ak
from fast_relu.ops import leaky_relu
with ak.emulator.device("gfx1151", package="fast_relu") as gpu:
    print(leaky_relu(torch.tensor([-2.0, 3.0]), 0.25).tolist(), len(gpu.launches))
    try:
        __import__("fast_relu").launch.leaky_relu(0, 0, -1, 0.0, 0, gpu.index)
    except ak.UnsupportedError as error:
        print(error)
print(ak.supports("leaky_relu", package="fast_relu", target="sm90").reason)
"""
    result, refusal, reason = run(sys.executable, "-c", code, cwd=tmp_path).splitlines()
    assert result == "[-0.5, 3.0] 1"
    assert "count must be" in refusal
    assert "not in the rocm wheel" in reason


@pytest.mark.parametrize("label", VERSIONS)
def test_pip_gets_each_labels_wheel_from_its_index(released, tmp_path, label):
    index = (released[0] / "dist/release/index" / label).as_uri()
    options = ["--isolated", "download", "--no-deps", "--index-url", index, "--dest", tmp_path]
    run(sys.executable, "-m", "pip", *options, "Fast_Relu")
    assert [file.name for file in tmp_path.iterdir()] == [f"fast_relu-{VERSIONS[label]}-{TAG}.whl"]


def test_an_index_can_link_wheels_where_they_are_served(released, tmp_path, capsys):
    (tmp_path / "in/v 1").mkdir(parents=True)
    shutil.copy(released[1][0], tmp_path / "in/v 1")
    options = ["--out", tmp_path / "site", "--base-url", 'https://example.org/"><b>/']
    assert run_json(capsys, "index", tmp_path / "in", *options)[0] == 0
    page = (tmp_path / "site/cu12/fast-relu/index.html").read_text()
    assert "example.org/&quot;&gt;&lt;b&gt;/v%201/fast_relu-0.1.0%2Bcu12-" in page
    assert 'data-requires-python="&gt;=3.10"' in page
    assert not list((tmp_path / "site").rglob("*.whl"))


def test_two_builds_give_identical_images(released, copy):
    for line, options in (("cu13", []), ("rocm", ["--targets", "hip"])):
        folder = archkiln("images", "--line", line, *options, "--out", "again", cwd=copy)["folder"]
        first = released[0] / "images" / (copy / folder).name
        again = {file.name: file.read_bytes() for file in (copy / folder).iterdir()}
        assert len(again) == 2
        assert again == {file.name: file.read_bytes() for file in first.iterdir()}


def test_a_wheel_over_its_budget_fails_with_bytes_by_op_and_target(released, copy):
    edit(
        copy / "arch_matrix.toml", '["cu12"], max_bytes = 20_000_000', '["cu12"], max_bytes = 9999'
    )
    error = archkiln("release", "cu12", cwd=copy)["error"]
    assert "over the cu12 wheel's budget of 9999" in error
    assert re.search(r"target +leaky_relu +all\nsm80 +(\d{4,}) +\1\n", error)
    assert not (copy / "dist").exists()


def test_images_that_are_missing_or_stale_are_refused(copy):
    shutil.rmtree(copy / "images/rocm-gfx1151")
    error = archkiln("release", "rocm", "--images", "images", cwd=copy)["error"]
    assert re.search("rocm images for gfx1151 under .* are missing", error)
    edit(copy / "src/ops/leaky_relu/leaky_relu.h", "> 0.0f", "> 1.0f")
    error = archkiln("release", "cu13", "--images", "images", cwd=copy)["error"]
    assert "were compiled from other sources" in error


def test_a_kernel_that_fails_verification_leaves_no_images(copy):
    edit(copy / "src/ops/leaky_relu/op.toml", '"FMUL"', '"HMMA"')
    options = ["--line", "cu13", "--targets", "sm89", "--out", "failed"]
    assert "has no HMMA instruction" in archkiln("images", *options, cwd=copy)["error"]
    assert not (copy / "failed").exists()
