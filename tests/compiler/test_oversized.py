"""Input that is too large or too deep is refused in a few words, within a memory cap."""

import json
import subprocess
import sys
import zipfile

import pytest

from archkiln.errors import ImageError
from archkiln.runtime.bundle import compress_bundle, decompress_bundle
from archkiln.runtime.manifest import Manifest
from support.machines import MANIFEST
from support.projects import edit, run_json

OP, MATRIX, TUNED = "src/ops/triple/op.toml", "arch_matrix.toml", "src/ops/triple/tuned/a.toml"
RULE, COUNT, EMPTY = "count % 2 == 0", 'count = "size"', 'empty = "count == 0"'
CAPPED = """
import resource, sys
from archkiln.cli import main
resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))
sys.exit(main(sys.argv[1:]))
"""


def refusal(*arguments):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr[:17]) == (2, "archkiln: error: "), done.stderr[-2000:]
    assert len(done.stderr) < 5000
    return done.stderr


def lets(first, step):
    chain = (f'let.v{i + 1} = "{step.format(f"v{i}")}"' for i in range(200))
    return "\n".join([EMPTY, f'let.v0 = "{first}"', *chain])


EDITS = {
    "sum": (RULE, " + ".join(["count"] * 400), "too large"),
    "longer sum": (RULE, "+".join(["1"] * 40_000), "too large"),
    "choices": (RULE, " or ".join(f"count == {n}" for n in range(5000)), "too large"),
    "signs": (RULE, "-" * 50_000 + "count", "too large"),
    "brackets": (RULE, "(" * 5000 + "count" + ")" * 5000, "nested parentheses"),
    "memberships": (RULE, "(" * 60 + "count" + " in (0, 1))" * 60, "too large"),
    "doubling lets": (EMPTY, lets("count", "{0} + {0}"), "too large"),
    "nesting lets": (EMPTY, lets("count", "{0} + 1"), "too large"),
    "squaring lets": (EMPTY, lets("3", "{0} * {0}"), "64 bits"),
    "number": ("width = 32", "width = 0x" + "f" * 9000, "64 bits"),
    "axis": (COUNT, f"{COUNT}\nlong = {list(range(50_000))}", "50000 entries"),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_op_file(project, name):
    old, new, cause = EDITS[name]
    edit(project / OP, old, new)
    error = refusal("plan", "--project", project)
    assert str(project / OP) in error
    assert cause in error


def test_too_many_instances(project):
    axes = [f"a{index}" for index in range(30)]
    edit(project / OP, COUNT, "\n".join([COUNT, *(f"{axis} = [0, 1]" for axis in axes)]))
    edit(project / OP, '["dtype"]', json.dumps(axes))
    assert "template: gives over 4096 instances" in refusal("plan", "--project", project)


def test_too_many_candidates(project):
    family = f"{{ width = {[1] * 64}, defect = {[1] * 64} }}"
    edit(project / OP, "threads =", f"candidates = [{', '.join([family] * 17)}]\nthreads =")
    assert "candidates: gives over 65536 combinations" in refusal("plan", "--project", project)


def test_a_template_value_that_divides_by_zero(project):
    edit(project / OP, RULE, "count % (4 // dtype) == 0")
    assert "with dtype=float32 on gfx1030" in refusal("plan", "--project", project)


def test_the_largest_rule_that_is_taken_plans(project, capsys):
    edit(project / OP, "count <= 64", "min(" * 97 + "count" + ", 99)" * 97 + " <= 64")
    edit(project / OP, RULE, " and ".join(f"count != {n}" for n in range(400)))
    plan = run_json(capsys, "plan", "--project", project, "--targets", "gfx1030")[1]
    assert plan["ops"]["triple"]["gfx1030"]["built"] == ["triple_wide_float32"]


TEXTS = {
    "lists": ("a = " + "[" * 50_000, "nested deeper"),
    "tables": ("a = " + "{ a = " * 100 + "1" + " }" * 100, "nested deeper"),
    "key": ("a." * 100_000 + "a = 1", "nested deeper"),
    "length": ("#" * 2**21, "longer than"),
    "name": ("a" * 500_000 + " = 1", "unknown key"),
}


@pytest.mark.parametrize(("name", "file"), [*zip(TEXTS, [MATRIX, TUNED, OP] * 2, strict=False)])
def test_any_toml_file(project, name, file):
    (project / TUNED).parent.mkdir()
    (project / file).write_text(TEXTS[name][0])
    assert TEXTS[name][1] in refusal("plan", "--project", project)


MANIFESTS = {
    "deep": ("[" * 100_000, "is damaged"),
    "long": (" " * 2**25, "has more than"),
    "list": ("[]", "no object"),
    "bare": ('{"format": 2}', "damaged at commit"),
    "inner": (json.dumps(MANIFEST.data | {"targets": [{"name": 3}]}), "damaged at targets.0.name."),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest(tmp_path, name):
    (tmp_path / "manifest.json").write_text(MANIFESTS[name][0])
    assert MANIFESTS[name][1] in refusal("verify", tmp_path)


def test_a_manifests_rule(tmp_path):
    function = {"ops": [], "arguments": {}, "rules": [["long", "+".join("m" * 400)]]}
    (tmp_path / "manifest.json").write_text(
        json.dumps(MANIFEST.data | {"functions": {"f": function}})
    )
    with pytest.raises(ImageError, match=r"bad rule for f .*too large"):
        Manifest(tmp_path).objection("f", None, {"m": 1})


def test_saved_benchmarks(tmp_path):
    (tmp_path / "deep.json").write_text("[" * 100_000)
    with (tmp_path / "long.json").open("wb") as file:
        file.truncate(2**30)
    for file in tmp_path.glob("*.json"):
        error = refusal("bench", "--results", file, "--chart", tmp_path / "a.svg")
        assert f"{file} is too large or too deep" in error


def test_archives_that_unpack_to_more_than_they_should(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.writestr("a-1.dist-info/RECORD", b"\n" * 2**25)
    assert "RECORD unpacks to over" in refusal("verify", tmp_path / "a.whl")
    honest = compress_bundle(bytes(2**20))
    assert decompress_bundle(honest) == bytes(2**20)
    with pytest.raises(ImageError, match="does not unpack to 9 bytes"):
        decompress_bundle(honest[:12] + (9).to_bytes(4, "little") + honest[16:])
