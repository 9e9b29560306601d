"""The models and cases that `archkiln bench` times, at tiny sizes on the CPU references."""

from functools import partial

import pytest
import torch

from archkiln.bench.models import block, decode, unwrapped
from archkiln.bench.suites import norms
from archkiln.bench.suites.models import TOLERANCE

BLOCK = partial(block.contest, (70, 256, 2, 512), torch.bfloat16, "cpu")
DECODE = partial(decode.contest, (2, 256, 4, 384, 100, 9), torch.bfloat16, "cpu")
TRACED = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("make", [BLOCK, DECODE, partial(DECODE, quantize_head=True)])
def test_every_side_agrees_with_fp32_eager_and_compiled(make):
    torch.compiler.reset()
    with torch.inference_mode():
        contest = make()
        for side in contest.sides.values():
            for wrap in (unwrapped, TRACED):
                assert 0 < contest.error_of(side.build(wrap)()) < TOLERANCE
    assert contest.sides["archkiln"].held_bytes() < contest.sides["torch"].held_bytes()


@pytest.mark.parametrize("make", [BLOCK, DECODE])
def test_the_check_sees_a_side_that_skips_rope(make):
    def without_rope(run):
        return lambda kernels, *rest: run(kernels._replace(rope_=lambda *_: None), *rest)

    contest = make()
    assert contest.error_of(contest.sides["archkiln"].build(without_rope)()) > TOLERANCE


@pytest.mark.parametrize("form", [*norms.ROPE_FORMS, *norms.ADALN_FORMS])
def test_both_contenders_pass_the_check_of_a_small_op(form):
    case = (norms.rope_case if "rope" in form else norms.adaln_case)(
        form, (3, 5, 32), torch.float16, "cpu"
    )
    calls, error_of = case.make()
    assert len(calls) == 2
    assert all(error_of(call()) < case.tolerance for call in calls.values())
