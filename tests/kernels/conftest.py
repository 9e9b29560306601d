import pytest

from support.machines import open_machine


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "gfx1201"])
def kernels(request):
    """For what the wrapper decides, which is the same on every target."""
    with open_machine(request.param) as opened:
        yield opened


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "cpu", "gfx1201"])
def somewhere(request):
    """As `kernels`, and also the CPU reference."""
    with open_machine(request.param) as opened:
        yield opened
