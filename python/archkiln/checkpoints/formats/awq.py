"""AutoAWQ's GEMM layout."""

import torch

from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, StoredLayer
from archkiln.nn import W4A16Linear

NAME = "awq"
_NIBBLE_OF_CHANNEL = [0, 4, 1, 5, 2, 6, 3, 7]
_WORDS_AT_ONCE = 256


def describe(entry: Entry) -> StoredLayer:
    config = entry.files.quantization_config
    version = str(config.get("version") or config.get("format") or "gemm").strip().lower()
    if version != "gemm":
        raise entry.lacking(f"AutoAWQ's {version!r}")
    k, words = entry.claim("qweight", "K", "N / 8", types=groups.WORDS)
    count, n = entry.claim("scales", "K / G", 8 * words)
    entry.claim("qzeros", count, words, types=groups.WORDS)

    def build(fetch: Fetch) -> W4A16Linear:
        nibbles = groups.unpack_words(fetch("qzeros")).view(count, words, 8)
        points = nibbles[..., _NIBBLE_OF_CHANNEL].flatten(1)
        stored = fetch("qweight")
        qweight = stored.new_empty((words, 2, 2, 2, k // 2), dtype=torch.int8)
        for part, rows in zip(
            stored.split(_WORDS_AT_ONCE, 1), qweight.split(_WORDS_AT_ONCE), strict=True
        ):
            # Nibble 4a + 2c + h holds channel 4c + 2h + a.
            pairs = groups.paired(part.contiguous().T.contiguous()).view(2, -1, k // 2, 2, 2)
            rows.copy_(pairs.permute(1, 4, 0, 3, 2))
        qweight = qweight.view(n, k // 2)
        return groups.from_zero_points(entry, fetch, qweight, fetch("scales"), points)

    settings = {"group_size": groups.group_size_of(entry, k, count)}
    return StoredLayer(entry, NAME, "w4a16", n, k, settings, build)
