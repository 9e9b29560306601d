"""Real builds of a small project, and each kind of defect planted in what they make."""

import ast
import json
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import pytest

from archkiln.compiler.tables import Table
from support.projects import TOY, edit, run_json, toy_project

pytestmark = pytest.mark.xdist_group("toy")

OP = "src/ops/triple/op.toml"
TARGETS = ["gfx1030", "gfx1201", "sm80", "sm90"]
DEFECTIVE = """
mute = { variant = "plain", when = "count == 100 and dtype == float32", width = 32, defect = 1 }
spilling = { variant = "plain", when = "count == 102 and dtype == float32", width = 32, defect = 2 }
greedy = { variant = "plain", when = "count == 104 and dtype == float32", width = 32, defect = 3 }
wide ="""


def build(project):
    """The wheel, and the units that were compiled."""
    command = [
        sys.executable,
        "-m",
        "archkiln",
        "build",
        "--json",
        "--targets",
        "GFX1030;gfx1201",
        "8.0,sm_90",
    ]
    done = subprocess.run(command, cwd=project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = re.findall(r"^\[\d+/\d+\] ((?:gfx|sm)\d+ \w+)$", done.stderr, re.MULTILINE)
    return project / json.loads(done.stdout)["wheel"], set(compiled)


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    """One project built four times: cold, unchanged, with a header edited, with defects added."""
    root = tmp_path_factory.mktemp("builds")
    project, results = toy_project(root / "a toy's folder, with odd signs"), {}
    changes = {
        "cold": None,
        "unchanged": None,
        "edited": ("src/ops/triple/factor.h", "3.0f", "5.0f"),
        "defective": (OP, "wide =", DEFECTIVE),
    }
    for name, change in changes.items():
        if change:
            edit(project / change[0], *change[1:])
        wheel, compiled = build(project)
        zipfile.ZipFile(wheel).extractall(root / name)
        results[name] = {
            "site": root / name,
            "compiled": compiled,
            "wheel": shutil.copy(wheel, tmp_path_factory.mktemp(name)),
        }
    return results


@pytest.fixture
def images(builds, tmp_path):
    return shutil.copytree(builds["cold"]["site"] / "toy", tmp_path / "toy") / "images"


def rewrite_manifest(images, change):
    manifest = json.loads((images / "manifest.json").read_text())
    change(manifest)
    (images / "manifest.json").write_text(json.dumps(manifest))


def problems(capsys, source):
    status, report, _ = run_json(capsys, "verify", source)
    assert status == (1 if report["problems"] else 0)
    return report["problems"]


def test_only_what_changed_is_compiled(builds):
    assert len(builds["cold"]["compiled"]) == 14
    assert not builds["unchanged"]["compiled"]
    assert builds["edited"]["compiled"] == builds["cold"]["compiled"]
    added = {f"{t} triple_{s}_float32" for t in TARGETS for s in ("mute", "spilling", "greedy")}
    assert builds["defective"]["compiled"] == added


def test_a_sound_wheel_passes_with_its_figures(builds, capsys):
    status, report, _ = run_json(capsys, "verify", builds["cold"]["wheel"])
    assert (status, report["problems"]) == (0, [])
    assert {row["target"]: row["kernels"] for row in report["rows"]} == dict(
        zip(TARGETS, [2, 4, 4, 4], strict=True)
    )
    for row in report["rows"]:
        assert min(row["registers"], row["code_bytes"], row["compile_seconds"]) > 0
        assert row["shared_bytes"] == 0


def test_a_slow_compile_is_shown_and_fails_nothing(images, capsys):
    images.with_name("compile_seconds.json").write_text('{"triple_wide_float32": {"sm90": 9000}}')
    status, report, _ = run_json(capsys, "verify", images)
    assert (status, max(row["slowest_unit_seconds"] for row in report["rows"])) == (0, 9000)


USE_BESIDE_ARCHKILN = """
import sys, torch, archkiln as ak, toy.launch
from archkiln.runtime.module import module_of
x, out = torch.arange(100.0), torch.zeros(100)
with ak.emulator.device("gfx1201", package="toy") as gpu, ak.emulator.device("gfx1030") as ours:
    for count in (64, 100):
        toy.launch.triple(*map(gpu.address, (x, out)), count, toy.launch.FLOAT32, device=gpu.index)
    ak.quantize_int8_rowwise(x)
assert [launch.name for launch in gpu.launches] == ["triple_narrow_float32", "triple_wide_float32"]
assert len(ours.launches) == 1 and torch.equal(out, int(sys.argv[1]) * x + 1)
with ak.emulator.device("gfx1201", package="toy") as gpu, module_of("toy").pinned("triple.wide"):
    toy.launch.triple(*map(gpu.address, (x, out)), 64, toy.launch.FLOAT32, device=gpu.index)
assert gpu.launches[0].name == "triple_wide_float32"
assert ak.supports("triple", package="toy", target="gfx1201", dtype="float16")
assert not ak.supports("triple", package="toy", target="gfx1030", dtype="float16")
assert "not selected" in ak.supports("triple", package="toy", target="sm120").reason
print(ascii(toy.launch.triple.__doc__))
"""


@pytest.mark.parametrize(("name", "factor"), [("cold", "3"), ("edited", "5")])
def test_the_module_runs_beside_ours_and_keeps_its_text(builds, name, factor):
    site = builds[name]["site"]
    printed = subprocess.check_output(
        [sys.executable, "-c", USE_BESIDE_ARCHKILN, factor], cwd=site, text=True
    )
    doc = Table.read(TOY / OP).items["kernels"]["triple"]["doc"]
    assert ast.literal_eval(printed).endswith(doc)
    assert ast.get_docstring(ast.parse((site / "toy/launch.pyi").read_text()).body[-1]) == doc


def test_compiled_defects_are_caught_on_every_target(builds, capsys, tmp_path):
    images = shutil.copytree(builds["defective"]["site"] / "toy/images", tmp_path / "images")
    rewrite_manifest(
        images, lambda m: [t["limits"].update(shared_bytes=32767) for t in m["targets"]]
    )
    found = problems(capsys, images)
    expected = [
        rf"triple on {target}: triple_{pattern}"
        for target in TARGETS
        for pattern in (
            r"mute_float32 has no (FFMA|v_fma\S+) instruction",
            r"spilling_float32 has \d+ spills and \d{4} bytes of scratch",
            r"greedy_float32 needs 32768 shared_bytes, over the limit of 32767",
        )
    ]
    assert len(found) == len(expected)
    assert all(any(re.fullmatch(pattern, problem) for problem in found) for pattern in expected)


def wide(manifest):
    return next(i for i in manifest["instances"] if i["name"] == "triple_wide_float32")


@pytest.mark.parametrize("target", ["gfx1201", "sm90"])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda m, t: wide(m)["builds"].pop(t["name"]), "triple_wide_float32 is not planned"),
        (lambda m, t: m["instances"].append(wide(m) | {"name": "ghost"}), "ghost is missing"),
        (lambda m, t: m["targets"].remove(t), "which is not planned"),
        (lambda m, t: t.update(arch=t["arch"] + "0"), "triple_wide_float32 is missing"),
        (lambda m, t: m["images"]["triple"].pop(t["backend"]), "triple_wide_float32 is missing"),
        (lambda m, t: t["limits"].update(registers=2), "registers, over the limit of 2"),
        (lambda m, t: t["limits"].update(block_registers=2000), "block_registers, over the limit"),
        (lambda m, t: t["limits"].update(threads=128), "needs 256 threads, over the limit of 128"),
        (lambda m, t: wide(m)["builds"][t["name"]].update(threads=512), "for 256 threads, not 512"),
        (
            lambda m, t: wide(m)["builds"][t["name"]].update(shared_bytes=10**6),
            "shared_bytes, over",
        ),
    ],
)
def test_a_binary_that_disagrees_with_its_plan_is_caught(images, capsys, target, change, expected):
    rewrite_manifest(
        images, lambda m: change(m, next(t for t in m["targets"] if t["name"] == target))
    )
    assert any(
        expected in found and target in found.replace("_", "") for found in problems(capsys, images)
    )


