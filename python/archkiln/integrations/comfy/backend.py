"""Puts our ops first in comfy-kitchen's registry, and takes them out again."""

from types import SimpleNamespace

import comfy_kitchen

from archkiln.integrations.comfy import bypasses, int8_ops, low_bit_ops, norm_ops
from archkiln.integrations.comfy.constraints import NAME as NAME
from archkiln.integrations.comfy.constraints import constraints_of
from archkiln.integrations.comfy.selection import selection


def enable() -> None:
    """Gives archkiln every comfy-kitchen call that it can serve, in the whole process.

    The other calls fall through to the next backend, as before.
    """
    registry = comfy_kitchen.registry
    ops = {**int8_ops.OPS, **low_bit_ops.OPS, **norm_ops.OPS}
    known = registry.list_backends()["eager"]["capabilities"]  # fewer in older versions
    ops = {name: op for name, op in ops.items() if name in known}
    if registry.get_constraints("hip", "int8_linear_modulated") is not None:
        del ops["int8_linear_modulated"]  # theirs is fused, where ours makes one more pass
    functions = SimpleNamespace(**{name: op.run for name, op in ops.items()})
    registry.register(NAME, functions, {name: constraints_of(op) for name, op in ops.items()})
    registry.enable(NAME)
    registry.set_priority([NAME, *_other_backends()])
    bypasses.redirect()


def disable() -> None:
    """Undoes `enable`. comfy-kitchen cannot forget a backend, so it lists ours as disabled."""
    bypasses.restore()
    comfy_kitchen.registry.disable(NAME)
    comfy_kitchen.registry.set_priority(_other_backends())


def _other_backends() -> list[str]:
    return [name for name in selection().priority if name != NAME]
