"""The backend's and the node's tests again, on the oldest comfy-kitchen and a middle one."""

import os
import subprocess
import sys

import pytest

from support.projects import REPOSITORY

RUN = """
import sys, comfy_kitchen, pytest
assert comfy_kitchen.__file__.startswith(sys.argv[1]), comfy_kitchen.__file__
sys.exit(pytest.main(["-q", "-m", "not gpu", "-p", "no:cacheprovider", *sys.argv[2:]]))
"""


@pytest.mark.parametrize("version", ["0.2.31", "0.2.37"])
def test_an_older_comfy_kitchen(version):
    folder = REPOSITORY / ".venv/comfy-kitchen" / version
    assert folder.is_dir(), "run ci/setup vendor, which installs the older comfy-kitchens"
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    files = [f"tests/integrations/test_{name}.py" for name in ("comfy_kitchen", "comfyui_node")]
    done = subprocess.run(
        [sys.executable, "-c", RUN, folder, *files],
        cwd=REPOSITORY,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
