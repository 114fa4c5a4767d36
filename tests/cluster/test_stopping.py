import multiprocessing
import signal
import threading
import time
import weakref

import pytest
from support.processes import run_cli

from raybat.cluster import stopping


@pytest.fixture(autouse=True)
def ctrl_c_is_not_ignored():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_the_block_finish_and_then_ends_the_command(number):
    before, told, reached = signal.getsignal(number), threading.Event(), []
    with pytest.raises(KeyboardInterrupt), stopping.stopping_gently(told.set) as asked:
        signal.raise_signal(number)
        signal.raise_signal(signal.SIGTERM)  # a scheduler may send it to the job and to its script
        reached.append(asked.is_set() and told.wait(60))
        raise ConnectionError("Ray has had the signal too")
    assert reached == [True] and signal.getsignal(number) is before


def test_a_forked_process_leaves_the_stopping_to_its_parent():
    def interrupted():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert not asked.is_set()

    with stopping.stopping_gently() as asked:
        loader = multiprocessing.get_context("fork").Process(target=interrupted)
        loader.start()
        loader.join(60)
    assert loader.exitcode == 0


def test_a_second_ctrl_c_does_not_wait():
    with pytest.raises(KeyboardInterrupt), stopping.stopping_gently(lambda: None):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        pytest.fail("it went on")


def test_trials_that_do_not_stop_are_not_waited_for(monkeypatch):
    monkeypatch.setattr(stopping, "GRACE_SECONDS", 0.01)
    with pytest.raises(KeyboardInterrupt), stopping.stopping_gently(lambda: None):
        signal.raise_signal(signal.SIGTERM)
        for _ in range(6000):
            time.sleep(0.01)
        pytest.fail("it went on")


def test_a_signal_that_falls_into_a_finaliser_still_ends_the_command(monkeypatch, capsys):
    def status(_):
        weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)
        time.sleep(30)

    monkeypatch.setattr("raybat.status", status)
    assert run_cli(capsys, "status", "run") == (130, "")
