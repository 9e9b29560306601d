"""Which calls the default takes, against the measured table in the docs."""

import re
from pathlib import Path

import torch

from archkiln.integrations.attention import attend, is_faster
from integrations.measure import LENGTHS, VARIANTS

PAGE = Path(__file__).parents[2] / "docs/benchmarks.md"


def is_taken(length, heads, kv_heads, head_dim, masking, queries=None, keys=None):
    with torch.device("meta"):
        q = torch.empty(1, heads, queries or length, head_dim)
        k = torch.empty(1, kv_heads, keys or length, head_dim)
        masks = {"keys": torch.empty(1, length), "scores": torch.empty(length, length)}
    return is_faster(q, k, masks.get(masking), masking == "causal")


def test_the_default_takes_the_bold_cells_and_none_is_a_loss():
    section = PAGE.read_text().split("### Attention inside a model")[1].split("\n#")[0]
    rows = [re.findall(r"(\*\*)?(\d\.\d\d)\b", line) for line in section.splitlines()]
    rows = [row for row in rows if len(row) == len(LENGTHS)]
    for variant, row in zip(VARIANTS, rows, strict=True):
        for length, (bold, ratio) in zip(LENGTHS, row, strict=True):
            assert is_taken(length, *variant) == bool(bold), (variant, length)
            assert not bold or float(ratio) > 1


def test_the_default_never_runs_the_cpu_reference():
    q = torch.empty(1, 1, 1, 128).expand(1, 32, 8192, 128)
    assert is_faster(q, q, None, False)
    assert attend(q, q, q, None, False, None, None) is None
