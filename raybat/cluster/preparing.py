"""Preparing as Ray tasks."""

import faulthandler
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import cv2
import ray

from raybat.cluster.resources import check_shared, room_to_prepare
from raybat.cluster.session import connect
from raybat.cluster.tasks import LOST, result_of
from raybat.data.cutting import cost_of, one_by_one
from raybat.data.extraction import Task, extract_shard, failure
from raybat.data.media import faces
from raybat.data.media.cropping import Cropping
from raybat.data.media.kinds import is_video
from raybat.data.shards import Extracted, write_shard
from raybat.storage import Location

# Fewer images than this are read sooner than Ray starts. Videos always get a process that can be ended.
INLINE_IMAGES = 4096
GRACE_SECONDS = 30  # for a task to load its libraries and write its shard
WAITING_TASKS = 512  # enough to make a cluster scale up, and no more


@ray.remote(num_cpus=1, max_retries=1)
def _extract(
    root: Location, tasks: list[Task], cropping: Cropping, store: Location, patience: float
) -> list[Extracted]:
    def watch() -> None:
        # A decoder that is stuck in C never sees its deadline. This ends the process from another thread.
        faulthandler.dump_traceback_later(patience, exit=True, file=2)

    cv2.setNumThreads(1)
    try:
        return extract_shard(root, tasks, cropping, store, before_each=watch)
    finally:
        faulthandler.cancel_dump_traceback_later()


def extract_shards(
    root: Location, shards: list[list[Task]], cropping: Cropping, store: Location
) -> Iterator[list[Extracted]]:
    """A shard whose worker dies is tried again clip by clip, so that one bad file costs only itself."""
    tasks = [task for shard in shards for task in shard]
    videos = any(is_video(task.clip.files[0]) for task in tasks)
    if not videos and sum(map(cost_of, tasks)) < INLINE_IMAGES:
        yield from one_by_one(root, shards, cropping, store)
        return
    if videos or faces.given_model(cropping.face_model):
        faces.load_detector(cropping.face_model)
        copy = store / "face_model.onnx"  # where every node can read it
        copy.write_bytes(faces.face_model_bytes(cropping.face_model))
        cropping = replace(cropping, face_model=copy.uri)
    connect()
    check_shared(root, "the data set")
    check_shared(store, "the store")
    todo, patience = deque(shards), min(cropping.seconds + GRACE_SECONDS, 1e6)
    labels, room = room_to_prepare()
    extract = _extract.options(label_selector=labels)
    running: dict[Any, list[Task]] = {}
    while todo or running:
        while todo and len(running) < min(room, WAITING_TASKS):
            shard = todo.popleft()
            running[extract.remote(root, shard, cropping, store, patience)] = shard
        (done,), _ = ray.wait(list(running))
        shard = running.pop(done)
        try:
            yield result_of(done)
        except LOST:
            if len(shard) > 1:
                todo.extend([task] for task in shard)
            else:
                yield write_shard(store, [failure(shard[0], "crashed or hung the decoder", limit=cropping.seconds)])
