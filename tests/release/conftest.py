import re
import shutil
from pathlib import Path

import pytest

from support.commands import archkiln


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    """What `archkiln new` writes, and its wheel for the seven targets."""
    root = tmp_path_factory.mktemp("new")
    assert archkiln("new", "Fast-Relu", cwd=root)["package"] == "fast_relu"
    built = archkiln("build", "--targets", "all", cwd=root / "Fast-Relu")
    assert "error" not in built, built["error"]
    return root / "Fast-Relu", root / "Fast-Relu" / built["wheel"]


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Another copy of that project, released as the workflows do it, with few extra targets."""
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    project = tmp_path_factory.mktemp("released elsewhere") / "fast-relu"
    archkiln("new", project)
    matrix = project / "arch_matrix.toml"
    matrix.write_text(re.sub(r"(?m)^gfx1(?!101|151).*like.*\n", "", matrix.read_text()))
    jobs = [("cu12", "release"), ("cu13", "release"), ("rocm", "hip")]
    for line, targets in [*jobs, ("rocm", "gfx1101"), ("rocm", "gfx1151")]:
        options = [] if targets == "release" else ["--targets", targets]
        made = archkiln("images", "--line", line, *options, "--out", "images", cwd=project)
        assert "error" not in made, made["error"]
    made = archkiln("release", "--images", "images", cwd=project)
    assert "error" not in made, made["error"]
    return project, [project / Path(file) for file in made["files"]]
