"""The one place where Baton starts Ray, or joins it."""

import os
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
from deploy.ray import private

# Ray requires an object store, though Baton sends no token or tensor through it.
OBJECT_STORE_BYTES = 80 << 20


@contextmanager
def embedded_ray(*, processes: int, gpus: int) -> Iterator[Path]:
    """Runs a one-machine Ray whose every socket is on loopback, and yields its log folder."""
    with _isolated_process() as folder:
        # The token stops other users of this machine from running code through Ray's ports.
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        _set_defaults(private.QUIET)
        import ray

        try:
            # Ray puts the working directory on its workers' import path, where it could shadow our packages.
            with chdir(folder), _explaining_a_slow_start(folder):
                ray.init(
                    address="local",
                    num_cpus=processes,  # Ray starts this many processes in advance. Replicas reserve no CPU.
                    num_gpus=gpus,
                    object_store_memory=OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    log_to_driver=False,
                    **private.temp_dir_option(folder),
                )
            private.end_log_monitor()
            _end_agents_if_killed(folder)
            yield private.logs_in_temp_dir(folder)
        finally:
            descendants = psutil.Process().children(recursive=True)
            try:
                ray.shutdown()
            finally:
                _end(descendants)


@contextmanager
def _explaining_a_slow_start(folder: Path) -> Iterator[None]:
    """Ray's limits on its own start are fixed, and it raises a bare Exception when one passes."""
    try:
        yield
    except Exception as error:
        if private.SLOW_START_MESSAGE not in str(error):
            raise
        raise SetupError(
            "Ray did not start in time, most likely because this machine is too busy; try again "
            f"(logs: {private.logs_in_temp_dir(folder)})"
        ) from None


@contextmanager
def joined_ray(address: str) -> Iterator[Path]:
    """Joins a running Ray, of which this machine must be a node, and yields that node's log folder."""
    credentials = Path.home() / ".ray"
    with _isolated_process() as folder:
        (folder / ".ray").symlink_to(credentials)
        _set_defaults(private.QUICK_JOIN_FAILURE)
        import ray

        try:
            with chdir(folder):
                context = ray.init(address=address, log_to_driver=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise SetupError(f"cannot join Ray at {address}: {_why_not_joined(error)}") from None
        try:
            yield private.logs_of_joined_node(context)
        finally:
            ray.shutdown()


def _why_not_joined(error: Exception) -> str:
    cause = " ".join(str(error.__cause__ or error).split())
    if private.NOT_A_NODE_MESSAGE in cause:
        return "this machine is not one of its nodes; run the command on one, such as the head"
    return cause


@contextmanager
def _isolated_process() -> Iterator[Path]:
    """Isolates this process, and yields the temporary folder that becomes its home.

    Enter it from the main thread before anything has imported Ray, which reads its environment on import. The
    environment stays changed afterwards. Ray prints regardless of its log level, so inside the block stdout
    and stderr go to a file. The folder is deleted at the end, unless an error's message points to it.
    """
    # The platform's temporary folder may be too long: Ray's socket paths must stay under about 100 bytes.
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
    """If this process gets SIGKILL, Ray's processes exit with it, but Ray's agents linger for a minute.

    So a shell kills the agents once this process's end of a pipe closes. A normal stop ends the shell first.
    """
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
        return bool(private.AGENT_COMMAND.search(" ".join(process.cmdline()[:3])))
    return False


def isolate(home: Path) -> None:
    """Keeps any Ray that this process starts or joins from calling outside addresses.

    Ray calls cloud metadata addresses unless it finds a bootstrap file in its home folder. So the process
    gets a private home with that file, and the user's caches are named explicitly so that they stay in use.
    """
    (home / private.BOOTSTRAP_FILE).write_text(private.BOOTSTRAP_TEXT)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    defaults = {
        "XDG_CACHE_HOME": str(cache),
        "HF_HOME": str(cache / "huggingface"),
        "TRITON_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        **private.NORMAL_PRIORITY,
    }
    for name, value in defaults.items():
        os.environ[name] = os.path.expanduser(os.environ.get(name, value))  # noqa: PTH111
    os.environ["HOME"] = str(home)
    os.environ.update(private.NO_USAGE_REPORTS | private.LOOPBACK_BY_DEFAULT | private.NO_UV_RUNTIME_ENV)


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)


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
