"""Distributed execution under `torchrun`. A single process is rank 0 in a world of size 1.

`ignite.distributed.get_rank` is not a substitute: in a process group that Ignite did not create, each call is a
collective operation, which deadlocks when only one rank makes it.
"""

import atexit
import logging
import os
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn


def init_distributed(timeout_minutes: float = 720) -> None:
    """Initialize the process group if `torchrun` started this process, and restrict progress logging to rank zero.

    Args:
        timeout_minutes: how long a collective operation waits for the other ranks.
    """
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ or _is_initialized():
        return
    if torch.cuda.is_available():
        torch.cuda.set_device(get_local_rank())
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes))
    atexit.register(dist.destroy_process_group)
    if not is_rank_zero():
        logging.getLogger("mglia_monai").setLevel(logging.ERROR)


def get_rank() -> int:
    """Return this process's rank."""
    return dist.get_rank() if _is_initialized() else 0


def get_world_size() -> int:
    """Return the number of ranks."""
    return dist.get_world_size() if _is_initialized() else 1


def get_local_rank() -> int:
    """Return the rank among this host's processes. It is valid before `init_distributed`."""
    return int(os.environ.get("LOCAL_RANK", 0))


def get_local_world_size() -> int:
    """Return the number of ranks on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_rank_zero() -> bool:
    """Return whether this is the rank that writes shared files and logs progress."""
    return get_rank() == 0


def partition_by_rank[T](items: Sequence[T]) -> Sequence[T]:
    """Return this rank's round-robin partition of `items`."""
    return items[get_rank() :: get_world_size()]


def all_gather[T](items: Sequence[T] = ()) -> list[T]:
    """Return the concatenated `items` of all ranks, in rank order. Every rank must call it, so it is also a barrier."""
    items_by_rank: list[Any] = [items] * get_world_size()
    if _is_initialized():
        dist.all_gather_object(items_by_rank, list(items))
    return [item for rank_items in items_by_rank for item in rank_items]


def wrap_ddp(network: nn.Module) -> nn.Module:
    """Wrap `network` in `DistributedDataParallel`, or return it unwrapped if there is no process group."""
    if not _is_initialized():
        return network
    # Without deep supervision, the heads of the coarser decoder levels receive no gradient.
    return nn.parallel.DistributedDataParallel(network, find_unused_parameters=True)


def broadcast_buffers(network: nn.Module) -> None:
    """Copy rank zero's batch-norm statistics to all ranks, each of which has updated them from its own last batch."""
    if _is_initialized():
        for buffer in network.buffers():
            dist.broadcast(buffer, 0)


def _is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
