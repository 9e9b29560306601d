"""One module an op. Its `CHECKS` are named after kernels, and each runs one instance through
ragged cases: check(machine, schedule, **template_axes)."""

from importlib import import_module
from pkgutil import iter_modules

MODULES = [import_module(f"{__name__}.{found.name}") for found in iter_modules(__path__)]
CHECKS = {check.__name__: check for module in MODULES for check in module.CHECKS}
