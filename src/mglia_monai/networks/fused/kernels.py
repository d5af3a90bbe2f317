"""The Numba kernels of the fused block. Arrays are (voxels, channels), and each thread processes chunks of voxels.

A `padded` array has rows of zeros between those of the voxels, so that voxel n is in row `row_indices[n]`
and its 27 neighbors are at the same `offsets` from that row for every n. `z` is the output of the depthwise
convolution, `norm` has the batch norm's mean, scale and shift, and a `d_` prefix denotes a gradient. Sums over voxels
are accumulated in one slice for each thread.
"""

from typing import Any

import numba
import numpy as np
from numpy import ndarray

from mglia_monai.networks.fused.simd import (
    VECTOR_WIDTH,
    broadcast_values,
    load_vectors,
    select_where_positive,
    store_vectors,
)
from mglia_monai.runtime.jit import compile_kernel, compile_parallel_kernel

KERNEL_VOLUME = 27

_CHUNK_SIZE = 128
_ONE_ROW = (0,)


@compile_parallel_kernel
def expand_channels(
    x: ndarray, weight: ndarray, bias: ndarray, row_indices: ndarray, padded: ndarray, thread_count: int
) -> None:
    """Write the ReLU of the pointwise expansion of `x` to `padded`."""
    for thread in numba.prange(thread_count):
        buffer = np.empty((_CHUNK_SIZE, padded.shape[1]), np.float32)
        for start, stop in _list_chunks(len(x), thread, thread_count):
            _multiply_matrices(buffer, x[start:stop], weight, False)
            for channel in range(0, padded.shape[1], VECTOR_WIDTH):
                for n in range(start, stop):
                    value = load_vectors(buffer, _ONE_ROW, n - start, channel) + load_vectors(
                        bias, _ONE_ROW, 0, channel
                    )
                    store_vectors(padded, _ONE_ROW, row_indices[n], channel, select_where_positive(value, value))


@compile_parallel_kernel
def convolve_depthwise(
    padded: ndarray, kernel: ndarray, offsets: ndarray, row_indices: ndarray, z: ndarray, sums: ndarray
) -> None:
    """Write the depthwise convolution to `z`, and add the sums of `z` and of its squares to `sums`."""
    for thread in numba.prange(len(sums)):
        for start, stop in _list_chunks(len(z), thread, len(sums)):
            _convolve_rows(z[start:stop], padded, row_indices[start:stop], offsets, kernel)
            for channel in range(0, z.shape[1], VECTOR_WIDTH):
                total = _make_zero_vector(kernel)
                squares = _make_zero_vector(kernel)
                for n in range(start, stop):
                    value = load_vectors(z, _ONE_ROW, n, channel)
                    total += value
                    squares += value * value
                _accumulate_vector(sums[thread], 0, channel, total)
                _accumulate_vector(sums[thread], 1, channel, squares)


@compile_parallel_kernel
def project_channels(
    z: ndarray, norm: ndarray, weight: ndarray, x: ndarray, shortcut: ndarray, output: ndarray, thread_count: int
) -> None:
    """Write the pointwise projection of the normalized and activated `z`, plus the shortcut of `x`, to `output`."""
    for thread in numba.prange(thread_count):
        activated = np.empty((_CHUNK_SIZE, z.shape[1]), np.float32)
        for start, stop in _list_chunks(len(z), thread, thread_count):
            _normalize_and_activate(activated, z[start:stop], norm)
            _apply_shortcut(output[start:stop], x[start:stop], shortcut)
            _multiply_matrices(output[start:stop], activated[: stop - start], weight, True)


@compile_parallel_kernel
def backpropagate_projection(
    d_output: ndarray,
    z: ndarray,
    norm: ndarray,
    weight: ndarray,
    row_indices: ndarray,
    d_padded: ndarray,
    d_weight: ndarray,
    sums: ndarray,
) -> None:
    """Write the gradient before the ReLU to `d_padded`, and add its sum and that of it times `z - mean` to `sums`."""
    for thread in numba.prange(len(sums)):
        activated = np.empty((_CHUNK_SIZE, z.shape[1]), np.float32)
        d_activated = np.empty((_CHUNK_SIZE, z.shape[1]), np.float32)
        for start, stop in _list_chunks(len(z), thread, len(sums)):
            _normalize_and_activate(activated, z[start:stop], norm)
            _multiply_matrices(d_weight[thread], d_output[start:stop].T, activated, True)
            _multiply_matrices(d_activated, d_output[start:stop], weight, False)
            for channel in range(0, z.shape[1], VECTOR_WIDTH):
                total = _make_zero_vector(norm)
                centered_product = _make_zero_vector(norm)
                for n in range(start, stop):
                    value = select_where_positive(
                        load_vectors(activated, _ONE_ROW, n - start, channel),
                        load_vectors(d_activated, _ONE_ROW, n - start, channel),
                    )
                    store_vectors(d_padded, _ONE_ROW, row_indices[n], channel, value)
                    total += value
                    centered_product += value * (
                        load_vectors(z, _ONE_ROW, n, channel) - load_vectors(norm, _ONE_ROW, 0, channel)
                    )
                _accumulate_vector(sums[thread], 0, channel, total)
                _accumulate_vector(sums[thread], 1, channel, centered_product)


