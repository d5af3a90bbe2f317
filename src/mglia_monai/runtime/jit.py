"""Numba decorators with the package's compiler options. Import this module lazily, as Numba is slow to import."""

from collections.abc import Callable
from typing import Any

import numba


def compile_kernel(function: Callable, **options: Any) -> Any:
    """Compile `function` at its first call, and cache the machine code if a cache directory is writable.

    Args:
        function: a function in Numba's nopython subset.
        options: further options of `numba.njit`.
    """
    options |= {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # Numba found no writable cache directory.
        return numba.njit(function, **options)


def compile_parallel_kernel(function: Callable) -> Any:
    """Apply `compile_kernel` to a function that uses `numba.prange`."""
    return compile_kernel(function, parallel=True)
