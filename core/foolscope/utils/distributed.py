"""Sharding and collective operations over the processes that torchrun starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

# torchvision imports this too. Imported once a group exists, it keeps that group as a default argument,
# so the group's threads outlive `destroy_process_group` and can abort the process as it exits.
import torch.distributed.nn


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and `rank` among `size` processes. The default is a single process."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this process prints and writes the output."""
        return self.rank == 0

    def get_shard[T](self, items: list[T]) -> list[T]:
        """Return every `size`-th of `items`, starting at index `rank`."""
        return items[self.rank :: self.size]

    def gather[T](self, value: T) -> list[T]:
        """Return the picklable `value` of every process, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def average_tensors(self, tensors: list[torch.Tensor]) -> None:
        """Replace each of `tensors`, in place, with its mean over all processes."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            dist.all_reduce(flat)
            for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view_as(tensor))


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join torchrun's process group, if there is one. With a CUDA `device`, each process takes its local rank's."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
