"""`archkiln new` gives a project that works against the installed archkiln alone."""

import os
import sys

import pytest

from support.commands import run
from support.machines import MANIFEST
from support.projects import REPOSITORY, run_json

pytestmark = pytest.mark.xdist_group("new")

BESIDE_OURS = """
import torch, archkiln as ak
from fast_relu.ops import leaky_relu
x = torch.randn(4, 64)
with ak.emulator.device("gfx1100", package="fast_relu") as gpu:
    codes, scales = ak.quantize_int8_rowwise(leaky_relu(x, 0.5))
assert [launch.name.split("_")[0] for launch in gpu.launches] == ["leaky", "quantize"]
torch.testing.assert_close(codes * scales, torch.where(x > 0, x, x / 2), atol=0.02, rtol=0)
with ak.emulator.device("gfx1100"):
    try:
        leaky_relu(x)
    except ak.UnsupportedError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def site(new_project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, new_project[1])
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def test_it_builds_and_verifies_for_the_seven_targets(new_project, capsys):
    status, report, _ = run_json(capsys, "verify", new_project[1])
    assert (status, report["problems"]) == (0, [])
    assert {row["target"]: row["kernels"] for row in report["rows"]} == {
        target["name"]: 6 for target in MANIFEST.targets
    }


def test_its_own_tests_pass_in_the_emulator(new_project, site):
    printed = run(
        sys.executable, "-m", "pytest", "-k", "not cuda", cwd=new_project[0], PYTHONPATH=site
    )
    assert "37 passed" in printed


def test_it_shares_a_process_with_our_ops(site):
    assert "package='fast_relu'" in run(sys.executable, "-c", BESIDE_OURS, PYTHONPATH=site)


def test_its_reference_refuses_what_a_rule_does(site):
    code = """
import torch, archkiln as ak
from archkiln.runtime.module import module_of
from fast_relu.ops import leaky_relu
functions = module_of("fast_relu").manifest.data["functions"]
functions["leaky_relu"]["rules"] += [["steep", "slope <= 1"]]
try:
    leaky_relu(torch.ones(2), 2.0)
except ak.UnsupportedError as error:
    print(error)
"""
    assert "steep (slope=2.0)" in run(sys.executable, "-c", code, PYTHONPATH=site)


def test_it_is_named_throughout_and_points_at_nothing_of_ours(tmp_path, capsys):
    files = run_json(capsys, "new", tmp_path / "other")[1]["files"]
    assert "python/other/ops.py" in files
    for file in files:
        text = (tmp_path / "other" / file).read_text()
        assert not [w for w in ("my_kernels", "my-kernels", "0.0.0", str(REPOSITORY)) if w in text]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("my kernels", "cannot name a package"),
        ('x"); y', "cannot name a package"),
        ("9lives", "cannot name a package"),
        ("json", "already uses"),
        ("Class", "already uses"),
        ("full", "not empty"),
    ],
)
def test_a_bad_name_writes_nothing(tmp_path, capsys, name, cause):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/README.md").write_text("mine")
    status, result, _ = run_json(capsys, "new", tmp_path / name)
    assert (status, cause in result["error"]) == (2, True)
    assert [file.read_text() for file in tmp_path.rglob("*") if file.is_file()] == ["mine"]
