import shutil
import sys
import zipfile

import pytest

from archkiln.cli import main
from support.commands import archkiln
from support.projects import edit

DEFECTS = """
  static_assert(Config::defect != 1, "planted");
  if constexpr (Config::defect == 2) {
    volatile float table[512];
    for (int i = 0; i < args.count; ++i) table[i % 512] = i;
    values[0] += table[first % 512];
  }
  if (Config::defect == 3 && first == 5) values[0] *= 1.01f;
  if (Config::defect == 4) values[0] += ak::load_float<Config::dtype>(args.x, args.count + 4096);
  if (Config::defect == 5)
    while (*static_cast<const volatile int*>(args.x) != 12345) {}
  AK_UNROLL
  for (int i = 0; i < Config::per_thread; ++i) {
    const int64_t index = first + i * Config::threads;
    const float result"""


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """The project of `archkiln new`, with defects to plant, built and importable."""
    root = tmp_path_factory.mktemp("tuning")
    project = root / "tunable"
    main(["new", str(project)])
    op = project / "src/ops/leaky_relu/op.toml"
    edit(op, '"per_thread"]', '"per_thread", "defect"]')
    edit(op, "per_thread = 1 }", "per_thread = 1, defect = 0 }")
    edit(op, "per_thread = 8 }", "per_thread = 8, defect = 0 }")
    edit(
        op,
        "{ width = [128, 256, 512], per_thread = [1, 2, 4, 8, 16] }",
        "{ width = [64], per_thread = [1] }",
    )
    edit(op.with_name("leaky_relu.h"), DEFECTS[DEFECTS.index("\n  AK_UNROLL") :], DEFECTS)
    built = archkiln("build", "--targets", "gfx1201", cwd=project)
    assert "error" not in built, built["error"]
    zipfile.ZipFile(project / built["wheel"]).extractall(root / "site")
    sys.path.append(str(root / "site"))
    yield project
    sys.path.remove(str(root / "site"))


@pytest.fixture
def project(installed):
    """Put back afterwards, but for its build folder."""
    op = installed / "src/ops/leaky_relu/op.toml"
    text = op.read_bytes()
    yield installed
    op.write_bytes(text)
    shutil.rmtree(op.with_name("tuned"), ignore_errors=True)
