"""Every use of Ray's private names. Each works around one behaviour of the pinned release, and has a test of it.

Tune, Train and torch take seconds to import, so each function imports what it needs.
"""

import uuid
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import ray
from ray._private import node, ray_constants, services, utils
from ray.exceptions import RayActorError, RayError, RayTaskError

from raybat.scoped import attribute
from raybat.storage import Location


def is_head(node: dict[str, Any]) -> bool:
    """For an entry of `ray.nodes()`, which tells the head by nothing but this resource."""
    return "node:__internal_head__" in node["Resources"]


def on_loopback() -> AbstractContextManager[None]:
    """Ray binds the machine's network address, unless a variable that it reads at import forbids a cluster."""
    return attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def in_own_process_groups() -> AbstractContextManager[None]:
    """A SIGTERM to the command's process group would end Ray's servers too, before any trial could checkpoint."""
    return attribute(services, "ConsolePopen", partial(services.ConsolePopen, process_group=0))


def without_sigterm_handler() -> AbstractContextManager[None]:
    """`ray.init` takes over SIGTERM, to dump the stack and abort."""
    return attribute(utils, "set_sigterm_handler", lambda handler: None)


def without_uv_upload() -> AbstractContextManager[None]:
    """Under `uv run`, `ray.init` uploads the current folder, and has the workers install it anew."""
    return attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def without_api_server() -> AbstractContextManager[None]:
    """Even with no dashboard and no usage statistics it starts, and asks cloud metadata addresses where it runs."""
    return attribute(node.Node, "start_api_server", lambda *args, **kwargs: None)


def any_loss_is_an_actors() -> AbstractContextManager[None]:
    """Tune expects only an actor's or a task's error. A kill by Ray's memory monitor would end the whole search."""
    from ray.air.execution._internal.actor_manager import RayActorManager

    handle = RayActorManager._actor_task_failed

    def failed(manager: Any, tracked_actor_task: Any, exception: Exception) -> None:
        if isinstance(exception, RayError) and not isinstance(exception, RayActorError | RayTaskError):
            exception = RayActorError(error_msg=str(exception))
        handle(manager, tracked_actor_task, exception)

    return attribute(RayActorManager, "_actor_task_failed", failed)


def _own_groups() -> list[Any]:
    """This job's placement groups. The public table says neither whose a group is, nor whether its creator lives."""
    from ray._private.state import state
    from ray.core.generated.gcs_pb2 import PlacementGroupTableData

    job = ray.get_runtime_context().get_job_id()
    groups = map(PlacementGroupTableData.FromString, state._connect_and_get_accessor().get_placement_group_table())
    return [group for group in groups if group.creator_job_id.hex() == job]


def free_orphaned_groups() -> None:
    """Ray keeps the placement group of a killed trial until the job ends, and the next trial would wait for ever."""
    from ray.util.placement_group import PlacementGroup, remove_placement_group

    for group in _own_groups():
        orphaned = group.creator_actor_dead and group.creator_actor_id.strip(b"\xff")  # all ones is no actor
        if orphaned and group.state != group.REMOVED and not group.is_detached:
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def pending_bundles() -> list[dict[str, float]]:
    """The resources of each worker that this job waits for."""
    pending = [group for group in _own_groups() if group.state in (group.PENDING, group.RESCHEDULING)]
    return [dict(bundle.unit_resources) for group in pending for bundle in group.bundles]


def trainer_without_cleaner(*args: Any, **kwargs: Any) -> Any:
    """A TorchTrainer. Train's cleaner needs the dashboard, and without it delays each trial's end by seconds."""
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [call for call in callbacks if type(call).__name__ != "PlacementGroupCleanerCallback"]

    return Trainer(*args, **kwargs)


def file_rendezvous(folder: Location) -> Any:
    """A TorchConfig. Torch's TCP rendezvous listens on every interface; on one machine the ranks can meet at a file."""
    import torch.distributed as dist
    from ray.train.torch.config import TorchConfig, _TorchBackend

    class Backend(_TorchBackend):
        def on_start(self, group: Any, config: Any) -> None:
            backend = "nccl" if group.get_resources_per_worker().get("GPU") else "gloo"
            file = f"file://{folder}/ranks-{uuid.uuid4().hex}"
            join = partial(dist.init_process_group, backend, file, world_size=len(group))
            ray.get([group.execute_single_async(n, lambda n=n: join(rank=n)) for n in range(len(group))])

    class Config(TorchConfig):
        backend_cls = Backend

    return Config()
