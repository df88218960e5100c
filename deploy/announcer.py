"""What `baton serve` tells its user."""

import json
import shlex
import sys
import time
from pathlib import Path

from rich.console import Console

from cluster.rpc import address
from cluster.settings import Settings
from deploy.devices import Devices
from protos.control_pb2 import Member, Membership, Snapshot

EXAMPLE_QUESTION = "What is a relay race?"


class Announcer:
    def __init__(self, settings: Settings) -> None:
        self.is_ready = False
        self._settings = settings
        self._console = Console(file=sys.stdout, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._began = time.monotonic()
        self._states: dict[str, str] = {}
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        self.http_url = f"http://{address(host, settings.http_port)}"
        self.grpc_url = f"grpc://{address(host, settings.grpc_port)}"

    def say(self, text: str, style: str | None = None) -> None:
        """Start-up lines carry the seconds since the start, and later ones the time of day."""
        when = time.strftime("%H:%M:%S") if self.is_ready else f"{time.monotonic() - self._began:6.1f} s"
        self._console.print(when, style="dim", end="  ")
        self._console.print(text, style=style)

    def devices(self, devices: Devices) -> None:
        if devices.cuda and devices.sharers > 1:
            self.say(
                f"There is one GPU, so {devices.sharers} workers share it and KV moves through host memory. "
                "--colocated 1 is faster on one GPU.",
                "yellow",
            )

    def members(self, view: Membership | Snapshot) -> None:
        listed = {member.id: member for member in view.members}
        causes = {farewell.id: f": {farewell.failure}" for farewell in view.failures}
        for gone in self._states.keys() - listed.keys():
            self.say(f"{gone} has left{causes.get(gone, '')}. A replacement will start.", "yellow")
        for member in listed.values():
            if self._states.get(member.id) != member.state:
                self._describe(member)
        self._states = {member.id: member.state for member in listed.values()}

    def _describe(self, member: Member) -> None:
        profile = member.profile
        if member.state != "ready":
            self.say(f"{member.id} is {'loading the model' if member.state == 'starting' else member.state}")
            return
        ranks = f", TP {len(member.pids)}" if len(member.pids) > 1 else ""
        kv_tokens = profile.kv_pages_total * profile.compatibility.page_size
        self.say(
            f"{member.id} is ready: {profile.device}{ranks}, {profile.compatibility.dtype}, "
            f"{profile.kernels} kernels, KV for {kv_tokens:,} tokens"
        )
        if profile.kernels == "pytorch":
            self.say(
                "It uses the slower PyTorch path. For compiled kernels, install a C compiler and reinstall.",
                "yellow",
            )

    def ready(self, logs: Path) -> None:
        settings = self._settings
        self.say(f"Baton is ready, serving {settings.model_name}", "bold green")
        self.is_ready = True
        body = json.dumps({"model": settings.model_name, "prompt": "A relay race is", "max_tokens": 32})
        key = ' -H "Authorization: Bearer $BATON_API_KEY"' if settings.api_key else ""
        url = "" if self.grpc_url == "grpc://127.0.0.1:9000" else f" --url {self.grpc_url}"
        self._console.print(
            f"\n  OpenAI API  {self.http_url}/v1\n  gRPC        {self.grpc_url}\n  Logs        {logs}\n\n"
            f"  baton generate{url} --chat {shlex.quote(EXAMPLE_QUESTION)}\n"
            f"  curl {self.http_url}/v1/completions{key} \\\n"
            f"    -H 'Content-Type: application/json' -d {shlex.quote(body)}\n"
        )
        if settings.host in ("0.0.0.0", "::") and not settings.api_key:
            self.say("Anyone who can reach this machine can call it: consider --api-key.", "yellow")

    def stopping(self, grace_s: float) -> None:
        self.say(f"Stopping. Running requests have {grace_s:.0f} s to finish; Ctrl-C again cuts them.")
