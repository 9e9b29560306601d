"""Every compiled instance runs against the reference. One that is never reached fails."""

import pytest

from archkiln.checks.checker import check_instance
from support.machines import EMULATED, MANIFEST, gpu_target, open_machine


def instances():
    for name, target in [("gpu", gpu_target()), *((name, name) for name in EMULATED)]:
        marks = [pytest.mark.gpu] if name == "gpu" else []
        for instance in MANIFEST.instances(target) if target else [{"name": "any"}]:
            yield pytest.param(name, instance, id=f"{name}-{instance['name']}", marks=marks)


@pytest.mark.parametrize(("where", "instance"), list(instances()))
def test_instance_matches_the_reference(where, instance):
    with open_machine(where) as machine:
        check_instance(machine, instance)
