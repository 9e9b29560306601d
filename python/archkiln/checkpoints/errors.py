"""What a checkpoint that cannot be read or written raises."""

from collections.abc import Sequence

from archkiln.errors import ArchkilnError


class CheckpointError(ArchkilnError):
    """A checkpoint is damaged, is in a format that we lack, or does not fit the model."""


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
