"""Signals, outages, forks and damage between raybat and an object store."""

import errno
import os
import shutil
import signal
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from object_server import ObjectServer
from pyarrow import fs
from support.formats import extract_format_fixture
from support.processes import wait_until

from raybat import RaybatError, locks, outages, storage
from raybat.data.loading.loader import create_loader
from raybat.data.shard_cache import SPARE_BYTES
from raybat.data.store import Crops, Store, check_room
from raybat.locks import exclusive
from raybat.storage import Location

RUN = Location("s3://bucket/run")
FILE = RUN / "trial.json"


@pytest.fixture
def server(monkeypatch, tmp_path):
    server = ObjectServer()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "RAYBAT_CACHE": str(tmp_path / "cache"),
        "RAYBAT_RETRY_SECONDS": "60",
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(locks, "LEASE_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(outages, "FIRST_PAUSE_SECONDS", 0.01)
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)  # its own retries take seconds
    monkeypatch.setattr(fs, "S3FileSystem", partial(fs.S3FileSystem, retry_strategy=once))
    storage._filesystem.cache_clear()
    yield server
    storage._filesystem.cache_clear()
    server.shutdown()
    server.server_close()


@pytest.fixture
def remote(server, store):
    """The crops of a copy of the store on the server."""
    for file in store.place.walk():
        server.objects[f"/bucket/store/{file.path}"] = (store.place / file.path).read_bytes()
    return Crops(Store("s3://bucket/store"), store.manifest)


def failing(server, times, status):
    left = iter([status] * times)
    server.before = lambda method, path: next(left, None)


@pytest.mark.parametrize("request_number", range(3))
def test_a_signal_during_a_write_leaves_a_whole_object(server, request_number):
    def interrupt(method, path):
        if len(server.requests) == request_number + 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    server.objects["/bucket/run/trial.json"], server.before = b"old", interrupt
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            FILE.write_bytes(b"new")
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert FILE.read_bytes() == b"new"


@pytest.mark.parametrize("status", [0, 503])
def test_a_short_outage_is_waited_out(server, status, tmp_path, caplog):
    copy = tmp_path / "copy"
    for action, expected in [
        (lambda: FILE.write_bytes(b"good"), None),
        (FILE.read_bytes, b"good"),
        (FILE.exists, True),
        (lambda: FILE.download(copy) or copy.read_bytes(), b"good"),
    ]:
        failing(server, 4, status)
        assert action() == expected
    assert "s3://bucket cannot be reached" in caplog.text


def test_a_long_outage_is_named_and_a_refusal_is_not_tried_again(server, monkeypatch):
    failing(server, 1, 403)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        FILE.read_bytes()
    monkeypatch.setenv("RAYBAT_RETRY_SECONDS", "0.05")
    failing(server, 1000, 503)
    with pytest.raises(outages.Outage, match=r"s3://bucket/run/trial\.json cannot be reached"):
        FILE.write_bytes(b"new")
    failing(server, 0, 503)
    assert not FILE.exists()


def test_an_object_that_grows_while_it_is_read_is_read_whole(server):
    def replace(method, path):
        if method == "GET":
            server.objects[path] = b"[1, 2, 3]"

    server.objects["/bucket/run/trial.json"], server.before = b"[1]", replace
    assert FILE.read_json() == [1, 2, 3]


def test_a_network_disks_stale_handle_is_tried_again(server, tmp_path, monkeypatch):
    errors, fsync = [OSError(errno.ESTALE, "Stale file handle")], os.fsync

    def stale_once(file):
        if errors:
            raise errors.pop()
        fsync(file)

    monkeypatch.setattr(os, "fsync", stale_once)
    Location.of(tmp_path / "file").write_bytes(b"good")
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"good"


