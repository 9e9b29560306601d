"""A build ships what its sources hold, whatever their dates and wherever they lie."""

import os
import shutil
import sys
import time

import pytest

from archkiln.compiler import reads
from archkiln.compiler.matrix import load_matrix
from archkiln.compiler.origin import (
    changed_file,
    find_prebuilt,
    portable_reads,
    remove_stale_objects,
)
from archkiln.compiler.plan import load_project, make_plan
from archkiln.compiler.toolchain import _identify
from archkiln.errors import BuildError
from archkiln.runtime.manifest import Manifest
from archkiln.tuning.images import ImageCache
from support.commands import archkiln, run
from support.projects import REPOSITORY, edit, toy_project

FACTOR = "common/factor.h"


def with_outside_header(folder):
    project = toy_project(folder)
    (project / "common").mkdir()
    (project / "src/ops/triple/factor.h").rename(project / FACTOR)
    edit(project / "src/ops/triple/triple.h", '"factor.h"', f'"../../../{FACTOR}"')
    return project


def edit_in_the_past(path, old, new):
    edit(path, old, new)
    os.utime(path, (1e9, 1e9))


@pytest.mark.parametrize(("line", "target"), [("rocm", "gfx1030"), ("cu13", "sm80")])
def test_images_follow_an_old_dated_edit_outside_the_ops(tmp_path, line, target):
    project = with_outside_header(tmp_path / "a toy #1")
    matrix = load_matrix(project / "arch_matrix.toml")

    def compiled():
        made = archkiln("images", "--line", line, "--targets", target, "--jobs", "1", cwd=project)
        assert "error" not in made, made["error"]
        return Manifest(project / made["folder"])

    def packed(manifest, checkout):
        wanted = matrix.release.wheel(line), matrix.select(target), manifest.data["sources"]
        return find_prebuilt(checkout, manifest.folder, *wanted)[target].data["images"]

    first = compiled()
    assert list(first.data["read"]) == [FACTOR, "src/ops/triple/triple.h"]
    elsewhere = shutil.copytree(project, tmp_path / "b/c", ignore=shutil.ignore_patterns("build"))
    assert packed(first, elsewhere) == first.data["images"]
    edit_in_the_past(project / FACTOR, "3.0f", "5.0f")
    with pytest.raises(BuildError, match=f"other sources: {FACTOR} has changed"):
        packed(first, project)
    assert packed(compiled(), project) != first.data["images"]


def test_the_tuners_cache_follows_such_an_edit(tmp_path):
    project = with_outside_header(tmp_path / "toy")
    matrix, launches = load_project(project)
    (target,) = matrix.select("gfx1030")
    instance = make_plan(matrix, launches, [target]).instances[0]

    def image():
        folders = tmp_path / "cache", project / "src/ops/triple", REPOSITORY / "src"
        return ImageCache(*folders, matrix, target).get(instance)

    first = image()
    (entry,) = (tmp_path / "cache/gfx1030").iterdir()
    written = entry.stat().st_ino
    assert (image(), entry.stat().st_ino) == (first, written)
    entry.write_bytes(entry.read_bytes()[:-9])
    assert image() == first
    edit_in_the_past(project / FACTOR, "3.0f", "oops")
    assert "does not compile" in image().problem
    edit_in_the_past(project / FACTOR, "oops", "5.0f")
    assert image().code not in (b"", first.code)


@pytest.mark.parametrize(("meanwhile", "kept"), [("", True), ("sleep 0.1; echo 2 > a.h", False)])
def test_an_object_whose_header_changed_under_the_compiler_is_stale(tmp_path, meanwhile, kept):
    unit = tmp_path / "objects/t/u.o"
    unit.parent.mkdir(parents=True)
    (tmp_path / "a.h").write_text("1")
    compiler = ["sh", "-c", f"cp a.h {unit}; echo 'u.o: a.h' > {unit}.d; {meanwhile}"]
    run(sys.executable, reads.__file__, unit, "", "", *compiler, cwd=tmp_path)
    remove_stale_objects(tmp_path)
    assert unit.exists() == kept


def test_which_reads_travel_with_the_images(tmp_path):
    project = tmp_path / "project"
    names = ["project/a b.h", "project/cuda/own.h", "beside/c.h"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "d").write_text("u.o : a\\ b.h \\\n cuda/own.h ../beside/c.h\n")
    read = reads.listed_in(tmp_path / "d", project, time.time_ns())
    portable = portable_reads(read, project, [project / "cuda"])
    assert list(portable) == ["../beside/c.h", "a b.h"]
    (tmp_path / "beside/c.h").write_text("edited")
    assert changed_file(portable, project) == "../beside/c.h"
    shutil.rmtree(tmp_path / "beside")
    assert not changed_file(portable, project)
    (project / "a b.h").unlink()
    assert changed_file(portable, project) == "a b.h"


def test_a_compiler_upgraded_in_place_is_another(tmp_path):
    def identity(build):
        (tmp_path / "nvcc").write_text(f"#!/bin/sh\necho release 13.0, V13.0.{build}")
        (tmp_path / "nvcc").chmod(0o755)
        return _identify(tmp_path / "nvcc").identity

    assert identity(48) == identity(48) != identity(88)


def test_waves_of_64_lanes_fail_verification(project):
    sibling = '\n[targets]\ngfx90a = { like = "gfx1030", features = [] }\n'
    edit(project / "arch_matrix.toml", "\n[targets]\n", sibling)
    made = archkiln("images", "--line", "rocm", "--targets", "gfx90a", "--jobs", "1", cwd=project)
    assert "on gfx90a: triple_wide_float32 has waves of 64 lanes" in made["error"]
