"""`baton serve`."""

import os
import signal
from contextlib import suppress
from typing import TYPE_CHECKING

from cluster.config.settings import Settings
from deploy.cli.flags import settings_flags
from deploy.local.signals import on_stop_signals

if TYPE_CHECKING:
    from deploy.local.announcer import Announcer


@settings_flags()
def serve(settings: Settings) -> None:
    """Start a cluster, on this machine or on a running Ray cluster, and serve until Ctrl-C."""
    from deploy.local.announcer import Announcer

    announcer = Announcer(settings)
    if os.environ.get("VLLM_API_KEY") and not settings.key_names:
        announcer.warn(
            "VLLM_API_KEY has no effect, so clients need no key. Set BATON_API_KEY to require one."
        )
    # Exit at once for now: nothing needs cleaning up yet, and an orderly exit would wait for a download.
    on_stop_signals(lambda *_: os._exit(0))
    with suppress(KeyboardInterrupt, SystemExit):  # Ray's own SIGTERM handler raises SystemExit.
        if settings.ray_address:
            _join_ray(settings, settings.ray_address, announcer)
        else:
            _start_ray(settings, announcer)
    announcer.say("Stopped")


def _start_ray(settings: Settings, announcer: "Announcer") -> None:
    from deploy.local.preflight import prepare
    from deploy.ray.start import embedded_ray

    announcer.say(f"Fetching {settings.model}")
    keeps_name = bool(settings.served_model_name)
    settings, devices, gpus = prepare(settings, announcer.warn)
    announcer.devices(settings, devices, gpus)
    on_stop_signals(signal.default_int_handler)
    announcer.say("Starting Ray")
    workers = sum(bounds.least for bounds in settings.bounds.values())
    with embedded_ray(processes=workers + settings.routers + 2, gpus=gpus) as logs:
        from deploy.local.foreground import serve_on_own_ray

        serve_on_own_ray(settings, devices, announcer, logs, keeps_name=keeps_name)


def _join_ray(settings: Settings, address: str, announcer: "Announcer") -> None:
    from deploy.local.preflight import prepare_to_join
    from deploy.ray.start import joined_ray

    keeps_name = bool(settings.served_model_name)
    settings = prepare_to_join(settings, address)
    on_stop_signals(signal.default_int_handler)
    announcer.say(f"Joining Ray at {address}")
    with joined_ray(address) as logs:
        from deploy.local.foreground import serve_on_shared_ray

        serve_on_shared_ray(settings, announcer, logs, keeps_name=keeps_name)
