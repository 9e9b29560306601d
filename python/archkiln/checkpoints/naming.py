"""How the names in a file lead to the names in a model."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator

from archkiln.checkpoints.errors import CheckpointError
from archkiln.checkpoints.wrappers import without_wrappers

_DOUBLE, _SINGLE = r"((?:^|\.)transformer_blocks\.\d+)", r"((?:^|\.)single_transformer_blocks\.\d+)"
# Nunchaku's names for the parts of a Flux block, and diffusers'.
_RENAMED = [
    (_DOUBLE, "qkv_proj", "attn.to_qkv"),
    (_DOUBLE, "qkv_proj_context", "attn.add_qkv_proj"),
    (_DOUBLE, "out_proj", "attn.to_out.0"),
    (_DOUBLE, "out_proj_context", "attn.to_add_out"),
    (_DOUBLE, "mlp_fc1", "ff.net.0.proj"),
    (_DOUBLE, "mlp_fc2", "ff.net.2"),
    (_DOUBLE, "mlp_context_fc1", "ff_context.net.0.proj"),
    (_DOUBLE, "mlp_context_fc2", "ff_context.net.2"),
    (_DOUBLE, "(norm_(?:added_)?[qk])", r"attn.\2"),
    (_SINGLE, "qkv_proj", "attn.to_qkv"),
    (_SINGLE, "mlp_fc1", "proj_mlp"),
    (_SINGLE, r"(?:out_proj|attn\.to_out)", "proj_out.linears.0"),
    (_SINGLE, "mlp_fc2", "proj_out.linears.1"),
    (_SINGLE, "(norm_[qk])", r"attn.\2"),
]
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "add_qkv_proj": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


def spellings(name: str) -> Iterator[str]:
    """The name of a module, and then what a plain model or diffusers calls it."""
    yield name
    yield without_wrappers(name)
    for block, theirs, ours in _RENAMED:
        renamed, count = re.subn(rf"{block}\.{theirs}$", rf"\1.{ours}", name)
        if count:
            yield renamed


def unfused(name: str) -> list[str]:
    """The layers whose rows a fused one holds, in order."""
    parent, dot, leaf = name.rpartition(".")
    return [parent + dot + part for part in _FUSED.get(leaf, ())]


def column_part(name: str) -> tuple[str, int] | None:
    """The SplitLinear that this is a part of, and which part."""
    match = re.fullmatch(r"(.+)\.linears\.(\d+)", name)
    return (match[1], int(match[2])) if match else None


def translator(
    stored: Collection[str], wanted: Collection[str], prefix: str | None, where: object
) -> Callable[[str], str | None]:
    """From a stored name to the model's, or to None if it lies outside the prefix.

    A file can hold more than the model (`model.diffusion_model.`), or its body (GPT-2's).
    """
    if prefix is not None:
        dropped, added = prefix.removesuffix(".") + "." if prefix else "", ""
        if not any(key.startswith(dropped) for key in stored):
            raise CheckpointError(f"{where}: no key starts with {dropped!r}")
    else:
        votes = Counter((start, "") for start in _starts(stored, wanted))
        votes.update(("", start) for start in _starts(wanted, stored) if start)
        most = max(votes.values(), default=0)
        best = sorted(pair for pair, count in votes.items() if count == most) or [("", "")]
        if len(best) > 1 and best[0] != ("", ""):
            starts = " and ".join(repr(dropped or added) for dropped, added in best[:2])
            raise CheckpointError(
                f"{where}: the prefixes {starts} fit equally well; pass prefix= for the file's, "
                "or load the model's submodule"
            )
        dropped, added = best[0]
    return lambda name: added + name.removeprefix(dropped) if name.startswith(dropped) else None


def _starts(keys: Collection[str], ends: Collection[str]) -> Iterator[str]:
    """Whatever can be taken off the front of a key to leave one of `ends`."""
    for key in keys:
        for cut in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[cut:] in ends:
                yield key[:cut]
