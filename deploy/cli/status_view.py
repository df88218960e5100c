"""Draws a cluster for `baton status`. It reads the JSON of any release, so newer keys may be missing."""

import math
import time
from collections import Counter, defaultdict, deque

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from cluster.config.settings import FLEXIBLE, roles_in
from cluster.control.rollouts import describe
from deploy.cli.client import printable
from protos.admin_pb2 import RolloutStatus

DECISIONS_SHOWN = 5
TREND_LENGTH = 60
WEIGHTS_SHOWN = 7
_BARS = "·▁▂▃▄▅▆▇█"
_STATE_STYLES = {"ready": "green", "starting": "yellow", "draining": "magenta"}


class Trends:
    """Each pool's queue and size at the latest refreshes."""

    def __init__(self) -> None:
        self._series: dict[tuple[str, str], deque[int]] = defaultdict(lambda: deque(maxlen=TREND_LENGTH))

    def add(self, cluster: dict) -> None:
        for role, workers in _workers_by_role(cluster).items():
            self._series[role, "waiting"].append(sum(worker["waiting"] for worker in workers))
            self._series[role, "ready"].append(sum(worker["state"] == "ready" for worker in workers))

    def lines(self, role: str) -> list[Text]:
        return [
            Text(f"  {name:<8}{_sparkline(values)} peak {max(values)}", "cyan", no_wrap=True)
            for (pool, name), values in self._series.items()
            if pool == role
        ]


def render_status(cluster: dict, trends: Trends | None = None) -> RenderableType:
    pools = {pool["role"]: pool for pool in cluster.get("pools", [])}
    by_role = _workers_by_role(cluster)
    parts: list[RenderableType] = [_text(cluster["model"], "bold")]
    parts += _rollout_lines(cluster.get("rollout") or {})
    if FLEXIBLE in pools:
        parts += [_text(_load_line(FLEXIBLE, cluster["workers"])), *_scaling_lines(pools[FLEXIBLE])]
    for role, workers in by_role.items():
        parts.append(_text(_load_line(role, workers)))
        parts += _scaling_lines(pools[role]) if role in pools else []
        parts += trends.lines(role) if trends else []
    if not by_role:
        parts.append("no workers")
    if held := cluster["waiting_for_worker"]:
        parts.append(_text(f"{held} waiting for a worker", "yellow"))
    if cluster["workers"]:
        parts += ["", _worker_table([worker for workers in by_role.values() for worker in workers])]
    parts += _fallback_lines(by_role.get("prefill", []))
    if decisions := cluster.get("decisions"):
        parts += ["", _decision_table(decisions[-DECISIONS_SHOWN:])]
    return Group(*parts)


def size_of(pool: dict) -> str:
    least, most = pool["min_workers"], pool["max_workers"]
    return f"fixed at {most}" if least == most else f"target {pool['target_workers']} of {least}:{most}"


def _workers_by_role(cluster: dict) -> dict[str, list[dict]]:
    workers = sorted(cluster["workers"], key=lambda worker: worker["id"])
    roles = {role for part in [*cluster.get("pools", []), *workers] for role in roles_in(part["role"])}
    return {
        role: [worker for worker in workers if worker["role"] == role]
        for role in sorted(roles, key=lambda role: (role != "prefill", role))
    }


def _load_line(role: str, workers: list[dict]) -> str:
    if not workers:
        return f"{role}: no workers"
    ready = sum(worker["state"] == "ready" for worker in workers)
    waiting, running, held, pages = (
        sum(worker[key] for worker in workers)
        for key in ("waiting", "running", "kv_pages_held", "kv_pages_total")
    )
    use = held / pages if pages else 0
    return (
        f"{role}: {ready} of {len(workers)} ready, {waiting} waiting, {running} running, {use:.0%} of KV held"
    )


def _scaling_lines(pool: dict) -> list[Text]:
    lines = [_text(f"  {size_of(pool)}, demand for {pool['demand']:.1f} workers", "dim")]
    if count := pool["unplaced_workers"]:
        lines.append(_text(f"  {count} cannot be placed: {pool['unplaced_reason']}", "yellow"))
    if failure := pool.get("start_failure"):
        lines.append(_text(f"  workers fail to start: {failure}", "red"))
    return lines


def rollout_line(rollout: dict) -> str:
    return describe(RolloutStatus(model=rollout["model"], state=rollout["state"], detail=rollout["detail"]))


def _rollout_lines(rollout: dict) -> list[Text]:
    if rollout.get("state", "") in ("", "done"):
        return []
    return [_text(rollout_line(rollout), "red" if rollout["state"] == "failed" else "cyan")]


def _worker_table(workers: list[dict]) -> Table:
    cached = ["cached"] if any(worker.get("kv_pages_cached") for worker in workers) else []
    channels = ["channels"] if any(worker.get("kv_channels") for worker in workers) else []
    weights = ["weights"] if any(worker.get("weights") for worker in workers) else []
    role = ["role"] if any(not worker["id"].startswith(worker["role"]) for worker in workers) else []
    table = _table(
        *(Column(name, overflow="fold") for name in ("worker", *role, "state", "node", "device", *weights)),
        *(
            Column(name, justify="right", overflow="fold")
            for name in ("tp", "waiting", "running", "KV pages", *cached, *channels)
        ),
    )
    for worker in workers:
        table.add_row(
            *(_text(worker[key]) for key in ("id", *role)),
            _text(worker["state"], _STATE_STYLES.get(worker["state"], "")),
            *(_text(worker[key]) for key in ("node", "device")),
            *(_text(worker["weights"][:WEIGHTS_SHOWN]) for _ in weights),
            *(_text(worker[key]) for key in ("tp", "waiting", "running")),
            f"{worker['kv_pages_held']}/{worker['kv_pages_total']}",
            *(_text(worker["kv_pages_cached"]) for _ in cached),
            *(_text(_transports(worker["kv_channels"])) for _ in channels),
        )
    return table


def _transports(channels: list[dict]) -> str:
    counts = Counter(channel["transport"] for channel in channels)
    return ", ".join(f"{count} {transport}" for transport, count in sorted(counts.items(), reverse=True))


def _fallback_lines(prefill_workers: list[dict]) -> list[Text]:
    """One line for each pair of workers that could have used NCCL, but does not."""
    lines = {
        f"KV from {worker['id']} to {channel['peer']} goes through host memory: {channel['fallback']}"
        for worker in prefill_workers
        for channel in worker.get("kv_channels", [])
        if channel["fallback"]
    }
    return [_text(line, "yellow") for line in sorted(lines)]


def _decision_table(decisions: list[dict]) -> Table:
    table = _table(*(Column(name, no_wrap=True) for name in ("time", "pool", "workers")), Column("why"))
    for decision in decisions:
        table.add_row(
            time.strftime("%H:%M:%S", time.localtime(decision["unix_time"])),
            _text(decision["role"]),
            _text(f"{decision['from_workers']} to {decision['to_workers']}"),
            _text(decision["reason"]),
        )
    return table


def _table(*columns: Column) -> Table:
    return Table(*columns, box=None, pad_edge=False, padding=(0, 1, 0, 0))


def _text(value: object, style: str = "") -> Text:
    return Text(printable(str(value)), style)


def _sparkline(values: deque[int]) -> str:
    peak = max(values) or 1
    return "".join(_BARS[math.ceil(value * (len(_BARS) - 1) / peak)] for value in values).rjust(TREND_LENGTH)
