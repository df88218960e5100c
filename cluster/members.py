"""What every part of a cluster needs to know about a member: its id, its pool, and whom it sends KV to.

KV flows between flexible workers in one direction only, towards the id that sorts later. Their transfers then
cannot wait for each other in a circle, and each pair needs one connection, whatever roles the two take.
"""

import secrets
import time

from cluster.config.settings import FLEXIBLE, roles_in
from protos.control_pb2 import Member


def new_member(pool: str, node: str, worker_id: str = "") -> Member:
    return Member(
        id=worker_id or new_worker_id(pool),
        role=roles_in(pool)[-1],
        flexible=pool == FLEXIBLE,
        state="starting",
        node=node,
    )


def new_worker_id(pool: str) -> str:
    """A flexible worker's id begins with the time, so that it joins at the end and moves no other's role."""
    if pool == FLEXIBLE:
        return f"worker-{int(time.time()):08x}{secrets.token_hex(2)}"
    return f"{pool}-{secrets.token_hex(6)}"


def pool_of(member: Member) -> str:
    return FLEXIBLE if member.flexible else member.role


def sends_to(source: Member, target: Member) -> bool:
    """Whether there is a connection that carries KV from `source` to `target`."""
    if source.flexible and target.flexible:
        return source.id < target.id
    return (source.role, target.role) == ("prefill", "decode")
