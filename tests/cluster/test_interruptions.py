"""The command line as a process of its own: what it listens on, and what survives its end."""

import ipaddress
import signal
import sys
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from support.processes import (
    find_marked_processes,
    find_workers,
    get_process_title,
    run_in_background,
    to_set_options,
    wait_until,
)
from support.training import TINY

import raybat

pytestmark = pytest.mark.ray


def command(store, out, *more):
    words = sys.executable, "jobs/tune_ct2.py", "--data", store.place, "--out", out, "--robustness", "none"
    return [*words, "--gpus-per-worker", 0, *more]


def test_a_search_survives_sigterm_a_killed_driver_and_a_killed_worker(store, tmp_path):
    log, out = tmp_path / "log", tmp_path / "run"
    words = command(store, out, "--trials", 4, *to_set_options(TINY | {"epochs": 9}))

    def after_two_more_epochs():
        before = log.read_text().count(" epoch ")
        wait_until(lambda: log.read_text().count(" epoch ") >= before + 2)

    for how in (signal.SIGTERM, signal.SIGKILL):
        with run_in_background(words, log) as driver:
            after_two_more_epochs()
            assert raybat.status(out).state == "live"
            driver.send_signal(how)
            assert driver.wait(60) == (130 if how == signal.SIGTERM else -how)
            wait_until(lambda: not find_marked_processes(str(log)), 60)
        assert raybat.status(out).state == "interrupted"
    with run_in_background(words, log) as driver:
        after_two_more_epochs()
        for worker in wait_until(lambda: find_workers(log, "trial"), 30):  # all, since one may be idle
            with suppress(psutil.NoSuchProcess):
                worker.kill()
        assert driver.wait(240) == 0
    printed, trials = log.read_text(), pd.read_parquet(out / "trials.parquet")
    assert "To go on: raybat tune" in printed and "was interrupted" in printed and "Traceback" not in printed
    assert len(trials) == 4 and set(trials.status) <= {"completed", "pruned"}
    for trial in raybat.status(out).run.trials.values():
        assert [epoch.epoch for epoch in trial.history] == list(range(1, trial.judged + 1))


# Every Python process of the search records each address that it looks up, connects to or sends to, even in vain.
AUDIT = """
import sys

def record(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0]:
            with open({file!r}, "a") as file:
                print(address[0], file=file)

sys.addaudithook(record)
"""


def test_the_embedded_ray_stays_on_loopback(store, tmp_path):
    log, attempts = tmp_path / "log", tmp_path / "attempts"
    attempts.touch()
    (tmp_path / "sitecustomize.py").write_text(AUDIT.format(file=str(attempts)))
    words = command(store, tmp_path / "run", "--trials", 1, "--workers", 2, *to_set_options(TINY))
    addresses, titles = set(), set()
    with run_in_background(words, log, PYTHONPATH=str(tmp_path), HF_HUB_OFFLINE="0") as driver:

        def look():
            for process in find_marked_processes(str(log)):
                with suppress(psutil.Error):
                    for link in process.net_connections("inet"):
                        addresses.update(end.ip for end in (link.laddr, link.raddr) if end)
                        titles.add(get_process_title(process))
            return driver.poll() is not None

        wait_until(look, 300)
    assert driver.returncode == 0, log.read_text()
    assert any("RayTrainWorker" in title for title in titles) and any("gcs_server" in title for title in titles)
    for address in (addresses | set(attempts.read_text().split())) - {"localhost"}:
        assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, address


def test_one_training_needs_no_ray_and_checkpoints_on_sigterm(store, tmp_path):
    log, out = tmp_path / "log", tmp_path / "run"
    words = [sys.executable, "-m", "raybat", "train", "--data", store.place, "--out", out, "--gpus-per-worker", 0]
    with run_in_background([*words, *to_set_options(TINY | {"epochs": 9999})], log) as driver:
        wait_until(lambda: " epoch 1/" in log.read_text())
        assert not any("raylet" in get_process_title(process) for process in find_marked_processes(str(log)))
        driver.terminate()
        assert driver.wait(60) == 130
    assert "To go on: raybat train" in log.read_text() and "Traceback" not in log.read_text()
    assert raybat.status(out).state == "interrupted" and (out / "trials/trial-000/checkpoint.safetensors").exists()
