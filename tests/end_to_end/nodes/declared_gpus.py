"""The application for nodes whose GPUs are only declared: Ray deals them out, and the ranks use the CPU."""

import json
import secrets
from dataclasses import astuple
from pathlib import Path

import ray

from deploy import app
from deploy.ray.devices import Devices, choose_devices


class DeclaredDevices(Devices):
    def assigned(self, gpu_ids, tp):
        record = {"node": ray.util.get_node_ip_address(), "devices": super().assigned(gpu_ids, tp)}
        (Path.home() / f"gpus-{secrets.token_hex(4)}.json").write_text(json.dumps(record))
        return ["cpu"] * tp


def build(args):
    app.choose_devices = lambda *given, **more: DeclaredDevices(*astuple(choose_devices(*given, **more)))
    return app.build(args)
