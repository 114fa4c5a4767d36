"""Runs commands, and finds the processes that they start."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from raybat.cli import main
from support import ROOT


def to_set_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def run_cli(capsys, *words):
    """Run the command line in this process: its exit status, and all that it printed."""
    log = logging.getLogger("raybat")
    try:
        main(list(map(str, words)))
    except SystemExit as stop:
        printed = capsys.readouterr()
        return int(stop.code or 0), printed.out + printed.err
    finally:
        log.handlers, log.propagate = [], True


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.1)
    return found


def make_offline_ray_environment(home):
    """For Ray's own commands, which would otherwise ask cloud metadata addresses where they run, and report usage."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "a-token-for-tests",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def find_marked_processes(mark):
    """The live processes that inherited RAYBAT_TEST_MARK=mark, even those whose parent is dead."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RAYBAT_TEST_MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def get_process_title(process):
    """Empty for a process that has ended, or is ending: it loses its command line first."""
    with suppress(psutil.Error):
        return next(iter(process.cmdline()), "")
    return ""


def find_workers(log, kind):
    """The processes of a search's trial actors, or of its DDP ranks. Tune's wrapper lends a busy actor its name."""
    title = {"trial": "TrialRunner|ResourceTrainable", "rank": "RayTrainWorker"}[kind]
    return [process for process in find_marked_processes(str(log)) if re.search(title, get_process_title(process))]


@contextmanager
def run_in_background(words, log, **environment):
    """A command with its output in a file. Whatever it started ends with the block. Its mark is the log's path."""
    # Ray writes a worker's title over its environment, where the mark is, unless told not to.
    variables = {**os.environ, **environment, "RAYBAT_TEST_MARK": str(log), "SPT_NOENV": "1"}
    # Where the tests run as a shell's background job, Ctrl-C is ignored, and a child would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(log, "a") as file:
        process = subprocess.Popen(list(map(str, words)), stdout=file, stderr=file, env=variables, cwd=ROOT)
    try:
        yield process
    finally:
        for left in find_marked_processes(str(log)):
            with suppress(psutil.Error):
                left.kill()
        process.wait()
