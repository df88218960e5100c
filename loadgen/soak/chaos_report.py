"""What a chaos soak adds to the report."""

from loadgen.report.page import Section, Table
from loadgen.soak.chaos import Chaos, Fault
from loadgen.soak.config import RANKS, SUPERVISOR

PAUSE_TARGETS_S = {"kill": 2, "freeze": 10}


def longest_pauses(chaos: Chaos) -> dict[str, float]:
    """The longest pause for each kind of fault. Only faults that left a spare worker count."""
    pauses: dict[str, float] = {}
    for fault in chaos.faults:
        if fault.had_spare:
            pauses[fault.kind] = max(pauses.get(fault.kind, 0), fault.longest_pause_s)
    return pauses


def pause_tiles(chaos: Chaos) -> list[tuple[str, str, str]]:
    return [("Faults", str(len(chaos.faults)), f"of {chaos.planned} planned")] + [
        (f"Longest pause, {kind}", f"{pause:.1f} s", f"the target is {PAUSE_TARGETS_S[kind]} s")
        for kind, pause in longest_pauses(chaos).items()
    ]


def pause_notes(chaos: Chaos) -> list[str]:
    slow = sum(f.had_spare and f.longest_pause_s > PAUSE_TARGETS_S[f.kind] for f in chaos.faults)
    cause = "A pause includes recomputing the lost KV, so it depends on the machine, and fails no soak."
    return [f"Faults that paused a stream for longer than the target: {slow}. {cause}"] if slow else []


def fault_section(chaos: Chaos) -> Section:
    head = ["Fault", "At", "Its requests", "Longest pause", "Longest TTFT", "Noticed", "Replaced"]
    about = "In seconds. A pause is an ITL. Pauses and TTFTs cover every request under way, on any worker."
    return Section("Faults", about, Table(head, [_row(fault) for fault in chaos.faults]))


def _row(fault: Fault) -> list[str]:
    part = {RANKS: f" rank {','.join(map(str, fault.ranks))}", SUPERVISOR: " supervisor"}.get(
        fault.target, ""
    )
    times = [fault.longest_pause_s, fault.longest_first_token_s, fault.noticed_s, fault.replaced_s]
    return [
        f"{fault.kind} {fault.worker}{part}" + " (no spare)" * (not fault.had_spare),
        f"{fault.at_s:,.0f}",
        str(fault.requests),
        *(f"{seconds:.1f}" if seconds else "–" for seconds in times),
    ]
