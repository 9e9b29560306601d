import pytest
import torch

from archkiln.integrations import attention, devices
from support.machines import open_machine


@pytest.fixture(autouse=True)
def inference():
    devices.warn_once.cache_clear()
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "gfx1201"])
def kernels(request):
    with open_machine(request.param) as opened:
        yield opened


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), "cpu"])
def device(request):
    """The kernels on a GPU, or the reference."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def taken(monkeypatch):
    """The queries and keys of each attention call that became ours."""
    calls, real = [], attention.int8_attention

    def spy(q, k, v, **options):
        calls.append((q.shape[2], k.shape[2]))
        return real(q, k, v, **options)

    monkeypatch.setattr(attention, "int8_attention", spy)
    return calls
