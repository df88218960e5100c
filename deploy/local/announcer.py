"""What `baton serve` tells its user."""

import json
import shlex
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from cluster.autoscaling.autoscaler import describe
from cluster.config.settings import FLEXIBLE, Settings
from cluster.control import rollouts
from cluster.members import pool_of
from cluster.model.pooling import KINDS
from cluster.rpc import address
from deploy.ray.devices import Devices, gpu_shortage
from deploy.ray.interfaces import EVERY_INTERFACE
from protos.control_pb2 import Member, Membership, Snapshot

EXAMPLE_QUESTION = "What is a relay race?"
EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "generate": ("completions", {"prompt": "A relay race is", "max_tokens": 32}),
    "embed": ("embeddings", {"input": EXAMPLE_QUESTION}),
    "rerank": ("rerank", {"query": EXAMPLE_QUESTION, "documents": ["It rained.", "Runners pass a baton."]}),
}


class Announcer:
    def __init__(self, settings: Settings) -> None:
        self.is_ready = False
        self._settings = settings
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._began = time.monotonic()
        self._listed: dict[str, Member] = {}
        self._unplaced: dict[str, str] = {}
        self._last_decision = 0
        self._rollout = ""
        self._task = "generate"
        self._tls = "s" if settings.tls_cert else ""

    def http_url(self, host: str) -> str:
        return f"http{self._tls}://{address(host, self._settings.http_port)}"

    def grpc_url(self, host: str) -> str:
        return f"grpc{self._tls}://{address(host, self._settings.grpc_port)}"

    def say(self, text: str, style: str | None = None) -> None:
        """Start-up lines carry the seconds since the start, and later ones the time of day."""
        when = time.strftime("%H:%M:%S") if self.is_ready else f"{time.monotonic() - self._began:6.1f} s"
        self._console.print(when, style="dim", end="  ")
        self._console.print(text, style=style)

    def warn(self, text: str) -> None:
        self.say(text, "yellow")

    def devices(self, settings: Settings, devices: Devices, gpus: int) -> None:
        """`settings` has the pools that were chosen for these devices."""
        if not settings.generates:
            self._task = settings.task
            self.say(f"This is {KINDS[settings.task]}, so it needs only a prefill pool")
        if settings.colocated and not self._settings.colocated:
            self.say("There is one GPU, so one colocated worker runs on it. --prefill 1 --decode 1 runs two.")
        elif devices.cuda and devices.sharers > 1 and settings.generates:
            self.warn(
                f"There is one GPU, so {devices.sharers} workers share it and KV moves through host memory. "
                "--colocated 1 is faster on one GPU."
            )
        elif devices.cuda and (shortage := gpu_shortage(settings, gpus)):
            self.warn(f"{shortage}. Waiting for more nodes to join.")

    def members(self, view: Membership | Snapshot) -> None:
        self._scaling(view)
        if (rollout := view.generations.rollout).number and rollouts.describe(rollout) != self._rollout:
            self._rollout = rollouts.describe(rollout)
            self.say(self._rollout, "yellow" if rollout.state == "failed" else "cyan")
        listed = {member.id: member for member in view.members}
        causes = {failed.id: f": {failed.failure}" for failed in view.failures}
        staying = Counter(pool_of(member) for member in view.members if member.state != "draining")
        short = {pool.role for pool in view.pools if staying[pool.role] < pool.target_workers}
        for gone in sorted(self._listed.keys() - listed.keys()):
            replaced = pool_of(self._listed[gone]) in short
            self.say(
                f"{gone} has left{causes.get(gone, '')}{'. A replacement will start.' * replaced}",
                "yellow" if replaced or gone in causes else None,
            )
        for member in listed.values():
            if self._listed.get(member.id, Member()).state != member.state:
                self._describe(member)
        self._listed = listed

    def _scaling(self, view: Membership | Snapshot) -> None:
        for decision in view.decisions:
            if decision.number > self._last_decision:
                self._last_decision = decision.number
                self.say(describe(decision), "cyan")
        unplaced = {pool.role: pool.unplaced_reason for pool in view.pools if pool.unplaced_workers}
        for role, reason in unplaced.items():
            if reason and reason != self._unplaced.get(role):
                self.warn(
                    f"A {'flexible' if role == FLEXIBLE else role} worker cannot be placed yet: {reason}"
                )
        self._unplaced = unplaced

    def _describe(self, member: Member) -> None:
        profile = member.profile
        if member.state != "ready":
            self.say(f"{member.id} is {'loading the model' if member.state == 'starting' else member.state}")
            return
        ranks = f", TP {len(member.pids)}" if len(member.pids) > 1 else ""
        kv_tokens = profile.kv_pages_total * profile.compatibility.page_size
        sizes = {"in host memory": profile.host_pages, "on disk": profile.disk_pages}
        tiers = "".join(
            f", {pages * profile.compatibility.page_size:,} {where}"
            for where, pages in sizes.items()
            if pages
        )
        node = f" on {member.node}" if self._settings.ray_address else ""
        cache = f"KV for {kv_tokens:,} tokens{tiers}" if kv_tokens else "no KV cache"
        speculation = f", speculation {profile.speculation}" if self._task == "generate" else ""
        self.say(
            f"{member.id} is ready{node}: {profile.device}{ranks}, {profile.compatibility.dtype}, "
            f"{profile.kernels} kernels, {cache}{speculation}"
        )
        if profile.kernels == "pytorch":
            self.warn(
                "It uses the slower PyTorch path. For compiled kernels, install a C compiler and reinstall."
            )

    def ready(self, logs: Path, router_hosts: Sequence[str]) -> None:
        settings, hosts = self._settings, sorted(set(router_hosts))
        self.say(f"Baton is ready, serving {settings.model_name}", "bold green")
        self.is_ready = True
        route, example = EXAMPLES[self._task]
        body = json.dumps({"model": settings.model_name, **example})
        key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.key_names else ""
        http_url, grpc_url = self.http_url(hosts[0]), self.grpc_url(hosts[0])
        url = "" if grpc_url == "grpc://127.0.0.1:9000" else f" --url {grpc_url}"
        command = f"  baton generate{url} --chat {shlex.quote(EXAMPLE_QUESTION)}\n" * (
            self._task == "generate"
        )
        self._console.print(
            f"\n  OpenAI API  {'  '.join(f'{self.http_url(host)}/v1' for host in hosts)}\n"
            f"  gRPC        {'  '.join(map(self.grpc_url, hosts))}\n  Logs        {logs}\n\n"
            f"{command}  curl {http_url}/v1/{route}{key} \\\n"
            f"    -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
        )
        if settings.host in EVERY_INTERFACE and not settings.key_names:
            self.warn("Anyone who can reach this machine can call it: consider --api-key.")

    def stopping(self, grace_s: float) -> None:
        self.say(f"Stopping. Running requests have {grace_s:.0f} s to finish; Ctrl-C again cuts them.")

    def leaving(self, grace_s: float) -> None:
        self.say(f"Removing Baton from the Ray cluster. Running requests have {grace_s:.0f} s to finish.")
