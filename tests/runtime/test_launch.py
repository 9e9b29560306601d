"""The launch path and its failures, under stand-in drivers. No pointer here is ever read."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

import archkiln as ak
from archkiln.compiler.binaries import read_kernels, split_image
from archkiln.emulator.driver import StandInHip
from archkiln.runtime import discovery
from archkiln.runtime.driver import DeviceInfo
from archkiln.runtime.module import module_of, use_served_gpu
from support.machines import MANIFEST
from support.projects import run_json
from support.stand_in_cuda import StandInCuda


@contextmanager
def using(driver):
    with module_of().using(driver):
        yield driver


def hip(*arches):
    launches = []
    driver = StandInHip(
        [DeviceInfo(f"Card {arch[:7]}", arch, 32) for arch in arches], launches.append
    )
    driver.launches = launches
    return driver


def linear(m=4096, n=4096, k=4096, **options):
    addresses = (1 << 20, 2 << 20, 3 << 20, 4 << 20, 5 << 20)
    ak.launch.int8_linear(
        *addresses, m, n, k, k, k, 1, n, ak.launch.BFLOAT16, ak.launch.BFLOAT16, **options
    )


def test_two_hip_devices_each_get_their_own_code():
    with using(hip("gfx1100", "gfx1201:sramecc-:xnack-")) as driver:
        linear(device=1, stream=77)
        assert driver.current == 0
        driver.current = 1
        linear(device=0)
        assert driver.current == 1
    seen = [(launch.device, launch.kernel.arch, launch.stream) for launch in driver.launches]
    assert seen == [(1, "gfx1201", 77)] * 2 + [(0, "gfx1100", 0)] * 2


@pytest.mark.parametrize("current", [[], [100], [555]])
def test_two_cuda_devices_leave_the_current_context_alone(current):
    with using(StandInCuda((9, 0), (8, 6))) as driver:
        driver.stack.extend(current)
        linear(device=0, stream=77)
        linear(device=1)
        assert driver.stack == current
    assert [(x.name, x.context, x.loaded_in, x.stream) for x in driver.launches[1::2]] == [
        ("int8_gemm_wgmma128x256_bfloat16", 100, 100, 77),
        ("int8_gemm_mma128x128_bfloat16", 101, 101, None),
    ]
    hopper, ampere = driver.launches[1::2]
    assert (hopper.grid, hopper.attributes, ampere.attributes) == ((132, 1, 1), {4: 2, 6: 1}, {})
    assert hopper.shared == hopper.shared_bytes > 48 * 1024
    assert driver.tensor_maps[0] == (5 << 20, [4096, 4096], [4096], [128, 128])
    for launch, arch in ((hopper, "sm_90a"), (ampere, "sm_80")):
        assert launch.name in read_kernels("cuda", dict(split_image("cuda", launch.image))[arch])


def test_images_load_once_and_only_when_needed():
    with using(StandInCuda((9, 0))) as driver:
        assert ak.supports("int8_linear", device=0)
        assert not driver.retained
        linear(m=0)
        assert not driver.images
        linear()
        linear()
    assert (len(driver.images), len(driver.launches), driver.retained) == (2, 4, [0])


def test_first_launches_from_many_threads():
    with using(hip("gfx1030")) as driver, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: linear(m=m), range(1, 65)))
    assert len(driver.launches) == 128


def test_a_second_thread_cannot_take_over_the_emulator():
    def enter():
        with ak.emulator.device("gfx1030"):
            return module_of().describe(-1).arch

    with ThreadPoolExecutor(1) as pool:
        with ak.emulator.device("gfx1201"):
            assert "another thread" in str(pool.submit(enter).exception())
            assert module_of().describe(-1).arch == "gfx1201"
        assert pool.submit(enter).result() == "gfx1030"


@pytest.mark.parametrize("order", [1, -1])
def test_an_unsupported_device_beside_a_good_one(order, monkeypatch, capsys):
    good, bad = (0, 1)[::order]
    with using(hip(*("gfx1100", "gfx90c")[::order])) as driver:
        with pytest.raises(
            ak.UnsupportedError,
            match=rf"int8_linear cannot run on device {bad} .*gfx90c.*serves gfx1030, ",
        ):
            linear(device=bad)
        assert not driver.launches
        assert "no code for gfx90c" in ak.supports("int8_linear", device=f"cuda:{bad}").reason
        assert ak.supports("int8_linear", device=good)
        linear(device=good)
        with pytest.raises(ak.UnsupportedError, match=r"no device 2: .* has 2"):
            linear(device=2)
    monkeypatch.setattr(discovery, "open_driver", {"hip": driver, "cuda": StandInCuda((7, 5))}.get)
    drivers = run_json(capsys, "info")[1]["drivers"]
    assert drivers["hip"]["devices"][good]["target"] == "gfx1100"
    assert "no code for gfx90c" in drivers["hip"]["devices"][bad]["reason"]
    assert "no code for sm75" in drivers["cuda"]["devices"][0]["reason"]


@pytest.mark.parametrize(
    ("arches", "used"),
    [("gfx90c gfx1100 gfx1201", 1), ("gfx1100 gfx90c", 0), ("gfx90c gfx90c", 0)],
)
def test_the_commands_take_the_first_gpu_that_is_served(monkeypatch, arches, used):
    current = [0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", arches.split().__len__)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    with using(hip(*arches.split())):
        use_served_gpu()
    assert current[-1] == used


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("cuInit", "cuInit"),
        (
            "cuModuleLoadData",
            r"cannot load quantize_int8.* built with nvcc 1\d.*supports CUDA 13\.2",
        ),
        ("cuFuncSetAttribute", "cannot load quantize_int8"),
        ("cuCtxPushCurrent_v2", "cuCtxPushCurrent"),
        ("cuTensorMapEncodeTiled", "cuTensorMapEncodeTiled"),
        (
            "cuLaunchKernelEx",
            r"cannot launch quantize_int8_plain_bfloat16 on device 0 \(Card, sm90\)",
        ),
    ],
)
def test_a_failed_driver_call_is_an_exception_and_can_be_retried(function, message):
    with using(StandInCuda((9, 0))) as driver:
        driver.failing[function] = 2
        with pytest.raises(ak.DriverError, match=message) as raised:
            linear()
        assert "CUDA_ERROR_PLANTED (2)" in str(raised.value)
        assert not driver.stack
        driver.failing.clear()
        linear()
    assert driver.launches[-1].name.startswith("int8_gemm")


def test_a_failed_hip_launch_restores_the_device():
    def fail(request):
        raise KeyError("planted")

    with using(hip("gfx1100", "gfx1200")) as driver:
        driver.execute = fail
        with pytest.raises(KeyError, match="planted"):
            linear(device=1)
    assert driver.current == 0


def test_a_runtime_that_is_too_old_says_what_it_lacks():
    with using(hip("gfx1100")) as driver:
        del driver.library.hipGetDevicePropertiesR0600
        with pytest.raises(ak.DriverError, match=r"has no hipGetDevicePropertiesR0600: .* ROCm 6"):
            linear()


@pytest.mark.parametrize(
    ("compiler", "version", "lacking", "reason"),
    [
        ("nvcc 13.0", 12090, "", "needs a driver for CUDA 13 .* CUDA 12.9.* the .cu12 wheel$"),
        ("nvcc 12.9", 11080, "", "needs a driver for CUDA 12 .* CUDA 11.8. Upgrade the driver$"),
        ("nvcc 12.9", 12000, "cuLaunchKernelEx", "has no cuLaunchKernelEx"),
        ("nvcc 12.9", 12000, "", "^$"),
        ("nvcc 13.1", 13000, "", "^$"),
    ],
)
def test_supports_info_and_the_launch_agree_about_an_old_driver(
    monkeypatch, capsys, compiler, version, lacking, reason
):
    monkeypatch.setitem(MANIFEST.data["compilers"], "cuda", compiler)
    with using(StandInCuda((9, 0), version=version)) as driver:
        vars(driver.library).pop(lacking, None)
        answer = ak.supports("int8_linear", device=0)
        assert re.search(reason, answer.reason)
        with nullcontext() if answer else pytest.raises(ak.UnsupportedError, match=reason):
            linear()
    assert len(driver.launches) == (2 if answer else 0)
    monkeypatch.setattr(discovery, "open_driver", {"hip": hip(), "cuda": driver}.get)
    (device,) = run_json(capsys, "info")[1]["drivers"]["cuda"]["devices"]
    assert (device["target"], device["reason"]) == ("sm90" if answer else None, answer.reason)


def test_nothing_is_launched_unless_every_step_can_be():
    with (
        using(hip("gfx1100")) as driver,
        pytest.raises(ak.UnsupportedError, match=r"bias must be aligned.*bias=2"),
    ):
        linear(bias=2)
    assert not driver.launches


def test_a_truncated_image_never_reaches_the_driver(tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(MANIFEST.folder, tmp_path / "images")
    (folder / "quantize_int8.fatbin").write_bytes(b"\x50\xed\x55\xba")
    monkeypatch.setattr(MANIFEST, "folder", folder)
    monkeypatch.setattr(module_of(), "_images", {})
    with (
        using(StandInCuda((9, 0))) as driver,
        pytest.raises(ak.ImageError, match="fatbin has 4 bytes"),
    ):
        linear()
    assert not driver.images
    status, info, _ = run_json(capsys, "info")
    assert status == 1
    assert "quantize_int8.fatbin has 4 bytes" in info["problems"][0]
