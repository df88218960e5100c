"""The one place where Baton starts Ray, or joins it."""

import os
import re
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import psutil

from cluster.errors import SetupError

# Ray insists on an object store, though no token or tensor passes through it.
OBJECT_STORE_BYTES = 80 << 20
AGENT_COMMAND = re.compile(r"^ray::\w+Agent|ray/dashboard/agent\.py|ray/_private/runtime_env/agent/")


@contextmanager
def embedded_ray(*, processes: int, gpus: int) -> Iterator[Path]:
    """Runs a one-machine Ray that listens on and calls only loopback, and yields its log folder."""
    with _isolated_process() as folder:
        # Other users of this machine cannot run code through Ray's ports.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        # Serve's control loop shares the cores with the model, and nothing here needs it ten times a second.
        os.environ.setdefault("RAY_SERVE_CONTROL_LOOP_INTERVAL_S", "0.25")
        import ray

        try:
            # Ray puts the working directory on its workers' import path, where it could shadow our packages.
            with chdir(folder):
                ray.init(
                    address="local",
                    num_cpus=processes,  # Only so that Ray starts them ahead of need; replicas ask for none.
                    num_gpus=gpus,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    _temp_dir=str(folder),
                )
            _end_agents_if_killed(folder)
            yield folder / "session_latest" / "logs"
        finally:
            descendants = psutil.Process().children(recursive=True)
            try:
                ray.shutdown()
            finally:
                _end(descendants)


@contextmanager
def joined_ray(address: str) -> Iterator[Path]:
    """Joins a running Ray, of which this machine must be a node, and yields that node's log folder."""
    credentials = Path.home() / ".ray"
    with _isolated_process() as folder:
        (folder / ".ray").symlink_to(credentials)
        # Ray would take minutes to give up: first on connecting, then on finding a node on this machine.
        os.environ.setdefault("RAY_gcs_server_port_wait_time_s", "2")
        os.environ.setdefault("RAY_gcs_server_request_timeout_seconds", "15")
        import ray

        try:
            with chdir(folder):
                context = ray.init(address=address, log_to_driver=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise SetupError(f"cannot join Ray at {address}: {_why_not_joined(error)}") from None
        try:
            yield Path(context.address_info["session_dir"]) / "logs"  # type: ignore[attr-defined]
        finally:
            ray.shutdown()


def _why_not_joined(error: Exception) -> str:
    cause = " ".join(str(error.__cause__ or error).split())
    if "No node info found" in cause:
        return "this machine is not one of its nodes; run the command on one, such as the head"
    return cause


@contextmanager
def _isolated_process() -> Iterator[Path]:
    """Enter it from the main thread, before anything has imported Ray, which reads its environment on import.

    The process's environment stays changed. Ray prints whatever its log level, so inside the block
    `sys.stdout` and `sys.stderr` go to a file. The folder is deleted unless an error's message points to it.
    """
    # Not the platform's temporary folder: Ray's socket paths must stay under about 100 bytes.
    folder = Path(tempfile.mkdtemp(prefix="baton-", dir="/tmp"))
    isolate(folder)
    log = (folder / "driver.log").open("w", buffering=1)  # Left open: Ray's log handlers outlive the block.
    try:
        with redirect_stdout(log), redirect_stderr(log):
            yield folder
    finally:
        if str(folder) not in str(sys.exception()):
            shutil.rmtree(folder, ignore_errors=True)


def _end_agents_if_killed(folder: Path) -> None:
    """If this process is killed outright, Ray's processes follow it, but its agents only after a minute.
    So a shell waits for our end of a pipe to close. An orderly stop ends that shell first."""
    children = psutil.Process().children(recursive=True)
    agents = [str(child.pid) for child in children if _is_agent(child)]
    read_end, _held_until_we_end = os.pipe()
    script = 'read -r _; kill -KILL "$@"; sleep 5; rm -rf "$0"'
    subprocess.Popen(
        ["sh", "-c", script, folder, *agents],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    os.close(read_end)


def _is_agent(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(AGENT_COMMAND.search(" ".join(process.cmdline()[:3])))
    return False


def isolate(home: Path) -> None:
    """Keeps any Ray that this process starts or joins from calling out.

    Ray asks cloud metadata addresses what machine it is on, even with usage statistics off, unless it finds
    this file in its home. So it gets a home of its own, with the user's caches still in reach.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = {
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": str(cache / "huggingface"),
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_worker_niceness": "0",  # By default any other program would come before the model.
    }
    for name, value in defaults.items():
        os.environ[name] = os.path.expanduser(os.environ.get(name, value))  # noqa: PTH111
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="",  # `ray start` would report that its statistics are off.
        # On any system, a node that is given no address takes loopback rather than look for a public route.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",  # Under `uv run`, Ray would copy the working directory.
    )


def _end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs([process for process in processes if _is_running(process)], timeout=3)


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