@compile_parallel_kernel
def backpropagate_batch_norm(
    z: ndarray, norm: ndarray, coefficients: ndarray, row_indices: ndarray, d_padded: ndarray
) -> None:
    """Subtract the gradient's regression on `z - mean`, with intercept and slope in `coefficients`, and scale it."""
    for n in numba.prange(len(z)):
        for channel in range(0, z.shape[1], VECTOR_WIDTH):
            fitted = load_vectors(coefficients, _ONE_ROW, 0, channel) + load_vectors(
                coefficients, _ONE_ROW, 1, channel
            ) * (load_vectors(z, _ONE_ROW, n, channel) - load_vectors(norm, _ONE_ROW, 0, channel))
            store_vectors(
                d_padded,
                _ONE_ROW,
                row_indices[n],
                channel,
                (load_vectors(d_padded, _ONE_ROW, row_indices[n], channel) - fitted)
                * load_vectors(norm, _ONE_ROW, 1, channel),
            )


@compile_parallel_kernel
def backpropagate_expansion(
    inputs: tuple[ndarray, ndarray, ndarray, ndarray],
    weights: tuple[ndarray, ndarray, ndarray],
    offsets: ndarray,
    row_indices: ndarray,
    d_x: ndarray,
    d_weight: ndarray,
    d_kernel: ndarray,
    d_shortcut: ndarray,
) -> None:
    """Compute the remaining gradients, with the bias's in the last row of `d_kernel`. Unused ones have no rows."""
    x, padded, d_padded, d_output = inputs
    weight, kernel, shortcut = weights
    reversed_offsets = -offsets
    for thread in numba.prange(len(d_kernel)):
        d_hidden = np.empty((_CHUNK_SIZE, padded.shape[1]), np.float32)
        for start, stop in _list_chunks(len(x), thread, len(d_kernel)):
            _convolve_rows(d_hidden, d_padded, row_indices[start:stop], reversed_offsets, kernel)
            _accumulate_kernel_gradient(d_kernel[thread], padded, d_padded, row_indices[start:stop], offsets)
            for channel in range(0, padded.shape[1], VECTOR_WIDTH):
                total = _make_zero_vector(kernel)
                for n in range(start, stop):
                    value = select_where_positive(
                        load_vectors(padded, _ONE_ROW, row_indices[n], channel),
                        load_vectors(d_hidden, _ONE_ROW, n - start, channel),
                    )
                    store_vectors(d_hidden, _ONE_ROW, n - start, channel, value)
                    total += value
                _accumulate_vector(d_kernel[thread], KERNEL_VOLUME, channel, total)
            _multiply_matrices(d_weight[thread], x[start:stop].T, d_hidden, True)
            if len(shortcut):
                _multiply_matrices(d_shortcut[thread], x[start:stop].T, d_output[start:stop], True)
            if len(d_x):
                _apply_shortcut(d_x[start:stop], d_output[start:stop], shortcut)
                _multiply_matrices(d_x[start:stop], d_hidden[: stop - start], weight, True)


@compile_kernel
def _list_chunks(count: int, thread: int, thread_count: int) -> list[tuple[int, int]]:
    index: Any = np.int64(thread)  # `prange` indices are unsigned, and mixed with signed integers give floats.
    first = count * index // thread_count
    last = count * (index + 1) // thread_count
    return [(start, min(start + _CHUNK_SIZE, last)) for start in range(first, last, _CHUNK_SIZE)]


@compile_kernel
def _get_tile_rows(first: int, count: int) -> tuple[int, ...]:
    """Return eight consecutive row indices from `first`. The last valid one replaces those from `count` on."""
    last = count - 1
    return (
        first,
        min(first + 1, last),
        min(first + 2, last),
        min(first + 3, last),
        min(first + 4, last),
        min(first + 5, last),
        min(first + 6, last),
        min(first + 7, last),
    )


