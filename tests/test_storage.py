import errno
import os
import threading

import numpy as np
import pytest
from support.media import write_images
from support.training import make_store

from raybat import RaybatError, locks
from raybat.data.store import Crops
from raybat.locks import exclusive, is_held
from raybat.storage import Location


@pytest.fixture(params=["local", "s3"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_BEAT_SECONDS", 0.3)
    if request.param == "s3":
        request.getfixturevalue("aws")
    return Location.of(tmp_path if request.param == "local" else f"s3://bucket/{tmp_path.name}")


def test_a_full_disk_leaves_the_last_good_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    file = Location.of(tmp_path / "state")
    file.write_bytes(b"good")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*state"):
        file.write_bytes(b"new")
    assert file.read_bytes() == b"good" and os.listdir(tmp_path) == ["state"]


def test_files_behave_alike_everywhere(folder):
    (folder / "a/é b.json").write_json([1])
    (folder / "a/é b.json").move(folder / "c/d.json")
    assert (folder / "c/d.json").read_json() == [1] and [file.path for file in folder.walk()] == ["c/d.json"]
    (folder / "c").remove()
    assert not (folder / "c/d.json").exists() and (folder / "c").names() == []


def test_a_second_writer_is_refused_and_a_dead_one_is_not_waited_for(folder):
    (folder / ".lease").write_bytes(b"left by a killed driver")
    with exclusive(folder):
        assert is_held(folder)
        with pytest.raises(RaybatError, match="Another raybat command"), exclusive(folder):
            pass
    assert not is_held(folder)


def test_a_remote_store_is_copied_once(aws, tmp_path, monkeypatch):
    local = make_store(write_images(tmp_path / "set", ["real/1.png", "fake/2.png"]), tmp_path / "store")
    for path in ("real/1.png", "fake/2.png"):
        Location.of(f"s3://bucket/raw/{path}").write_bytes((tmp_path / "set" / path).read_bytes())
    remote = make_store("s3://bucket/raw", "s3://bucket/raw-store")
    copies, download = [], Location.download
    monkeypatch.setattr(Location, "download", lambda file, target: copies.append(file) or download(file, target))
    crops = Crops(remote, remote.manifest)
    readers = [threading.Thread(target=crops.__getitem__, args=[0]) for _ in range(6)]
    for action in ("start", "join"):
        for reader in readers:
            getattr(reader, action)()
    assert len(copies) == 1
    np.testing.assert_array_equal(crops[1], Crops(local, local.manifest)[1])
