"""The one place where Baton starts Ray."""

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

# Ray insists on an object store, though no token or tensor passes through it.
OBJECT_STORE_BYTES = 80 << 20
AGENT_COMMAND = re.compile(r"^ray::\w+Agent|ray/dashboard/agent\.py|ray/_private/runtime_env/agent/")


@contextmanager
def embedded_ray(*, processes: int, gpus: int) -> Iterator[Path]:
    """Runs a one-machine Ray that listens on and calls only loopback, and yields its log folder.

    Call it from the main thread, before anything has imported Ray, which reads its environment on import.
    The process's environment stays changed. Ray prints whatever its log level, so inside the block
    `sys.stdout` and `sys.stderr` go to a file. The logs are deleted unless an error's message points to them.
    """
    # Not the platform's temporary folder: Ray's socket paths must stay under about 100 bytes.
    folder = Path(tempfile.mkdtemp(prefix="baton-", dir="/tmp"))
    _isolate(folder)
    log = (folder / "driver.log").open("w", buffering=1)  # Left open: Ray's log handlers outlive the block.
    try:
        with redirect_stdout(log), redirect_stderr(log), _ray(folder, processes, gpus):
            yield folder / "session_latest" / "logs"
    finally:
        if str(folder) not in str(sys.exception()):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _ray(folder: Path, processes: int, gpus: int) -> Iterator[None]:
    import ray

    try:
        # Ray puts the working directory on its workers' import path, where it could shadow our packages.
        with chdir(folder):
            ray.init(
                address="local",
                num_cpus=processes,  # Only so that Ray starts them ahead of need; replicas ask for no CPU.
                num_gpus=gpus,
                object_store_memory=OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                _temp_dir=str(folder),
            )
        _end_agents_if_killed(folder)
        yield
    finally:
        descendants = psutil.Process().children(recursive=True)
        try:
            ray.shutdown()
        finally:
            _end(descendants)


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


def _isolate(home: Path) -> None:
    """Ray asks cloud metadata addresses what machine it is on, even with usage statistics off, unless it
    finds this file in its home. So it gets a home of its own, with the user's caches still in reach."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = {
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": str(cache / "huggingface"),
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        # Serve's control loop shares the cores with the model, and nothing here needs it ten times a second.
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    }
    for name, value in defaults.items():
        os.environ[name] = os.path.expanduser(os.environ.get(name, value))  # noqa: PTH111
    os.environ.update(
        HOME=str(home),
        RAY_AUTH_MODE="token",  # Other users of this machine cannot run code through Ray's ports.
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this makes the node's address loopback.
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
