"""The processes that torchrun starts. They shard files by rank, and synchronize only at the end."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank and the process count, globally and on this machine."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def from_environment(cls) -> ProcessGroup:
        """Read torchrun's environment variables. Without them, the group is this process alone."""

        def read_integer(name: str, default: int) -> int:
            text = os.environ.get(name, "") if "RANK" in os.environ else ""
            return int(text) if text.isdecimal() else default

        rank, world_size = read_integer("RANK", 0), read_integer("WORLD_SIZE", 1)
        if rank >= world_size:
            return cls(0, 1, 0, 1)
        return cls(rank, world_size, read_integer("LOCAL_RANK", 0), read_integer("LOCAL_WORLD_SIZE", 1) or 1)

    def select_device(self, device: str) -> str:
        """Return the GPU of this local rank if `device` is "auto" or "cuda", and otherwise `device`."""
        from pc3d.ops.backend import count_gpus

        gpu_count = count_gpus() if device in ("auto", "cuda") else 0
        return f"cuda:{self.local_rank % gpu_count}" if gpu_count and self.world_size > 1 else device

    def gather_objects[T](self, local_object: T) -> list[T]:
        """Return the object of each rank.

        This is also a barrier: torchrun terminates all ranks as soon as one exits with a failure status.
        """
        if self.world_size == 1 or "MASTER_ADDR" not in os.environ:
            return [local_object]
        from torch import distributed

        distributed.init_process_group("gloo", timeout=timedelta(days=30))
        gathered_objects: list[Any] = [None] * self.world_size
        distributed.all_gather_object(gathered_objects, local_object)
        distributed.destroy_process_group()
        return gathered_objects
