"""Runs one compiled instance through its kernel's check."""

from typing import Any

import torch

from archkiln.checks.instances import CHECKS
from archkiln.checks.machine import Machine, open_machine
from archkiln.names import declared_name
from archkiln.runtime.module import HOST, module_of


def check_instance(machine: Machine, instance: dict[str, Any]) -> None:
    """`instance` is an entry of the manifest."""
    kernel, schedule = instance["kernel"], instance["schedule"]
    axes = {axis: _value_of(label) for axis, label in instance["axes"].items()}
    with module_of().pinned(f"{kernel}.{schedule}"), machine.launches() as ran:
        CHECKS[kernel](machine, declared_name(schedule), **axes)
    assert instance["name"] in ran, "its check never launched it"


def _value_of(label: str) -> Any:
    return int(label) if label.isdecimal() else getattr(torch, label) if "float" in label else label


class Checker:
    """Lives in a worker. `where` is "gpu", or a target to emulate."""

    def __init__(self, where: str) -> None:
        self._where = where
        if where != "gpu":
            torch.set_num_threads(1)

    def describe(self) -> dict[str, Any]:
        with open_machine(self._where) as machine:
            index = HOST if machine.emulator else torch.cuda.current_device()
            info, opened = module_of().describe(index), module_of().open(index)
            return {
                "torch": str(torch.__version__),
                "device": info.name,
                "arch": info.arch,
                "units": info.units,
                "emulated": bool(machine.emulator),
                "driver": f"{opened.driver.backend} {opened.driver.version()}",
                "target": opened.target["name"],
            }

    def check(self, instance: dict[str, Any]) -> None:
        torch.manual_seed(0)
        with open_machine(self._where) as machine:
            check_instance(machine, instance)
