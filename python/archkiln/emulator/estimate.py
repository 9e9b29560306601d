"""Estimates a launch's speed from what some of its workgroups executed."""

import math
from dataclasses import dataclass
from fnmatch import fnmatch

from archkiln.emulator.counters import Counters
from archkiln.emulator.dispatch import MAX_LDS_BYTES, Dim3, waves_per_workgroup
from archkiln.emulator.errors import InvalidLaunchError
from archkiln.emulator.program import Kernel

__all__ = ["CARDS", "Card", "Counters", "Estimate", "estimate"]

_SIMDS_PER_CU = 2
_MAX_WAVES_PER_SIMD = 16
_LDS_GRANULE = 512
_LDS_BYTES_PER_CU_CYCLE = 32 * 4  # 32 banks of one word
_WORKGROUP_PROCESSOR_MODE = 1 << 29


@dataclass(frozen=True)
class Card:
    """A target's reference card. docs/emulator.md gives the source of each figure."""

    name: str
    compute_units: int
    boost_hertz: float
    memory_bytes_per_second: float
    vgprs_per_simd: int
    vgpr_granule: int


CARDS = {
    "gfx1030": Card("Radeon RX 6900 XT", 80, 2.25e9, 512e9, 1024, 16),
    "gfx1100": Card("Radeon RX 7900 XTX", 96, 2.5e9, 960e9, 1536, 24),
    "gfx1200": Card("Radeon RX 9060 XT", 32, 3.13e9, 320e9, 1536, 24),
    "gfx1201": Card("Radeon RX 9070 XT", 64, 2.97e9, 640e9, 1536, 24),
}
_FAMILIES = {"gfx103[0-6]": "gfx1030", "gfx11[05][0-3]": "gfx1100"}


def reference_card(arch: str) -> Card | None:
    """A sibling runs as its family's card, and its estimates are for that card."""
    family = next((name for pattern, name in _FAMILIES.items() if fnmatch(arch, pattern)), arch)
    return CARDS.get(family)


@dataclass(frozen=True)
class Estimate:
    """A model's figures for the whole grid. None of them is a measurement."""

    card: str
    #: The longest of the issue, LDS and memory times, and which of the three that is.
    seconds: float
    bound: str
    matrix_share: float
    matrix_cycles: int
    issue_cycles: int
    scalar_instructions: int
    lds_bytes: int
    global_bytes_read: int
    global_bytes_written: int
    #: The share of the bytes read that came by 128-bit loads.
    wide_load_share: float
    median_load_lead: int
    #: Resident waves a SIMD, of 16, and whether "registers", "lds" or "waves" limit them.
    waves_per_simd: float
    occupancy_limit: str


def _round_up(value: int, granule: int) -> int:
    return -(-value // granule) * granule


def _resident_workgroups(
    kernel: Kernel, card: Card, cus: int, waves: int, lds_bytes: int
) -> tuple[int, str]:
    """How many workgroups `cus` compute units hold at once, and what limits that."""
    simds = cus * _SIMDS_PER_CU
    waves_by_registers = card.vgprs_per_simd // _round_up(max(kernel.vgprs, 1), card.vgpr_granule)
    limits = {
        "waves": _MAX_WAVES_PER_SIMD * simds // waves,
        "registers": waves_by_registers * simds // waves,
    }
    if lds_bytes:
        limits["lds"] = cus * MAX_LDS_BYTES // _round_up(lds_bytes, _LDS_GRANULE)
    limit = min(limits, key=limits.__getitem__)
    if not limits[limit]:
        raise InvalidLaunchError(f"{kernel.label}: one workgroup exceeds the card's {limit}")
    return limits[limit], limit


def estimate(
    kernel: Kernel,
    counters: Counters,
    workgroups_run: int,
    grid: Dim3,
    block: Dim3,
    dynamic_lds_bytes: int,
) -> Estimate:
    """Scales `counters`, which came from `workgroups_run` workgroups, up to the whole grid."""
    if (card := reference_card(kernel.arch)) is None:
        raise InvalidLaunchError(f"{kernel.label}: the target has no reference card")
    if workgroups_run < 1:
        raise ValueError("an estimate needs at least one workgroup to have run")
    workgroups, waves = math.prod(grid), waves_per_workgroup(block)
    scale = workgroups / workgroups_run
    # A workgroup lives on one processor: a pair of compute units, or one alone in CU mode.
    cus = 2 if kernel.descriptor.rsrc1 & _WORKGROUP_PROCESSOR_MODE else 1
    lds_bytes = kernel.static_lds_bytes + dynamic_lds_bytes
    resident, occupancy_limit = _resident_workgroups(kernel, card, cus, waves, lds_bytes)

    # The busiest processor sets the time, so a last, partial round counts in full.
    rounds = math.ceil(workgroups / (card.compute_units // cus))
    busy_simds = min(cus * _SIMDS_PER_CU, waves * min(resident, rounds))
    seconds_per_cycle = rounds / workgroups_run / card.boost_hertz
    # Caches are taken to be perfect: no byte crosses the memory bus twice.
    requested = (counters.global_bytes_read + counters.global_bytes_written) * scale
    times = {
        "issue": counters.issue_cycles / busy_simds * seconds_per_cycle,
        "lds": counters.lds_bytes / (cus * _LDS_BYTES_PER_CU_CYCLE) * seconds_per_cycle,
        "memory": min(requested, counters.footprint_bytes) / card.memory_bytes_per_second,
    }
    bound = max(times, key=times.__getitem__)
    return Estimate(
        card=card.name,
        seconds=times[bound],
        bound=bound,
        matrix_share=counters.matrix_cycles / max(counters.issue_cycles, 1),
        matrix_cycles=round(counters.matrix_cycles * scale),
        issue_cycles=round(counters.issue_cycles * scale),
        scalar_instructions=round(counters.scalar_instructions * scale),
        lds_bytes=round(counters.lds_bytes * scale),
        global_bytes_read=round(counters.global_bytes_read * scale),
        global_bytes_written=round(counters.global_bytes_written * scale),
        wide_load_share=(
            counters.global_load_bytes_by_width[128] / max(counters.global_bytes_read, 1)
        ),
        median_load_lead=counters.median_load_lead,
        waves_per_simd=resident * waves / (cus * _SIMDS_PER_CU),
        occupancy_limit=occupancy_limit,
    )
