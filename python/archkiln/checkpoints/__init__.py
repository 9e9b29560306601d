"""Reads and writes quantized checkpoints in their public formats. Nothing is ever unpickled."""

from archkiln.checkpoints.files import CheckpointError
from archkiln.checkpoints.loading import load
from archkiln.checkpoints.planning import LoadReport
from archkiln.checkpoints.reading import Checkpoint
from archkiln.checkpoints.saving import save
from archkiln.checkpoints.stored import StoredLayer

__all__ = ["Checkpoint", "CheckpointError", "LoadReport", "StoredLayer", "load", "save"]
