"""archkiln as a comfy-kitchen backend, and as ComfyUI's attention."""

import archkiln.ops  # noqa: F401  Entering it by a submodule can deadlock with another thread.

# isort: split
from archkiln.integrations.comfy.backend import NAME, disable, enable
from archkiln.integrations.comfy.override import with_attention

__all__ = ["NAME", "disable", "enable", "with_attention"]
