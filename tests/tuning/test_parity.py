"""Tuning chooses and launches in Python. That must be what the built extension does."""

import random

import pytest

import archkiln as ak
from archkiln.compiler.plan import load_project, make_plan
from archkiln.runtime.module import module_of
from archkiln.tuning.candidates import instance_of
from archkiln.tuning.dispatch import Dispatch
from archkiln.tuning.launcher import Launcher
from support.projects import REPOSITORY
from support.stand_in_cuda import StandInCuda


def int8_gemm(draw, m, k, n):
    strides = {"weight_stride": k, "weight_scale_stride": 1, "out_stride": n}
    return {"m": m, "k": k, "n": n, **strides, "out_dtype": draw.choice([1, 2])}


def w4a16_gemm(draw, m, k, n):
    options = {"dtype": draw.choice([1, 2]), "group_size": draw.choice([64, 128])}
    return {"m": m, "k": k, "n": n, "x_stride": k, **options}


@pytest.mark.parametrize("arguments", [int8_gemm, w4a16_gemm])
def test_choices_and_launches_agree_with_the_extension(arguments):
    matrix, launches = load_project(REPOSITORY)
    (target,) = matrix.select("sm90")
    dispatch = Dispatch(make_plan(matrix, launches, [target], arguments.__name__))
    kernel = launches[arguments.__name__].steps[0].kernel
    features = {name: int(name in target.features) for name in matrix.features}
    draw, driver, chosen = random.Random(0), StandInCuda((9, 0)), set()
    driver.stack.append(100)
    with module_of().using(driver):
        for _ in range(300):
            m, k, n = (int(2 ** draw.uniform(*powers)) for powers in ((0, 12), (3, 7), (4, 9)))
            given = {a.name: 1 << 20 if a.default is None else a.default for a in kernel.arguments}
            given |= arguments(draw, m, 128 * k, 64 * n)
            getattr(ak.launch, kernel.name)(**given, stream=7)
            built, maps = driver.launches.pop(), driver.tensor_maps[:]

            values = features | given | {"units": 132}
            schedule = dispatch.site(None, 0, kernel, values).today
            instance = instance_of(kernel, schedule, values, target, matrix)
            shared_bytes = instance.builds["sm90"].shared_bytes
            driver.tensor_maps.clear()
            Launcher(driver, instance.name, kernel.arguments, schedule, shared_bytes, built.image)(
                values, 7
            )
            assert (driver.launches.pop(), driver.tensor_maps) == (built, maps)
            driver.tensor_maps.clear()
            chosen.add(schedule.name)
    assert len(chosen) > 8
    assert chosen & {schedule.name for schedule in kernel.schedules if schedule.tuned}
