"""Devices, threads and distributed execution."""

from mglia_monai.runtime.distributed import init_distributed, is_rank_zero, wrap_ddp
from mglia_monai.runtime.process import (
    configure_allocator,
    get_default_device,
    get_start_method,
    get_worker_count,
    limit_threads,
)

__all__ = [
    "configure_allocator",
    "get_default_device",
    "get_start_method",
    "get_worker_count",
    "init_distributed",
    "is_rank_zero",
    "limit_threads",
    "wrap_ddp",
]
