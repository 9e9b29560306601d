import pytest
import torch

pytest.register_assert_rewrite("support", "archkiln.checks")

from support.machines import EMULATED, open_machine  # noqa: E402

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), *EMULATED])
def machine(request):
    """Somewhere that real kernels run: the GPU, or each emulated target."""
    with open_machine(request.param) as opened:
        yield opened


@pytest.fixture(params=[pytest.param("gpu", marks=pytest.mark.gpu), "cpu", *EMULATED])
def anywhere(request):
    """As `machine`, and also the CPU reference."""
    with open_machine(request.param) as opened:
        yield opened


@pytest.fixture
def gpu():
    with open_machine("gpu") as opened:
        yield opened
