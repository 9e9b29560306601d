"""`archkiln check`."""

import json
import platform
from hashlib import sha256

import pytest

from archkiln.checks.checker import check_instance
from archkiln.checks.report import impersonal
from support.machines import MANIFEST, open_machine
from support.projects import REPOSITORY, run_json
from support.tuning import FaultyChecker


def test_it_runs_real_instances_and_writes_the_report(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, report, _ = run_json(
        capsys, "check", "--emulate", "gfx1201", "--only", "gather_columns"
    )
    assert json.loads((tmp_path / "archkiln-check-gfx1201.json").read_bytes()) == report
    results = {name: result["result"] for name, result in report["results"].items()}
    assert results == {"gather_columns_rows1": "passed", "gather_columns_rows4": "passed"}
    image = (MANIFEST.folder / "w4a16_linear.hipfb").read_bytes()
    assert report["images"]["w4a16_linear.hipfb"] == sha256(image).hexdigest()
    assert (status, report["emulated"], report["commit"]) == (0, True, MANIFEST.data["commit"])


def test_it_outlives_every_fault_and_tells_nothing_personal(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("archkiln.checks.report.checker", FaultyChecker)
    options = ("--emulate", "gfx1201", "--timeout", 3, "--out", tmp_path / "new/report.json")
    status, report, _ = run_json(capsys, "check", "--only", "quantize_int8", *options)
    results = [result["result"] for result in report["results"].values()]
    assert (status, sorted(set(results))) == (1, ["crashed", "hung", "passed", "wrong"])
    assert (len(results) - results.count("passed"), results[-1]) == (4, "passed")
    text = (tmp_path / "new/report.json").read_text()
    assert [
        word for word in (str(REPOSITORY), str(tmp_path), f" {platform.node()}") if word in text
    ] == []


def test_an_instance_that_its_check_does_not_reach_fails():
    instance = next(i for i in MANIFEST.instances("gfx1201") if i["kernel"] == "gather_columns")
    with open_machine("gfx1201") as machine, pytest.raises(AssertionError, match="never launched"):
        check_instance(machine, instance | {"name": "another"})


@pytest.mark.parametrize(
    "text",
    [
        "failed in /home/ann/venv/lib/libamdhip64.so.6",
        r"failed in C:\Users\Ann Lee\venv\amdhip64.dll",
        r"cannot open '\\office\ann'",
        "no file '/home/Ann Lee'",
        "see ~/ann/log",
    ],
)
def test_paths_are_left_out(text):
    assert ("ann" in impersonal(text).lower().replace("cannot", ""), "Lee" in impersonal(text)) == (
        False,
        False,
    )


def test_an_unknown_name_is_refused_before_anything_is_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("archkiln.checks.report.checker", FaultyChecker)
    options = ("--emulate", "gfx1201", "--out", tmp_path / "report.json")
    status, result, _ = run_json(capsys, "check", "--only", "int8_linaer", *options)
    assert (status, "'int8_linear'" in result["error"], list(tmp_path.iterdir())) == (2, True, [])
