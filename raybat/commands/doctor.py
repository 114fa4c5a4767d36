"""`raybat doctor`."""

import os
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from raybat.checks.findings import FAILED, OK, WARNING, Finding, attempt
from raybat.commands.options import as_list
from raybat.commands.request import address
from raybat.errors import RaybatError
from raybat.installation import get_installation
from raybat.storage import Location, PathLike
from raybat.terminal import printable, table

if TYPE_CHECKING:
    from raybat.data.store import Store

DRIVER = "the driver"


@dataclass
class Diagnosis:
    """`str()` gives what `raybat doctor` prints."""

    findings: dict[str, dict[str, Finding]]  # by node and check

    @property
    def passed(self) -> bool:
        """Whether no check failed. A warning passes."""
        return all(finding.result != FAILED for found in self.findings.values() for finding in found.values())

    def __str__(self) -> str:
        parts, remedies = [], set[str]()
        for node, found in self.findings.items():
            parts.append(table([node, "Result", "Found"], ([check, *finding[:2]] for check, finding in found.items())))
            remedies.update(f"{one.result}, {check}: {one.remedy}" for check, one in found.items() if one.remedy)
        verdict = "No check failed." if self.passed else "Some checks failed."
        return printable("\n\n".join([*parts, "\n".join([*sorted(remedies), verdict])]))


def _leave_probe(probe: Location) -> Finding:
    (probe / "driver").write_once(probe.name.encode())
    return Finding(OK, "")


def doctor(
    *,
    storage: PathLike | None = None,
    data: "Sequence[PathLike | Store] | PathLike | Store" = (),
    workers: int = 0,
    face_model: PathLike | None = None,
) -> Diagnosis:
    """Check that this machine, or every node of the cluster, can run a search. It downloads nothing.

    Args:
        storage: Where runs will be written. By default RAYBAT_STORAGE, or on one machine the current folder.
        data: Stores. They must be whole, and each node must have room for the shards of a remote one.
        workers: First start this many workers, for a cluster that scales from zero.
        face_model: YuNet's ONNX file. By default the one that RAYBAT_FACE_MODEL names, or an earlier download.

    Returns:
        The `findings` by node and check, each with its `result`, `detail` and `remedy`, and whether all `passed`.
    """
    if workers < 0:
        raise RaybatError(f"--workers {workers}: must be 0 or more.")
    named = storage or os.environ.get("RAYBAT_STORAGE")
    folder = Location.of(named or ".") / f".doctor-{uuid.uuid4().hex}"

    from raybat.checks import machine
    from raybat.checks.examination import STORAGE_REMEDY, Examination
    from raybat.cluster.examining import THIS_MACHINE, examine
    from raybat.cluster.resources import spans_machines
    from raybat.cluster.session import session
    from raybat.data.store import Store

    stores: list[Store] = []

    def opened(entry: PathLike | Store) -> Finding:
        stores.append(entry if isinstance(entry, Store) else Store(entry))
        return machine.whole(stores[-1])

    given_model = os.fspath(face_model) if face_model else None
    own = {"face model": attempt(lambda: machine.face_model(given_model), "Give YuNet's ONNX file as --face-model.")}
    own |= {f"data {address(entry)}": attempt(partial(opened, entry), STORAGE_REMEDY) for entry in as_list(data)}
    with session():
        if not named and spans_machines():
            remedy = "Give the folder or the address that will hold the runs as --storage, or set RAYBAT_STORAGE."
            own["storage"] = Finding(WARNING, "none is named, so none was tried", remedy)
        elif (left := attempt(lambda: _leave_probe(folder), STORAGE_REMEDY)).result == FAILED:
            own["storage"] = left
        probe = None if "storage" in own else folder
        try:
            findings = examine(Examination(get_installation(), probe, tuple(stores)), workers)
        finally:
            if probe:
                with suppress(OSError):
                    probe.remove()
    findings.setdefault(THIS_MACHINE if THIS_MACHINE in findings else DRIVER, {}).update(own)
    return Diagnosis(findings)
