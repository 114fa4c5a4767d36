"""What cloud/slurm.sbatch runs: a Ray of the job's own on its nodes, and one raybat command on that Ray.

Other jobs may share the nodes. So the system picks every port, each node has its own temporary folder, and nothing is
ended by `ray stop`, which would end those jobs' Rays too.
"""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from raybat.errors import RaybatError

NODE = [sys.executable, "-m", "raybat.cluster.slurm", "--node"]
READY = "ready at "
START_ATTEMPTS = 3
MOST_RESTARTS = 50  # so that a job whose time limit is too short for any progress does not come back for ever
GRACE_SECONDS = 90  # for the command to checkpoint, and for each Ray to end


def _start_options(folder: str) -> list[str]:
    """For `ray start` on this node. Left to itself, Ray would take the cores and GPUs of other jobs as well."""
    from raybat.cluster.session import OBJECT_STORE_BYTES

    options = {
        "num-cpus": os.environ.get("SLURM_CPUS_PER_TASK") or os.environ["SLURM_CPUS_ON_NODE"],
        "num-gpus": os.environ.get("SLURM_GPUS_ON_NODE", 0),
        "object-store-memory": OBJECT_STORE_BYTES,
        "temp-dir": folder,
        **dict.fromkeys(["min-worker-port", "max-worker-port", "dashboard-agent-listen-port"], 0),
    }
    described = subprocess.check_output(["scontrol", "show", "node", os.environ["SLURMD_NODENAME"]], text=True)
    own = socket.gethostbyname(re.findall(r"NodeAddr=(\S+)", described)[0])
    if not own.startswith("127."):  # Debian gives a machine's own name such an address, and then Ray guesses better
        options["node-ip-address"] = own
    if head := os.environ.get("RAY_ADDRESS"):
        role = [f"--address={head}"]
    else:
        role = ["--head", "--port=0", "--include-dashboard=false", "--no-monitor"]  # which has a fixed port
    return ["--block", *role, *(f"--{name}={value}" for name, value in options.items())]


def no_client_server(parameters: Any, head: bool) -> None:
    """A hook for `ray start`, which has no option to leave out this server. It would take port 10001 in every job."""
    parameters.ray_client_server_port = None


def run_node() -> None:
    """Be this node's Ray until the input ends. Prints one line: the cluster's address, or why Ray did not start."""
    from raybat.cluster.internals import without_api_server

    # Not in TMPDIR, which can be too long for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="raybat-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        log, address = Path(folder, "start.log"), Path(folder, "ray_current_cluster")
        line = os.fdopen(os.dup(1), "w", buffering=1)

        released = threading.Event()

        def watch() -> None:
            while not (address.exists() and address.read_text()):
                time.sleep(0.1)
            line.write(f"{READY}{address.read_text()}\n")
            while os.read(0, 1):
                pass
            released.set()
            os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=watch, daemon=True).start()
        with log.open("w") as file:  # Ray's advice, such as to run `ray stop`, is wrong here
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        sys.argv, cause = ["ray", "start"], ""
        try:
            sys.argv += _start_options(folder)
            with without_api_server():
                entry_points(group="console_scripts")["ray"].load()()
        except SystemExit:
            if not released.is_set():  # Ray answers even SIGTERM with a failure's status
                raise
        except Exception as error:
            cause = str(error)
        finally:
            if not address.exists():
                cause = " ".join((cause or log.read_text(errors="replace")).split())[-1000:]
                line.write(f"{os.environ['SLURMD_NODENAME']}: {cause}\n")


def _wait_or_kill(process: subprocess.Popen) -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    process.kill()


@contextmanager
def _nodes(words: list[str], count: int) -> Iterator[str]:
    """Yield the cluster's address once all the nodes that this command starts are up."""
    process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert process.stdin and process.stdout
    try:
        for _ in range(count):
            if not (line := process.stdout.readline().strip()).startswith(READY):
                raise RaybatError(f"Ray did not start on one of this job's nodes. {line}")
        yield line.removeprefix(READY)
    finally:
        process.stdin.close()  # on SIGTERM, srun would kill its tasks, and they would leave their folders
        _wait_or_kill(process)


def _start_nodes(stack: ExitStack, words: list[str], count: int, cancelled: threading.Event) -> str:
    """Ray gives its agents a fixed 15 s to start, which a first import from a shared file system can overrun."""
    for _ in range(START_ATTEMPTS - 1):
        try:
            return stack.enter_context(_nodes(words, count))
        except RaybatError as error:
            if cancelled.is_set():
                raise
            print(f"{error} Trying again.", flush=True)
    return stack.enter_context(_nodes(words, count))


def run_job(words: Sequence[str]) -> int:
    """Run `raybat WORDS` on this job's nodes, and return its exit status. SIGUSR1 stops it, and requeues the job."""
    time_is_up, cancelled = threading.Event(), threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: time_is_up.set())
    signal.signal(signal.SIGTERM, lambda *_: cancelled.set())  # SLURM sends the command one of its own
    for name in ("RAY_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAYBAT_GROW_TO"):  # the submitter's, for some other cluster
        os.environ.pop(name, None)
    os.environ.update(
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_START_HOOK="raybat.cluster.slurm.no_client_server",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_enable_metrics_collection="0",
        RAY_worker_niceness="0",
        RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S="0",
    )
    with ExitStack() as stack:
        os.environ["RAY_ADDRESS"] = _start_nodes(stack, NODE, 1, cancelled)
        if others := int(os.environ["SLURM_JOB_NUM_NODES"]) - 1:
            step = [f"--nodes={others}", f"--ntasks={others}", f"--exclude={os.environ['SLURMD_NODENAME']}"]
            # Some releases of srun do not inherit this from sbatch.
            step += [f"--cpus-per-task={cpus}"] if (cpus := os.environ.get("SLURM_CPUS_PER_TASK")) else []
            _start_nodes(stack, ["srun", *step, "--kill-on-bad-exit=0", "--export=ALL", *NODE], others, cancelled)
        print(f"Ray is up on {os.environ['SLURM_JOB_NODELIST']}, at {os.environ['RAY_ADDRESS']}.", flush=True)
        command = subprocess.Popen([sys.executable, "-u", "-m", "raybat", *words])
        while command.poll() is None and not time_is_up.is_set():
            time.sleep(0.2)
        command.terminate()
        _wait_or_kill(command)
    status = command.wait()
    if status and time_is_up.is_set() and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < MOST_RESTARTS:
        print("The time limit is near, so this job goes back into the queue.", flush=True)
        subprocess.run(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]])
    return status if status >= 0 else 128 - status


def main(words: Sequence[str]) -> int | str:
    if not words or "SLURMD_NODENAME" not in os.environ:
        return "Submit this with a command, as in: sbatch cloud/slurm.sbatch tune --data STORE --out RUN"
    if words == NODE[-1:]:
        run_node()
        return 0
    try:
        return run_job(words)
    except RaybatError as error:
        return f"Error: {error}"


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
