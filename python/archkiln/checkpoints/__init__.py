"""Reads and writes quantized checkpoints in their public formats. Nothing is ever unpickled."""

# First, so that two threads take the import locks in the same order.
import archkiln.nn  # noqa: F401

# isort: split
from archkiln.checkpoints.errors import CheckpointError
from archkiln.checkpoints.loading import load
from archkiln.checkpoints.planning import LoadReport
from archkiln.checkpoints.reading import Checkpoint
from archkiln.checkpoints.saving import save
from archkiln.checkpoints.stored import StoredLayer

__all__ = ["Checkpoint", "CheckpointError", "LoadReport", "StoredLayer", "load", "save"]
