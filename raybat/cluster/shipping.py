"""The driver's plugins, on their way to workers on nodes that do not have the files.

They travel by content, with the work itself. A runtime environment cannot carry them: Tune fixes that of its actors,
and that of a job is fixed at `ray.init`, which the user may have called.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raybat.cluster.session import session_folder
from raybat.errors import RaybatError
from raybat.plugins import Plugin, load_plugins, loaded_plugins


@dataclass(frozen=True)
class Shipment:
    sources: tuple[tuple[Plugin, bytes], ...] = ()

    def load(self) -> None:
        """In a worker: write the files on this node, and run those that this process has not run yet."""
        for plugin, source in self.sources:
            file = session_folder() / f"plugins/{plugin.sha256}/{plugin.name}"
            if not file.exists():
                file.write_bytes(source)
            load_plugins(file.uri)

    @property
    def runtime_env(self) -> dict[str, Any]:
        """For tasks. Ray reuses a worker only within one environment, so none meets another command's plugins."""
        hashes = ",".join(plugin.sha256 for plugin, _ in self.sources)
        return {"env_vars": {"RAYBAT_PLUGINS": hashes}} if hashes else {}


def pack_plugins() -> Shipment:
    """All that this process has loaded, since a `Settings` holds the keys of all."""
    sources = tuple((plugin, Path(plugin.path).read_bytes()) for plugin in loaded_plugins())
    for plugin, source in sources:
        if hashlib.sha256(source).hexdigest() != plugin.sha256:
            raise RaybatError(f"The plugin {plugin.path} has changed since it was loaded. Load it again.")
    return Shipment(sources)
