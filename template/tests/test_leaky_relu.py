import pytest
import torch
from my_kernels import reference
from my_kernels.ops import leaky_relu

import archkiln as ak


@pytest.fixture(params=["cuda", "gfx1030", "gfx1100", "gfx1200", "gfx1201"])
def device(request):
    """Where tensors go. Inside the emulator, CPU tensors run the shipped AMD machine code."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        yield "cuda"
        return
    if not (built := ak.supports("leaky_relu", package="my_kernels", target=request.param)):
        pytest.skip(built.reason)
    with ak.emulator.device(request.param, package="my_kernels") as gpu:
        yield "cpu"
    assert gpu.launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 129, 5001])
def test_matches_the_reference(device, count, dtype):
    x = torch.randn(count, generator=torch.Generator().manual_seed(count)).to(dtype)
    torch.testing.assert_close(leaky_relu(x.to(device), 0.2).cpu(), reference.leaky_relu(x, 0.2))


def test_works_under_torch_compile():
    torch.library.opcheck(torch.ops.my_kernels.leaky_relu.default, (torch.randn(3, 5).T, 0.2))
