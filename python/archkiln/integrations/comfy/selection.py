"""How comfy-kitchen's registry is set to choose a backend."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from comfy_kitchen import registry


class Selection(NamedTuple):
    priority: Sequence[str]
    registered: Collection[str]
    disabled: Collection[str]
    preferred: str | None  # by this thread's use_backend


def selection() -> Selection:
    if hasattr(registry, "selection_state"):
        return Selection(*registry.selection_state())
    # Before 0.2.43 there is no public way to ask.
    preferred = getattr(registry._thread_local, "backend_override", None)
    return Selection(registry._priority, registry._backends, registry._disabled, preferred)
