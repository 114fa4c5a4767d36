"""One writer for a folder: a file lock on a disk, and a lease in an object store."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from raybat.errors import RaybatError
from raybat.storage import Location, guarded

LEASE_BEAT_SECONDS = 2.0
GLANCE_SECONDS = 0.2  # `is_held` takes the lock for a moment, which must not turn a writer away
SILENT_BEATS = 4  # a lease that has missed this many is free


class LeaseLost(RaybatError):
    """Another command took the folder while this one was cut off or suspended. This one can write there no more."""


@contextmanager
def exclusive(folder: Location, wait: bool = False) -> Iterator[None]:
    """Hold a folder against a second writer. A holder that was killed holds nothing."""
    busy = RaybatError(f"Another raybat command is writing to {folder}. Wait for it, or choose another --out.")
    if folder.remote:
        while wait and is_held(folder):
            pass
        with _leased(folder, busy):
            yield
        return
    from filelock import FileLock, Timeout

    os.makedirs(folder.uri, exist_ok=True)
    try:
        held = FileLock(f"{folder}/.lock").acquire(timeout=-1 if wait else GLANCE_SECONDS)
    except Timeout:
        raise busy from None
    with held:
        yield


def _beating(lease: Location) -> bool:
    """Whether a lease changes within a few beats. Watching it needs no agreement between clocks."""
    with suppress(FileNotFoundError):
        first = lease.read_bytes()
        for _ in range(SILENT_BEATS):
            time.sleep(LEASE_BEAT_SECONDS)
            if lease.read_bytes() != first:
                return True
    return False


def is_held(folder: Location) -> bool:
    """Whether a live command is writing to this folder."""
    if folder.remote:
        return _beating(folder / ".lease")
    import fcntl

    try:
        with open(f"{folder}/.lock", "rb") as file:  # FileLock would need to write, and the folder may be read-only
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


class _Lease:
    """Object stores have no locks, so the holder keeps rewriting one small object."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.file, self.owner = folder, folder / ".lease", uuid.uuid4().bytes
        self._renewed, self._lost = 0.0, False

    def is_ours(self) -> bool:
        try:
            return self.file.read_once().startswith(self.owner)
        except FileNotFoundError:  # another has come and gone
            return False

    def write(self) -> None:
        now = time.time()  # the monotonic clock stands still while a machine sleeps
        self.file.write_once(self.owner + uuid.uuid4().bytes)
        self._renewed = now

    def renew(self) -> None:
        self._lost = self._lost or not self.is_ours()
        if not self._lost:
            self.write()

    def check(self) -> None:
        """It asks the store only if the lease has been silent for long enough that another may soon take it."""
        if abs(time.time() - self._renewed) > LEASE_BEAT_SECONDS * SILENT_BEATS / 2:
            self.renew()
        if self._lost:
            raise LeaseLost(f"Another raybat command has taken over {self.folder}, so this one stops.")


_leases: dict[Location, _Lease] = {}


def check_held(folder: Location) -> None:
    """Within `exclusive`, raise LeaseLost if the folder is no longer ours, as any write to it would. It is cheap."""
    if lease := _leases.get(folder):
        folder.patiently(lease.check)


@contextmanager
def _leased(folder: Location, busy: RaybatError) -> Iterator[None]:
    lease, released = _Lease(folder), threading.Event()
    if _beating(lease.file):
        raise busy
    lease.file.patiently(lease.write)
    time.sleep(LEASE_BEAT_SECONDS / 4)  # of two that start together, the later write wins
    if not lease.file.patiently(lease.is_ours):
        raise busy

    def beat() -> None:
        while not released.wait(LEASE_BEAT_SECONDS):
            with suppress(OSError):  # the next beat tries again
                lease.renew()

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    _leases[folder] = lease
    try:
        with guarded(folder, lease.check):
            yield
    finally:
        del _leases[folder]
        released.set()
        heart.join()
        with suppress(OSError):  # a lease that is left behind falls silent
            if lease.is_ours():
                lease.file.remove()
