"""How much memory this machine can give a process."""

from collections.abc import Iterator
from pathlib import Path

import psutil


def available_host_bytes(root: Path = Path("/")) -> int:
    """What this process could still take, within the limits of its container."""
    return min([psutil.virtual_memory().available, *_cgroup_room(root)])


def _cgroup_room(root: Path) -> Iterator[int]:
    """The room under each memory limit from this process's control group upwards, in version 1 or 2."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit, usage, prefix = "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "sys/fs/cgroup/memory", "total_"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        own = Path(path.lstrip("/"))
        for group in (root / mount / level for level in (own, *own.parents)):
            try:
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                stat = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # The container cannot see this group, or its limit is "max".
                continue
            # Cached files, the checkpoint among them, count as used, but the system frees them on demand.
            yield max(
                0, room + sum(int(stat.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            )
