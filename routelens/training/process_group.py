"""The processes that share one run under `torchrun`. Without it, the group has one member."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from routelens.devices import find_device


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The leader alone reads and writes the run's files."""
        return self.rank == 0

    def share(self, batch_size: int) -> slice:
        return slice(self.rank * batch_size // self.size, (self.rank + 1) * batch_size // self.size)

    def average(self, tensors: list[Tensor]) -> None:
        """Replace each tensor by its mean over the processes, in one exchange."""
        if self.size == 1:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.size)
        dist.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))

    def from_leader(self, value: Any) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box)
        return box[0]


@contextmanager
def process_group(device_name: str) -> Iterator[ProcessGroup]:
    device = find_device(device_name)
    if not dist.is_available() or not dist.is_torchelastic_launched():
        with torch.cuda.device(device if device.type == "cuda" else -1):
            yield ProcessGroup(device)
        return
    if device.type == "cuda":
        device = find_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    # The optimiser imports this. Imported once a group exists, it keeps that group's threads alive for good, and
    # they can abort the process as Python exits.
    import_module("torch._dynamo")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(device, dist.get_rank(), dist.get_world_size())
        dist.barrier()  # no process ends before the leader has written the checkpoint
    finally:
        dist.destroy_process_group()