def test_a_driver_whose_lease_was_taken_writes_no_more(server):
    with exclusive(RUN):
        FILE.write_bytes(b"first driver")
        server.before = lambda method, path: 403  # it is cut off, and meanwhile another driver takes the run
        count = len(server.requests)
        wait_until(lambda: len(server.requests) > count + 8, 30)
        server.objects["/bucket/run/.lease"] = b"second driver"
        server.before = lambda method, path: None
        for action in (lambda: FILE.write_bytes(b"late"), FILE.remove, lambda: locks.check_held(RUN)):
            with pytest.raises(RaybatError, match="has taken over s3://bucket/run"):
                action()
        Location("s3://bucket/run-2/trial.json").write_bytes(b"another run")
    assert FILE.read_bytes() == b"first driver" and server.objects["/bucket/run/.lease"] == b"second driver"


def test_a_driver_keeps_its_lease_through_an_outage(server):
    with exclusive(RUN):
        failing(server, 12, 503)
        FILE.write_bytes(b"good")
        locks.check_held(RUN)
    assert server.objects["/bucket/run/trial.json"] == b"good" and "/bucket/run/.lease" not in server.objects


def test_forked_loader_workers_have_connections_of_their_own(server, remote, store):
    parents, local = {port for *_, port in server.requests}, Crops(store, store.manifest)
    server.requests.clear()
    loader = create_loader(remote, 2, batch_size=None, collate_fn=np.copy, timeout=60)
    for index, crop in enumerate(loader):
        np.testing.assert_array_equal(crop, local[index])
    assert server.requests and parents.isdisjoint(port for *_, port in server.requests)
    assert (remote.store.place / "store.json").read_json()["id"] == store.id


def test_a_shard_that_arrives_or_lies_damaged_is_fetched_again(server, remote, store, tmp_path):
    expected, damages = Crops(store, store.manifest)[0], [lambda content: content[::-1]]
    server.altered = lambda content: (damages.pop() if damages else bytes)(content)
    np.testing.assert_array_equal(remote[0], expected)
    (copy,) = (tmp_path / "cache/shards").glob("*.rgb")
    copy.write_bytes(b"cut")
    np.testing.assert_array_equal(remote[0], expected)
    copy.unlink()
    server.altered = lambda content: content[::-1]
    with pytest.raises(RaybatError, match=r"s3://bucket/store/crops/\w+\.rgb does not hold the pixels"):
        remote[0]


def test_the_crops_of_a_released_store_pass_the_check(server):
    local = Store(extract_format_fixture(1) / "store")
    for file in local.place.walk():
        server.objects[f"/bucket/old/{file.path}"] = (local.place / file.path).read_bytes()
    np.testing.assert_array_equal(*(Crops(one, local.manifest)[3] for one in (local, Store("s3://bucket/old"))))


def free_space(monkeypatch, free):
    usage = shutil.disk_usage(".")._replace(free=SPARE_BYTES + free)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)


def test_a_shard_is_not_fetched_onto_a_disk_that_it_would_fill(remote, monkeypatch, tmp_path):
    free_space(monkeypatch, 1000)
    with pytest.raises(RaybatError, match=r"s3://bucket/store .* RAYBAT_CACHE"):
        remote[0]
    assert not list((tmp_path / "cache/shards").glob("*.rgb"))


def test_the_room_for_all_the_shards_is_checked_first(aws, store, monkeypatch, tmp_path):
    monkeypatch.setenv("RAYBAT_CACHE", str(tmp_path))
    for file in store.place.walk():
        Location(f"s3://bucket/roomy/{file.path}").write_bytes((store.place / file.path).read_bytes())
    crops = Crops(Store("s3://bucket/roomy"), store.manifest)
    size = sum(file.stat().st_size for file in Path(store.place.uri).glob("crops/*.rgb"))
    free_space(monkeypatch, size)
    check_room([crops, crops])
    free_space(monkeypatch, size - 1)
    with pytest.raises(RaybatError, match="RAYBAT_CACHE"):
        check_room([crops])
    check_room([Crops(store, store.manifest)])
    free_space(monkeypatch, size)
    crops[0]
    free_space(monkeypatch, size - 1)
    check_room([crops])  # what is here already needs no room
