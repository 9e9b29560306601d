"""The files in format1/ are as release 0.2.0 had them. They are never edited."""

import json
import re
import shutil
from hashlib import sha256
from pathlib import Path

from support.projects import run_json

PLANS = {"int8_linear": "176400e44ca34baf", "quantize_int8": "57db81e04a41809a"}


def test_they_open_whole_and_keep_their_plan(tmp_path, capsys):
    project = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "project")
    for op in project.glob("src/ops/*/op.toml"):
        for header in re.findall(r'header = "(.*)"', op.read_text()):
            op.with_name(header).touch()
    status, plan, _ = run_json(capsys, "plan", "--project", project, "--targets", "release")
    assert (status, len(plan["targets"]), len(plan["jobs"]["wheels"])) == (0, 23, 8)
    assert any(
        re.search("_t[0-9a-f]{5}_", name) for name in plan["ops"]["int8_linear"]["sm90"]["built"]
    )
    texts = {op: json.dumps(fates, sort_keys=True).encode() for op, fates in plan["ops"].items()}
    assert {op: sha256(text).hexdigest()[:16] for op, text in texts.items()} == PLANS
