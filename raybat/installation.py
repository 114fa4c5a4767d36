"""Whether a worker runs the same software as the driver. Ray itself compares only its own release and Python's."""

import hashlib
import platform
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

from raybat.errors import RaybatError

# Those that decide a crop's pixels or a model's numbers, or whose objects travel between processes.
PACKAGES = ("torch", "torchvision", "timm", "numpy", "pandas", "pydantic", "opencv-python-headless", "av")
REINSTALL_HINT = "Install the same release of raybat, from the same lock file, on every node, and restart Ray there."


@dataclass(frozen=True)
class Installation:
    host: str
    versions: tuple[tuple[str, str], ...]

    def check_worker(self) -> None:
        """In a worker, raise if its versions differ from these. On the driver's host, edited source is accepted."""
        worker = get_installation()
        pairs = zip(worker.versions, self.versions, strict=False)
        changes = [f"{name} {actual}, not {expected}" for (name, actual), (_, expected) in pairs if actual != expected]
        if changes and worker.host != self.host:
            raise RaybatError(
                f"The node {worker.host} differs from the driver: it has {'; '.join(changes)}. {REINSTALL_HINT}"
            )


def get_package_version(package: str) -> str:
    """Return the version without its local suffix, since a head node may have torch's CPU build."""
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return "none"


@cache
def get_installation() -> Installation:
    """raybat is identified by a hash of its source, since a checkout changes while its version stays the same."""
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("[!.]*.py")))
    source_version = ("raybat's source", hashlib.sha256(source).hexdigest()[:8])
    return Installation(
        platform.node(), (source_version, *((package, get_package_version(package)) for package in PACKAGES))
    )