@pytest.mark.parametrize(("backend", "file"), [("cuda", "triple.fatbin"), ("hip", "triple.hipfb")])
def test_damaged_images_are_caught(images, capsys, backend, file):
    whole = (images / file).read_bytes()
    (images / file).write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    assert "fails its checksum" in problems(capsys, images)[0]
    half = whole[: len(whole) // 2]
    (images / file).write_bytes(half)
    assert f"has {len(half)} bytes, not {len(whole)}" in problems(capsys, images)[0]
    # The manifest's own claims do not make an image whole.
    rewrite_manifest(
        images,
        lambda m: m["images"]["triple"][backend].update(bytes=len(half), crc32=zlib.crc32(half)),
    )
    assert problems(capsys, images)
    (images / file).rename(images / "stray")
    assert [found.split(" ")[-1] for found in problems(capsys, images)] == ["again.", "manifest"]


def test_an_early_start_that_does_not_wait_is_caught(images, capsys):
    rewrite_manifest(images, lambda m: wide(m)["builds"]["sm90"].update(early_start=True))
    (problem,) = problems(capsys, images)
    assert "on sm90: triple_wide_float32 has early_start, but never calls" in problem


def test_an_offset_that_misses_its_fatbin_is_caught(images, capsys):
    def shift(manifest):
        manifest["images"]["triple"]["cuda"]["spans"]["sm90"]["triple_wide_float32"][0] += 8

    rewrite_manifest(images, shift)
    assert "on sm90: triple_wide_float32 has no fatbin at byte" in problems(capsys, images)[0]


def test_a_package_from_an_older_archkiln_is_explained(images, capsys):
    rewrite_manifest(images, lambda manifest: manifest.pop("format"))
    assert "Build that package again" in run_json(capsys, "verify", images)[1]["error"]


def test_a_truncated_wheel_is_explained(builds, tmp_path, capsys):
    (tmp_path / "cut.whl").write_bytes(Path(builds["cold"]["wheel"]).read_bytes()[:-100])
    status, result, _ = run_json(capsys, "verify", tmp_path / "cut.whl")
    assert status == 2
    assert "not a whole wheel" in result["error"]