@compile_kernel
def _multiply_matrices(output: ndarray, left: ndarray, right: ndarray, is_accumulating: bool) -> None:
    """Write `left @ right` to `output`, or add it to `output` if `is_accumulating`."""
    for first in range(0, len(left), 8):
        rows = _get_tile_rows(first, len(left))
        for channel in range(0, output.shape[1], VECTOR_WIDTH):
            tile = broadcast_values(left, rows, 0, 0) * load_vectors(right, _ONE_ROW, 0, channel)
            for k in range(1, left.shape[1]):
                tile += broadcast_values(left, rows, 0, k) * load_vectors(right, _ONE_ROW, k, channel)
            store_vectors(
                output, rows, 0, channel, tile + load_vectors(output, rows, 0, channel) if is_accumulating else tile
            )


@compile_kernel
def _convolve_rows(output: ndarray, padded: ndarray, row_indices: ndarray, offsets: ndarray, kernel: ndarray) -> None:
    for first in range(0, len(row_indices), 8):
        tile_rows = _get_tile_rows(first, len(row_indices))
        rows = (
            row_indices[tile_rows[0]],
            row_indices[tile_rows[1]],
            row_indices[tile_rows[2]],
            row_indices[tile_rows[3]],
            row_indices[tile_rows[4]],
            row_indices[tile_rows[5]],
            row_indices[tile_rows[6]],
            row_indices[tile_rows[7]],
        )
        for channel in range(0, output.shape[1], VECTOR_WIDTH):
            tile = load_vectors(padded, rows, offsets[0], channel) * load_vectors(kernel, _ONE_ROW, 0, channel)
            for position in range(1, len(offsets)):
                tile += load_vectors(padded, rows, offsets[position], channel) * load_vectors(
                    kernel, _ONE_ROW, position, channel
                )
            store_vectors(output, tile_rows, 0, channel, tile)


@compile_kernel
def _accumulate_kernel_gradient(
    d_kernel: ndarray, padded: ndarray, d_padded: ndarray, row_indices: ndarray, offsets: ndarray
) -> None:
    kernel_rows = (0, 1, 2, 3, 4, 5, 6, 7, 8)
    for first in range(0, KERNEL_VOLUME, 9):
        plane = offsets[first:]
        rows = (plane[0], plane[1], plane[2], plane[3], plane[4], plane[5], plane[6], plane[7], plane[8])
        for channel in range(0, padded.shape[1], VECTOR_WIDTH):
            tile = load_vectors(d_kernel, kernel_rows, first, channel)
            for row_index in row_indices:
                tile += load_vectors(padded, rows, row_index, channel) * load_vectors(
                    d_padded, _ONE_ROW, row_index, channel
                )
            store_vectors(d_kernel, kernel_rows, first, channel, tile)


@compile_kernel
def _normalize_and_activate(output: ndarray, z: ndarray, norm: ndarray) -> None:
    for channel in range(0, z.shape[1], VECTOR_WIDTH):
        mean = load_vectors(norm, _ONE_ROW, 0, channel)
        scale = load_vectors(norm, _ONE_ROW, 1, channel)
        shift = load_vectors(norm, _ONE_ROW, 2, channel)
        for n in range(len(z)):
            value = (load_vectors(z, _ONE_ROW, n, channel) - mean) * scale + shift
            store_vectors(output, _ONE_ROW, n, channel, select_where_positive(value, value))


@compile_kernel
def _apply_shortcut(output: ndarray, values: ndarray, shortcut: ndarray) -> None:
    """Write `values @ shortcut` to `output`. A `shortcut` without rows is the identity."""
    if len(shortcut):
        return _multiply_matrices(output, values, shortcut, False)
    for n in range(len(output)):
        for channel in range(0, output.shape[1], VECTOR_WIDTH):
            store_vectors(output, _ONE_ROW, n, channel, load_vectors(values, _ONE_ROW, n, channel))


@compile_kernel
def _make_zero_vector(finite: ndarray) -> object:
    return load_vectors(finite, _ONE_ROW, 0, 0) - load_vectors(finite, _ONE_ROW, 0, 0)


@compile_kernel
def _accumulate_vector(sums: ndarray, row: int, column: int, vector: object) -> None:
    store_vectors(sums, _ONE_ROW, row, column, load_vectors(sums, _ONE_ROW, row, column) + vector)
