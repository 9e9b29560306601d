"""Every op runs on the caller's stream, from any thread."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

from archkiln.workloads import WORKLOADS

pytestmark = pytest.mark.gpu


@pytest.fixture(params=WORKLOADS)
def call(request, gpu):
    workload = WORKLOADS[request.param]
    return workload.draw(*workload.shapes[0], dtype=torch.bfloat16, device=gpu.device)


def same(results, expected):
    return all(map(torch.equal, tree_leaves(results), tree_leaves(expected)))


def test_a_side_stream_behind_a_slow_producer(call):
    expected, source = call(), call.args[0].clone()
    call.args[0].zero_()
    torch.cuda.synchronize()

    def behind_a_slow_producer():
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
            call.args[0].copy_(source)
            return call()

    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(behind_a_slow_producer).result()
    torch.cuda.synchronize()
    assert same(results, expected)


def test_fresh_threads(call):
    expected = call()
    with ThreadPoolExecutor(4) as pool:
        assert all(same(results, expected) for results in pool.map(lambda _: call(), range(32)))
