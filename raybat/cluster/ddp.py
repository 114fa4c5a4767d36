"""One training on Ray Train's DDP workers, as a generator of epochs like the loop's own.

The workers wait at a gate after each epoch. So they never run ahead of Tune's decision, and a pruned trial's workers
return by themselves, which lets Train give back its placement group. Killing its driver would leak the group.
"""

import asyncio
import os
import uuid
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import ray
import ray.train
import torch.distributed as dist
from ray.train.torch import TorchConfig

from raybat.cluster.internals import file_rendezvous, free_orphaned_groups, trainer_without_cleaner
from raybat.cluster.resources import Allocation
from raybat.cluster.session import EMBEDDED, session_folder
from raybat.cluster.shipping import Shipment
from raybat.cluster.tasks import FAILURES
from raybat.scoped import environment
from raybat.training.errors import ExecutionModeError
from raybat.training.history import EpochResult
from raybat.training.job import TrainingJob
from raybat.training.paths import RAY_DIRECTORY

LOOK_SECONDS = 10
# Train counts a wait of 60 s for its workers as a failure, and a new node can take ten minutes. Allowing failures
# instead would give up the place in the queue each minute, and would start workers that crash again for ever.
_PATIENT = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(20 * 24 * 3600)}


@ray.remote(num_cpus=0)
class _Gate:
    def __init__(self) -> None:
        self.messages: asyncio.Queue[Any] = asyncio.Queue()
        self.verdicts: asyncio.Queue[bool] = asyncio.Queue()

    async def tell(self, message: Any) -> None:
        await self.messages.put(message)

    async def ask(self, epoch: EpochResult) -> bool:
        await self.messages.put(epoch)
        return await self.verdicts.get()

    async def listen(self) -> Any:
        return await self.messages.get()

    async def answer(self, go_on: bool) -> None:
        await self.verdicts.put(go_on)


def _worker(given: dict[str, Any]) -> None:
    from raybat.training.loop import train_epochs

    gate = given["gate"]
    try:
        given["plugins"].load()
        for epoch in train_epochs(given["job"], given["allocation"].claim()):
            go_on = [dist.get_rank() == 0 and ray.get(gate.ask.remote(epoch))]
            dist.broadcast_object_list(go_on)
            if not go_on[0]:
                return
    except (*FAILURES, ExecutionModeError) as error:
        ray.get(gate.tell.remote(error))  # Train would hand back only its text
        raise


def epochs_under_train(
    job: TrainingJob, workers: int, allocation: Allocation, plugins: Shipment
) -> Generator[EpochResult]:
    gate = _Gate.options(label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()}).remote()  # type: ignore[attr-defined]
    resources = {"CPU": allocation.cpus, **({"GPU": allocation.gpus} if allocation.gpus else {})}
    files = job.directory.parent.parent / RAY_DIRECTORY
    trainer = trainer_without_cleaner(
        _worker,
        train_loop_config={"job": job, "gate": gate, "allocation": allocation, "plugins": plugins},
        torch_config=file_rendezvous(session_folder()) if EMBEDDED in os.environ else TorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=workers, use_gpu=bool(allocation.gpus), resources_per_worker=resources
        ),
        run_config=ray.train.RunConfig(
            name=f"{job.directory.name}-{uuid.uuid4().hex[:8]}",  # the loop resumes from its own checkpoint
            storage_path=files.path,
            storage_filesystem=files.filesystem,
            # A lost worker fails this attempt. The search then starts the trial again.
            failure_config=ray.train.FailureConfig(max_failures=0, controller_failure_limit=0),
        ),
    )

    def ended(_: Future[Any]) -> None:
        gate.tell.remote(None)

    def listen() -> Any:
        heard = gate.listen.remote()
        while not ray.wait([heard], timeout=LOOK_SECONDS)[0]:
            free_orphaned_groups()
        return ray.get(heard)

    with environment(_PATIENT), ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(trainer.fit)
        fitting.add_done_callback(ended)
        try:
            while isinstance(message := listen(), EpochResult):
                yield message
                gate.answer.remote(True)
        finally:
            with suppress(ray.exceptions.RayError):
                ray.get(gate.answer.remote(False))
    ray.kill(gate)
    if message:
        raise message
    fitting.result()
