"""AutoAWQ's GEMM layout."""

import torch

from archkiln.checkpoints.documents import Document, word
from archkiln.checkpoints.formats import groups
from archkiln.checkpoints.stored import Entry, Fetch, StoredLayer
from archkiln.nn import W4A16Linear

NAME = "awq"
_NIBBLE_OF_CHANNEL = [0, 4, 1, 5, 2, 6, 3, 7]
_WORDS_AT_ONCE = 256


def describe(entry: Entry, config: Document) -> StoredLayer:
    groups.check_method(entry, config, "AutoAWQ", NAME)
    for key in ("version", "format", "checkpoint_format"):
        if (version := word(config.get(key) or "gemm")) != "gemm":
            raise entry.lacking(f"AutoAWQ's {version!r}")
    if word(config.get("backend")) == "llm-awq":
        raise entry.lacking("llm-awq")
    k, words = entry.claim("qweight", "K", "N / 8", types=groups.WORDS)
    count, n = entry.claim("scales", "K / G", 8 * words)
    entry.claim("qzeros", count, words, types=groups.WORDS)
    grouping = groups.grouping_of(entry, config, k, count, None)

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
        return groups.from_zero_points(entry, fetch, qweight, fetch("scales"), points, grouping)

    return StoredLayer(entry, NAME, "w4a16", n, k, {"group_size": grouping.size}, build)
