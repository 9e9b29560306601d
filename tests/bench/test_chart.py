import json
from xml.etree import ElementTree

import pytest

from support.projects import run_json

TIMES = [{"archkiln": 2.0, "<b>$x$": 8.0}, {"archkiln": 4.0, "<b>$x$": 2.0}, {"archkiln": 1.0}]
RUN = {
    "device": "A card",
    "dtype": "float16",
    "suites": {"linear": {"results": [{"microseconds": times} for times in TIMES]}},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_results_are_drawn_with_their_mean_and_their_losses(tmp_path, capsys, encoding):
    (tmp_path / "run.json").write_text(json.dumps(RUN), encoding=encoding)
    options = ["--results", tmp_path / "run.json", "--chart", tmp_path / "speed.svg"]
    assert run_json(capsys, "bench", *options)[0] == 0
    texts = {
        text.strip() for text in ElementTree.parse(tmp_path / "speed.svg").getroot().itertext()
    }
    assert {"linear, against <b>$x$", "1.41x", "A card, float16"} <= texts
    assert (tmp_path / "speed.svg").read_text().count("#d62728") == 1


@pytest.mark.parametrize(
    ("saved", "chart", "cause"),
    [
        ("a table", "speed.svg", "is not what `bench --json` prints"),
        ('{"error": "no GPU"}', "speed.svg", "is not what `bench --json` prints"),
        (json.dumps(RUN | {"suites": {}}), "speed.svg", "nothing to chart"),
        (json.dumps(RUN).replace("4.0", "NaN"), "speed.svg", "a time is no positive number"),
        (json.dumps(RUN), "speed.txt", ".svg or .png"),
        (json.dumps(RUN), "absent/speed.svg", "folder that exists"),
    ],
)
def test_what_cannot_be_drawn_is_explained(tmp_path, capsys, saved, chart, cause):
    (tmp_path / "run.json").write_text(saved)
    options = ["--results", tmp_path / "run.json", "--chart", tmp_path / chart]
    assert cause in run_json(capsys, "bench", *options)[1]["error"]
