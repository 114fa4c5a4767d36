"""Join the cluster that RAY_ADDRESS names, as a submitted job does, or start a private Ray when one is first needed."""

import os
import secrets
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
import ray

from raybat.cluster import internals
from raybat.cluster.stopping import stopping_gently
from raybat.errors import RaybatError, brief
from raybat.scoped import environment, silenced
from raybat.storage import Location

EMBEDDED = "RAYBAT_EMBEDDED_RAY"  # set in every process of a private Ray
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = {
    EMBEDDED: "1",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what keeps Ray's listeners on loopback
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
_TOKEN = secrets.token_hex(32)  # one for the process, since Ray reads it only once
OBJECT_STORE_BYTES = 256 * 2**20  # crops travel through files, so Ray carries only small messages
# Its input ends without a word only if the driver has died. psutil checks that a process id has not been reused.
_REAPER = """
import contextlib, sys, psutil
agents = []
for number in sys.argv[1:]:
    with contextlib.suppress(psutil.Error):
        agents.append(psutil.Process(int(number)))
for agent in [] if sys.stdin.read() else agents:
    with contextlib.suppress(psutil.Error):
        agent.kill()
"""

_sessions: list[ExitStack] = []


@contextmanager
def _scope() -> Iterator[None]:
    """Whatever `connect` starts inside this block ends with it. A Ray that the caller started is left alone."""
    with ExitStack() as stack:
        _sessions.append(stack)
        stack.callback(_sessions.pop)
        yield


@contextmanager
def session() -> Iterator[None]:
    """Around a command, which reports its own progress and errors in place of Ray's."""
    with silenced("ray"), _scope():
        yield


@contextmanager
def ray_session() -> Iterator[None]:
    """Ray as raybat's commands get it, for the length of a `with` block. It takes no arguments.

    That is the Ray that you have started, or else the cluster in RAY_ADDRESS, or else a private one that stays off
    the network. Commands inside the block share it, which saves starting one for each.
    """
    with _scope():
        connect()
        yield


def session_folder() -> Location:
    """Ray's own folder on this node."""
    context = ray.get_runtime_context()
    return Location(context.get_temp_dir()) / context.get_session_name()


def on_cluster() -> bool:
    return bool(os.environ.get("RAY_ADDRESS")) or (ray.is_initialized() and EMBEDDED not in os.environ)


def _init(stack: ExitStack, address: str, **options: Any) -> None:
    # ray.init points `breakpoint()` at Ray's debugger, and ray.shutdown leaves it there.
    stack.enter_context(environment({"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT", "")}))
    stack.callback(ray.shutdown)
    with (
        silenced("ray"),
        warnings.catch_warnings(action="ignore"),
        internals.without_uv_upload(),
        internals.without_sigterm_handler(),
    ):
        ray.init(address, configure_logging=False, log_to_driver=False, **options)


def connect() -> None:
    if ray.is_initialized():
        return
    stack = _sessions[-1]
    if address := os.environ.get("RAY_ADDRESS"):
        if address.startswith(("http", "ray:")):
            raise RaybatError(
                f"RAY_ADDRESS={address} is a remote cluster. Use ray job submit, or unset it to run here."
            )
        try:
            return _init(stack, address)
        except ConnectionError as error:
            raise RaybatError(f"Cannot reach the Ray cluster at RAY_ADDRESS={address}: {error}") from None
    with stopping_gently():  # a Ray that is half started would leave its agents running
        _start_private(stack)


def _start_private(stack: ExitStack) -> None:
    stack.enter_context(environment(_PRIVATE | {"RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or _TOKEN}))
    stack.enter_context(internals.on_loopback())
    others = set(psutil.Process().children())
    try:
        with internals.without_api_server(), internals.in_own_process_groups():
            _init(stack, "local", include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES)
    except Exception as error:  # Ray has no class for it, and leaves running what it has started
        for server in set(psutil.Process().children()) - others:
            server.kill()
        raise RaybatError(f"Ray did not start, as on a very busy machine: {brief(error)} Try again.") from error
    _reap_agents(stack, set(psutil.Process().children()) - others)


def _reap_agents(stack: ExitStack, servers: set[psutil.Process]) -> None:
    """Ray's servers die with a killed driver, but the raylet's agents would run on. A tiny process ends them."""
    agents = [str(child.pid) for server in servers for child in server.children()]
    reaper = subprocess.Popen([sys.executable, "-c", _REAPER, *agents], stdin=subprocess.PIPE, start_new_session=True)
    stack.callback(reaper.communicate, b"done")
