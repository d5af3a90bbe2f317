"""Process-wide resources: threads, data loader workers, the allocator and the default device."""

import ctypes
import platform
import sys
from collections.abc import Callable, Sequence

import joblib
import torch
from tqdm import tqdm

from mglia_monai.runtime import distributed
from mglia_monai.runtime.memory import get_available_memory_bytes

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_TRIM_THRESHOLD_BYTES = 2**30
_DEFAULT_BYTES_PER_SCAN = 2 * 2**30  # Four int16 copies of a 512 x 512 x 1000 head and neck scan.
_MAX_WORKERS_PER_GPU = 16
_CAN_FORK = sys.platform == "linux"


def get_usable_cpu_count() -> int:
    """Return PyTorch's thread count, limited by the process's CPU affinity and its container's quota."""
    return min(torch.get_num_threads(), joblib.cpu_count())


def map_in_threads[T, R](
    function: Callable[[T], R],
    scans: Sequence[T],
    title: str | None = None,
    bytes_per_scan: int = _DEFAULT_BYTES_PER_SCAN,
) -> list[R]:
    """Apply `function` to each of `scans`, in as many threads as the cores and the available memory allow.

    Args:
        function: a thread-safe function of one element.
        scans: one element per scan.
        title: the label of a progress bar, which rank zero shows on a terminal. None shows no bar.
        bytes_per_scan: the peak memory of one call. The ranks on a host divide its cores and memory.

    Returns:
        The results, in the order of `scans`.
    """
    # `torchrun` sets OMP_NUM_THREADS=1, so PyTorch's thread count says nothing about the idle cores.
    host_thread_count = min(joblib.cpu_count(), get_available_memory_bytes() // max(bytes_per_scan, 1))
    thread_count = max(min(host_thread_count // distributed.get_local_world_size(), len(scans)), 1)
    results = joblib.Parallel(thread_count, prefer="threads", return_as="generator")(
        map(joblib.delayed(function), scans)
    )
    has_progress_bar = title and scans and distributed.is_rank_zero()
    return list(tqdm(results, title, len(scans), unit="scan", disable=None if has_progress_bar else True))


def limit_threads() -> None:
    """Set PyTorch's thread count to `get_usable_cpu_count()`."""
    torch.set_num_threads(get_usable_cpu_count())


def get_worker_count(device: str | torch.device) -> int:
    """Return the number of data loader workers per rank for training on `device`.

    CPU training gets one worker if it can be forked for each epoch and a hardware thread is idle. On a thread that
    PyTorch uses, the worker would delay all other threads at every layer.
    """
    if torch.device(device).type == "cpu":
        return int(_CAN_FORK and joblib.cpu_count() > get_usable_cpu_count() * distributed.get_world_size())
    return min(joblib.cpu_count() // max(torch.cuda.device_count(), 1), _MAX_WORKERS_PER_GPU)


def get_start_method(workers: int) -> str | None:
    """Return the `multiprocessing_context` for a data loader with `workers` processes.

    It is `fork` on Linux, because with Python's default each worker imports MONAI again in every epoch.
    """
    return "fork" if workers and _CAN_FORK else None


def configure_allocator() -> None:
    """Make glibc reuse freed memory. Page faults for newly mapped tensors cost a third of a CPU training step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)


def get_default_device() -> str:
    """Return this rank's CUDA device if CUDA is available, and otherwise `cpu`."""
    return f"cuda:{distributed.get_local_rank()}" if torch.cuda.is_available() else "cpu"
