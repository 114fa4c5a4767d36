"""The processes that share one training. Outside a process group, there is one."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    world_size: int
    device: torch.device

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Return the sum over all ranks, on the host. `values` may be overwritten."""
        if self.world_size > 1:
            values = values.to(self.device)
            dist.all_reduce(values)
        return values.cpu()

    def count_ranks(self, *conditions: bool) -> list[int]:
        """Return, for each condition, the count of ranks on which it is true."""
        return self.all_reduce_sum(torch.tensor(conditions, dtype=torch.int64)).tolist()

    def broadcast_buffers(self, *networks: nn.Module) -> None:
        """Copy rank 0's batch-norm statistics, which are those in the checkpoint, to every rank."""
        if self.world_size > 1:
            for network in networks:
                for buffer in network.buffers():
                    dist.broadcast(buffer, 0)


def get_distributed_context(device: torch.device) -> DistributedContext:
    if dist.is_initialized():
        return DistributedContext(dist.get_rank(), dist.get_world_size(), device)
    return DistributedContext(0, 1, device)
