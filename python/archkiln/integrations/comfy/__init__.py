"""archkiln as a comfy-kitchen backend, and as ComfyUI's attention."""

from archkiln.integrations.comfy.backend import NAME, disable, enable
from archkiln.integrations.comfy.override import with_attention

__all__ = ["NAME", "disable", "enable", "with_attention"]
