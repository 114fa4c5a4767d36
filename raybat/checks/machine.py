"""Checks of what a machine has: its software, its GPU, its disks, the shared storage and the face model."""

import os
import shutil
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache

from raybat.checks.findings import FAILED, OK, WARNING, Finding
from raybat.data.media import faces
from raybat.data.shard_cache import SPARE_BYTES
from raybat.data.shards import Shards, shard_file
from raybat.data.store import Crops, Store, check_room
from raybat.device import diagnose_gpu, get_default_device, resolve_autocast_dtype
from raybat.installation import Installation, get_installation
from raybat.storage import Location, cache_folder
from raybat.terminal import counted

SHARED_MEMORY = Path("/dev/shm")
LEAST_SHARED_BYTES = 256 * 2**20  # two default batches wait there for each of a GPU's loaders, with room to spare
INSTALL_COMPILER = "Install a C compiler and Python's headers, as by apt install gcc python3.14-dev."


def versions(drivers: Installation) -> Finding:
    drivers.check_worker()
    return Finding(OK, ", ".join(f"{name} {version}" for name, version in get_installation().versions[:4]))


def has_gpu() -> bool:
    """Also one that torch cannot use, unless the user has hidden it."""
    attached = any(Path("/dev").glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
    return attached or torch.cuda.is_available()


def gpu(expected: bool) -> Finding:
    if not expected:
        return Finding(OK, "none, so the CPU computes")
    if fault := diagnose_gpu():
        cause, _, remedy = fault.rpartition(". ")
        return Finding(FAILED, cause, remedy)
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
    precision = str(resolve_autocast_dtype("auto", get_default_device())).removeprefix("torch.")
    memory = f"{free:.0f} of {total:.0f} GiB free"
    return Finding(OK, f"{torch.cuda.get_device_name()}, {memory}, CUDA {torch.version.cuda}, {precision}")


def compiler(needed: bool) -> Finding:
    """Where Triton looks for them."""
    if not needed:
        return Finding(OK, "only a GPU's kernel needs one")
    if not (found := next(filter(None, map(shutil.which, [os.environ.get("CC") or "gcc", "clang"])), None)):
        return Finding(WARNING, "no C compiler for Triton", INSTALL_COMPILER)
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return Finding(WARNING, "no Python.h for Triton", INSTALL_COMPILER)
    return Finding(OK, found)


def _free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(one for one in (folder, *folder.parents) if one.exists())).free


def whole(store: Store) -> Finding:
    """As after a copy that was cut off."""
    lost = store.manifest.shard[Shards(store.place).lost(store.manifest)].unique()
    if len(lost):
        detail = f"{counted(len(lost), 'shard')} missing or cut short, such as {shard_file(store.place, lost[0])}"
        return Finding(FAILED, detail, "Copy the store again, or repeat its raybat prepare command.")
    return Finding(OK, f"all {len(store.manifest)} crops are there")


def disk(stores: Sequence[Store], with_loaders: bool) -> Finding:
    check_room(Crops(store, store.manifest) for store in stores)
    free = {folder: _free_bytes(folder) for folder in (cache_folder(), Path(tempfile.gettempdir()))}
    detail = ", ".join(f"{size / 1e9:.1f} GB free in {folder}" for folder, size in free.items())
    if min(free.values()) < SPARE_BYTES:
        return Finding(FAILED, detail, "Free some space, or set RAYBAT_CACHE and TMPDIR to a larger disk.")
    if with_loaders and SHARED_MEMORY.exists() and (size := _free_bytes(SHARED_MEMORY)) < LEAST_SHARED_BYTES:
        remedy = "Give the container more, as by docker run --shm-size 2g, or set loader_workers=0."
        return Finding(FAILED, f"{size / 1e6:.0f} MB free in {SHARED_MEMORY}, through which batches come", remedy)
    return Finding(OK, detail)


def storage(probe: Location, name: str) -> Finding:
    """Read the file that the driver has left, and write one beside it. An outage is not waited for."""
    try:
        content = (probe / "driver").read_once()
    except FileNotFoundError:
        remedy = "Use an s3:// or gs:// address, or a folder that is mounted on every node."
        return Finding(FAILED, f"what the driver wrote to {probe.parent} is not there", remedy)
    (probe / name).write_once(content)
    if (probe / name).read_once() != probe.name.encode():
        return Finding(FAILED, f"{probe.parent} gave back other bytes than were written", "Use other storage.")
    return Finding(OK, f"{probe.parent} can be read and written")


def face_model(path: str | None) -> Finding:
    """It downloads nothing. Only the driver needs the file, since it hands it to the workers."""
    given = faces.given_model(path)
    if not given and not isinstance(try_to_load_from_cache(faces.HUB_REPOSITORY, faces.HUB_FILE), str):
        source = f"{faces.HUB_FILE} from huggingface.co/{faces.HUB_REPOSITORY}"
        remedy = f"It is downloaded when first needed. With no network, give {source} as --face-model."
        return Finding(WARNING, "not on this machine yet", remedy)
    faces.load_detector(given)
    return Finding(OK, given or "in the hub's cache")
