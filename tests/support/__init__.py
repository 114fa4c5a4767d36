"""What several test files build."""

import logging
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import torch

from raybat.cli import main
from raybat.config import make_settings
from raybat.data.media.images import image_frames, png
from raybat.data.preparation import Recipe, prepare_store
from raybat.plugins import loaded_plugins, unload_plugin
from raybat.storage import Location
from raybat.training.job import Job
from raybat.training.loop import train_epochs

ROOT = Path(__file__).parents[2]
CPU = torch.device("cpu")
TINY = {"preset": "demo", "image_size": 32, "batch_size": 8, "epochs": 2, "objective": "clean,degraded"}


def as_options(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def make_store(source, out, **recipe):
    return prepare_store(Location.of(source), Location.of(out), Recipe(**recipe))


def job_for(store, folder, select_on=(), deadline=float("inf"), **settings):
    return Job(make_settings(TINY | settings), (store,), Location.of(folder), select_on, {"command": "test"}, deadline)


def train_here(store, folder, **settings):
    return list(train_epochs(job_for(store, folder, **settings), CPU))


@contextmanager
def plugins_undone():
    """Plugins that are loaded within the block are forgotten after it."""
    before = loaded_plugins()
    try:
        yield
    finally:
        for plugin in set(loaded_plugins()) - set(before):
            unload_plugin(plugin)


def write_files(root, paths, content=b"x"):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(paths[path].encode() if isinstance(paths, dict) else content)
    return root


def write_images(root, paths, side=40):
    """Each image differs from the others, and depends only on its path."""
    for path in paths:
        pixels = np.random.default_rng(list(str(path).encode())).integers(256, size=(side, side, 3), dtype=np.uint8)
        write_files(root, [path], png(pixels))
    return root


def read_image(path):
    """A still, or the first frame of an animation."""
    return next(image_frames(path, 1))[1]


def moving_frames(count, height=64, width=96):
    y, x = np.mgrid[:height, :width]
    waves = ([np.sin((x + 3 * n) / 9), np.cos((y - 2 * n) / 7), np.sin((x + y + n) / 15)] for n in range(count))
    return [(127 + 100 * np.stack(wave, -1)).astype(np.uint8) for wave in waves]


def write_video(path, frames, codec="libx264", options=None, times=None, container=None, rotation=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container or {}) as file:
        height, width = frames[0].shape[:2]
        stream = file.add_stream(codec, rate=25, options=options or {}, height=height, width=width, pix_fmt="yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, Fraction(1, 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return str(path)


def cli(capsys, *words):
    """Run the command line in this process: its exit status, and all that it printed."""
    log = logging.getLogger("raybat")
    try:
        main(list(map(str, words)))
    except SystemExit as stop:
        printed = capsys.readouterr()
        return int(stop.code or 0), printed.out + printed.err
    finally:
        log.handlers, log.propagate = [], True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def local_aws():
    """A local stand-in for AWS, with the bucket `bucket`. Yields the function that makes a client of it."""
    import boto3
    from moto.server import ThreadedMotoServer

    from raybat import storage

    port = free_port()
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-west-2",
    }
    with pytest.MonkeyPatch.context() as patch:
        for key, value in environment.items():
            patch.setenv(key, value)
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
        server.start()
        storage._filesystem.cache_clear()
        client = boto3.Session().client
        if not client("s3").list_buckets()["Buckets"]:
            client("s3").create_bucket(Bucket="bucket", CreateBucketConfiguration={"LocationConstraint": "us-west-2"})
        yield client
        server.stop()


def wait_for(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.1)
    return found


def quiet_ray_environment(home):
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


def marked_processes(mark):
    """The live processes that inherited RAYBAT_TEST_MARK=mark, even those whose parent is dead."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RAYBAT_TEST_MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def title_of(process):
    """Empty for a process that has ended, or is ending: it loses its command line first."""
    with suppress(psutil.Error):
        return next(iter(process.cmdline()), "")
    return ""


def workers_of(log, kind):
    """The processes of a search's trial actors, or of its DDP ranks. Tune's wrapper lends a busy actor its name."""
    title = {"trial": "TrialRunner|ResourceTrainable", "rank": "RayTrainWorker"}[kind]
    return [process for process in marked_processes(str(log)) if re.search(title, title_of(process))]


@contextmanager
def background(words, log, **environment):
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
        for left in marked_processes(str(log)):
            with suppress(psutil.Error):
                left.kill()
        process.wait()
