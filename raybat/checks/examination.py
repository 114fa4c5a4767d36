"""All the checks of one worker, in the order in which they depend on each other."""

import socket
import uuid
from dataclasses import dataclass

import torch

from raybat.checks import computing, machine
from raybat.checks.findings import FAILED, Finding, attempt
from raybat.data.store import Store
from raybat.device import CPU, get_default_device
from raybat.installation import REINSTALL_HINT, Installation
from raybat.storage import Location

Findings = dict[str, Finding]  # by the check's name

# For a process group within one machine. The first interface is the loopback.
ON_LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], socket.if_indextoname(1))
STORAGE_REMEDY = "Check the address, this node's credentials, and its right to read and write there."
_DEVICE_REMEDY = "Check nvidia-smi, and install torch again."
_NETWORK_REMEDY = (
    "Let the nodes reach each other on all ports, and name their network in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME. Trials with one worker do without it."
)


@dataclass(frozen=True)
class Examination:
    """What the driver expects of each worker."""

    installation: Installation
    probe: Location | None  # a folder in the shared storage, in which the driver has left a file
    stores: tuple[Store, ...]

    def run(self, with_gpu: bool, computes: bool) -> Findings:
        """A node that never `computes`, as a head without cores, is spared the checks of that."""
        found = {"versions": attempt(lambda: machine.versions(self.installation), REINSTALL_HINT)}
        if computes:
            found["GPU and driver"] = attempt(lambda: machine.gpu(with_gpu), _DEVICE_REMEDY)
            found["compiler"] = machine.compiler(with_gpu)
            if found["GPU and driver"].result != FAILED:
                found["kernel"] = attempt(lambda: computing.kernel(_device(with_gpu)), _DEVICE_REMEDY)
                found["mixed precision"] = attempt(lambda: computing.mixed_precision(_device(with_gpu)), _DEVICE_REMEDY)
                found["execution mode"] = attempt(
                    lambda: computing.check_execution_mode(_device(with_gpu)), _DEVICE_REMEDY
                )
        if probe := self.probe:
            found["storage"] = attempt(lambda: machine.storage(probe, uuid.uuid4().hex), STORAGE_REMEDY)
        found["disk"] = attempt(lambda: machine.disk(self.stores if computes else (), with_gpu), STORAGE_REMEDY)
        return found


def _device(with_gpu: bool) -> torch.device:
    return get_default_device() if with_gpu else CPU


def can_compute(found: Findings) -> bool:
    return "kernel" in found


def reduce_with_others(address: str, rank: int, count: int, with_gpu: bool) -> Findings:
    return {
        "all-reduce": attempt(lambda: computing.all_reduce(address, rank, count, _device(with_gpu)), _NETWORK_REMEDY)
    }
