"""Say what trials wait for. Ray would wait in silence, for a node that is starting or for one that never will."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from raybat.cluster.internals import pending_bundles
from raybat.cluster.resources import Allocation
from raybat.terminal import counted

log = logging.getLogger(__name__)

LOOK_SECONDS = 5
FIRST_SECONDS, AGAIN_SECONDS = 20, 300  # of waiting, before it is said and before it is said again


def _say(bundles: list[dict[str, float]], seconds: float) -> None:
    wanted = Counter(Allocation(bundle.get("CPU", 0), bundle.get("GPU", 0), 1) for bundle in bundles)
    workers = " and ".join(f"{counted(count, 'worker')} with {each}" for each, count in wanted.items())
    free, up = (
        Allocation(own.get("CPU", 0), own.get("GPU", 0), 1)
        for own in (ray.available_resources(), ray.cluster_resources())
    )
    log.warning(
        "Waiting for %s, for %.0f s so far. The nodes that are up have %s, with %s free. A new node can take "
        "10 minutes. If none comes, `ray status` shows why, such as a quota.",
        *(workers, seconds, up, free),
    )


@contextmanager
def saying_what_is_awaited() -> Iterator[None]:
    """Within the block, log the workers that this job has asked for and not been given. Ray must be connected."""
    ended = threading.Event()

    def watch() -> None:
        since, due = time.monotonic(), FIRST_SECONDS
        while not ended.wait(LOOK_SECONDS):
            if not (bundles := pending_bundles()):
                since, due = time.monotonic(), FIRST_SECONDS
            elif (seconds := time.monotonic() - since) > due:
                _say(bundles, seconds)
                due += AGAIN_SECONDS

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join(LOOK_SECONDS)
