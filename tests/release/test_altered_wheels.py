"""`archkiln verify` names what is wrong with a wheel as a package."""

import hashlib
import subprocess
import zipfile
from base64 import urlsafe_b64encode

import pytest

from support.projects import run_json

pytestmark = pytest.mark.xdist_group("new")

EXTENSION = "fast_relu/launch.abi3.so"


def rewritten(wheel, path, changes, *, mend_record=False):
    with zipfile.ZipFile(wheel) as source:
        files = {name: source.read(name) for name in source.namelist()} | changes
    files = {name: data for name, data in files.items() if data is not None}
    if mend_record:
        record = next(name for name in files if name.endswith("/RECORD"))
        digests = {n: urlsafe_b64encode(hashlib.sha256(d).digest())[:-1] for n, d in files.items()}
        files[record] = "".join(f"{n},sha256={d.decode()},\n" for n, d in digests.items())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
        for name, data in files.items():
            out.writestr(name, data)
    return path


def complaint(capsys, wheel):
    status, report, _ = run_json(capsys, "verify", "--no-disassembly", wheel)
    assert status != 0
    return "\n".join(report.get("problems") or [report["error"]])


def library(folder, name, source, *options):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", name, *options]
    subprocess.run(command, input=source, text=True, cwd=folder, check=True)
    return (folder / name).read_bytes()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fast_relu/ops.py": b"pass"}, "fast_relu/ops.py was altered"),
        ({"fast_relu/more.py": b""}, "fast_relu/more.py was added"),
        ({EXTENSION: None}, f"{EXTENSION} is in RECORD, but missing"),
        ({"fast_relu/images/leaky_relu.hipfb": b"CCOB"}, "leaky_relu.hipfb was altered"),
        ({"fast_relu/images/manifest.json": b'{"format": 2}'}, "manifest.json was altered"),
        ({"fast_relu-0.1.0.dist-info/RECORD": None}, "has no RECORD file"),
    ],
)
def test_a_changed_file(new_project, tmp_path, capsys, changes, cause):
    wheel = new_project[1]
    assert cause in complaint(capsys, rewritten(wheel, tmp_path / wheel.name, changes))


def test_a_flipped_bit_anywhere_in_the_files(new_project, tmp_path, capsys):
    wheel = new_project[1]
    for member in zipfile.ZipFile(wheel).infolist():
        data = bytearray(wheel.read_bytes())
        data[member.header_offset + 30 + len(member.filename) + member.compress_size // 2] ^= 4
        (tmp_path / wheel.name).write_bytes(data)
        assert "not a whole wheel" in complaint(capsys, tmp_path / wheel.name)


@pytest.mark.parametrize("name", ["libtorch_cpu.so", "libcudart.so.13", "libamdhip64.so.7"])
def test_an_extension_that_links_a_gpu_library(new_project, tmp_path, capsys, name):
    library(tmp_path, name, "int f(void) { return 0; }")
    source = "int f(void); int PyInit_launch(void) { return f(); }"
    changes = {EXTENSION: library(tmp_path, "launch.so", source, "-L.", f"-l:{name}")}
    wheel = rewritten(new_project[1], tmp_path / new_project[1].name, changes, mend_record=True)
    assert f"{EXTENSION} links {name}" in complaint(capsys, wheel)


@pytest.mark.parametrize("symbol", ["_PyLong_AsByteArray", "PyType_GetName"])
def test_an_extension_beyond_the_stable_abi_of_its_tag(new_project, tmp_path, capsys, symbol):
    source = f"int {symbol}(void); int PyInit_launch(void) {{ return {symbol}(); }}"
    changes = {EXTENSION: library(tmp_path, "launch.so", source)}
    wheel = rewritten(new_project[1], tmp_path / new_project[1].name, changes, mend_record=True)
    assert f"Python 3.10's stable ABI: {symbol}" in complaint(capsys, wheel)


@pytest.mark.parametrize("platform", ["manylinux_2_12_x86_64", "manylinux2010_x86_64"])
def test_a_tag_that_the_extension_has_not_earned(new_project, tmp_path, capsys, platform):
    wheel, info = new_project[1], "fast_relu-0.1.0.dist-info/WHEEL"
    path = tmp_path / wheel.name.replace("linux_x86_64", platform)
    assert "other tags than its WHEEL file" in complaint(capsys, rewritten(wheel, path, {}))
    changes = {info: zipfile.ZipFile(wheel).read(info).replace(b"linux_x86_64", platform.encode())}
    found = complaint(capsys, rewritten(wheel, path, changes, mend_record=True))
    assert f"tagged {platform}, but auditwheel finds it fit only for" in found


def test_a_wheel_under_another_label(released, tmp_path, capsys):
    wheel = released[1][0]
    renamed = rewritten(wheel, tmp_path / wheel.name.replace("cu12", "cu13"), {})
    assert "holds the cu12 wheel's code, but its version is 0.1.0+cu13" in complaint(
        capsys, renamed
    )
