import copy
import pickle

import pytest
import torch

import archkiln as ak
from archkiln.checks.w4a16 import TOLERANCE, layer, shuffled
from archkiln.reference import w4a16 as reference
from support.machines import Machine

CPU = Machine("cpu", "cpu")
N, K, GROUP = 24, 192, 64


def packed(machine, order):
    g_idx = {
        "none": None,
        "sorted": torch.arange(K, dtype=torch.int32, device=machine.device) // GROUP,
        "shuffled": shuffled(machine, K) // GROUP,
    }[order]
    return layer(machine, N, K, GROUP) | {"g_idx": g_idx}


@pytest.fixture(params=["none", "sorted", "shuffled"])
def order(request):
    return request.param


@pytest.mark.parametrize("m", [1, 40])
def test_g_idx_names_the_group_of_each_column(anywhere, m):
    tensors, x = packed(anywhere, "shuffled"), anywhere.randn(m, K)
    scales, zeros = (tensors[name][tensors["g_idx"]].T.double() for name in ("wscales", "wzeros"))
    weight = (reference.unpack(tensors["qweight"]).double() - 8) * scales + zeros
    exact = x.double() @ weight.T + tensors["bias"]
    out = ak.nn.W4A16Linear.from_packed(**tensors)(x)
    assert (out - exact).norm() <= TOLERANCE[x.dtype] * exact.norm()


@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_from_float_is_close_to_the_float_layer(anywhere, group_size):
    linear, x = torch.nn.Linear(256, 24, device=anywhere.device), anywhere.randn(2, 3, 256)
    with torch.no_grad():
        linear.weight[0] = 0
        linear.weight[1:] += 0.0625  # from 0 to 0.125, which wastes half of the symmetric codes
    before, expected = linear.weight.clone(), linear(x.float())
    errors = []
    for symmetric in (True, False):
        out = ak.nn.W4A16Linear.from_float(linear, group_size, symmetric)(x)
        assert (out.dtype, out.shape) == (torch.bfloat16, (2, 3, 24))
        errors.append((out - expected).square().mean().sqrt())
    noise = (256 / 12) ** 0.5  # of a sum, for a step of one
    assert errors[0] < 1.3 * noise * 0.125 / 7.5
    assert errors[1] < 1.3 * noise * 0.125 / 15
    assert torch.equal(linear.weight, before)


def test_state_dict_is_natural_and_loads_back(anywhere, order):
    tensors, x = packed(anywhere, order), anywhere.randn(2, K)
    given = {name: t.clone() for name, t in tensors.items() if isinstance(t, torch.Tensor)}
    module = ak.nn.W4A16Linear.from_packed(**tensors)
    state = torch.nn.Sequential(module).state_dict()
    assert set(state) == {f"0.{name}" for name in given}
    assert all(torch.equal(state[f"0.{name}"], tensor) for name, tensor in given.items())
    assert all(torch.equal(tensors[name], tensor) for name, tensor in given.items())
    for assign in (False, True):
        other = ak.nn.W4A16Linear.from_packed(
            **packed(anywhere, order.replace("sorted", "shuffled"))
        )
        torch.nn.Sequential(other).load_state_dict(state, assign=assign)
        assert other.qweight.shape == module.qweight.shape
        assert torch.equal(other(x), module(x))
        assert all(torch.equal(state[f"0.{name}"], tensor) for name, tensor in given.items())


def test_one_copy_of_the_weights(order):
    tensors = packed(CPU, order)
    module = ak.nn.W4A16Linear.from_packed(**tensors)
    held = sum(t.nbytes for t in (*module.parameters(), *module.buffers()))
    assert held <= sum(t.nbytes for t in tensors.values() if torch.is_tensor(t)) + 4 * K
    assert (module.qweight.data_ptr() == tensors["qweight"].data_ptr()) == (order != "shuffled")


def test_copies_and_moves(anywhere, order):
    module, x = ak.nn.W4A16Linear.from_packed(**packed(anywhere, order)), anywhere.randn(2, K)
    expected = module(x)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin.qweight.data_ptr() != module.qweight.data_ptr()
        assert torch.equal(twin.to("cpu").to(anywhere.device)(x), expected)
    halved = module.to(torch.float16)(x.half())
    assert halved.dtype == torch.float16
    assert (halved - expected).norm() < 0.006 * expected.norm()


def test_an_offloader_may_put_in_either_layout(order):
    module, x = ak.nn.W4A16Linear.from_packed(**packed(CPU, order)), CPU.randn(2, K)
    expected, state = module(x), module.state_dict()
    held = dict((*module.named_parameters(), *module.named_buffers()))
    for tensors in (held, state):
        empty = copy.deepcopy(module).to("meta")
        for name, tensor in tensors.items():
            (empty._parameters if name in empty._parameters else empty._buffers)[name] = tensor
        assert torch.equal(empty(x), expected)
        assert torch.equal(empty.state_dict()["qweight"], state["qweight"])


@pytest.mark.parametrize("assign", [False, True])
def test_a_layer_made_on_the_meta_device_loads(order, assign):
    tensors, x = packed(CPU, order), CPU.randn(2, K)
    module = ak.nn.W4A16Linear.from_packed(**tensors)
    shapes = {name: t.to("meta") if torch.is_tensor(t) else t for name, t in tensors.items()}
    for empty in (ak.nn.W4A16Linear.from_packed(**shapes), copy.deepcopy(module).to("meta")):
        assert empty(x.to("meta")).shape == (2, N)
        (empty if assign else empty.to_empty(device="cpu")).load_state_dict(
            module.state_dict(), assign=assign
        )
        assert torch.equal(empty(x), module(x))


def test_a_partial_load_keeps_the_weights():
    tensors, x = packed(CPU, "shuffled"), CPU.randn(2, K)
    module = ak.nn.W4A16Linear.from_packed(**tensors)
    expected = module(x)
    module.load_state_dict({"bias": tensors["bias"]}, strict=False)
    assert torch.equal(module(x), expected)


@pytest.mark.parametrize(
    "g_idx", [torch.zeros(K, dtype=torch.int32), torch.arange(K) // GROUP + 1, torch.arange(5)]
)
def test_a_bad_g_idx_is_refused_at_load(g_idx):
    tensors = packed(CPU, "shuffled")
    with pytest.raises(ValueError, match="g_idx should"):
        ak.nn.W4A16Linear.from_packed(**tensors | {"g_idx": g_idx})
    module = ak.nn.W4A16Linear.from_packed(**tensors)
    with pytest.raises(ValueError, match="g_idx should"):
        module.load_state_dict(module.state_dict() | {"g_idx": g_idx})
