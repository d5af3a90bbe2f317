"""An inverted residual block as one autograd function, for training on the CPU.

There, PyTorch is slow for the gradient of a 3D depthwise convolution and for narrow matrix products, and each layer is
another pass through memory. The fused kernels take a chunk of voxels through several layers while it is in the cache.
"""

import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor, nn

from mglia_monai.networks.fused import kernels
from mglia_monai.networks.fused.kernels import KERNEL_VOLUME


def run_fused_block(x: Tensor, body: Any, shortcut: nn.Module) -> Tensor:
    """Return `body(x) + shortcut(x)` in training mode, and update the running statistics of the batch norm.

    Args:
        x: float32 (B, C, X, Y, Z) on the CPU. C is a multiple of 8, unless `x` needs no gradient.
        body: the layers of an `InvertedResidual` whose `out_channels` is a multiple of 8.
        shortcut: its pointwise convolution, or the identity.
    """
    expansion, _, depthwise, batch_norm, _, projection = body
    weights = [layer.weight.flatten(1) for layer in (expansion, depthwise, projection)]
    weights.append(shortcut.weight.flatten(1) if isinstance(shortcut, nn.Conv3d) else x.new_zeros(0, 0))
    channels_last = x.as_subclass(Tensor).movedim(1, -1).contiguous()  # A MetaTensor has another `new_empty`.
    output = _FusedBlock.apply(channels_last, *weights, expansion.bias, batch_norm.weight, batch_norm.bias, batch_norm)
    return output.movedim(-1, 1)


class _FusedBlock(torch.autograd.Function):
    """The input and the output have channels last. Pointwise weights are (out, in), and depthwise weights (C, 27).

    `z` is the output of the depthwise convolution, and a `d_` prefix denotes a gradient.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, expansion, depthwise, projection, shortcut, bias, gamma, beta, batch_norm = inputs
        rows = x.flatten(0, 3)
        row_count = len(rows)
        hidden_channels = len(expansion)
        thread_count = _synchronize_thread_count()
        row_indices, offsets, _ = _compute_layout(x.shape[:4])
        padded = _allocate_padded(x.shape[:4], hidden_channels)
        z = x.new_empty(row_count, hidden_channels)
        sums = x.new_zeros(thread_count, 2, hidden_channels)
        output = x.new_empty(*x.shape[:4], len(projection))

        kernels.expand_channels(*_to_arrays(rows, expansion.T, bias[None], row_indices, padded), thread_count)
        kernels.convolve_depthwise(*_to_arrays(padded, depthwise.T, offsets, row_indices, z, sums))
        mean, mean_square = sums.sum(0) / row_count
        variance = (mean_square - mean**2).clamp_(min=0)
        inverse_std = (variance + batch_norm.eps).rsqrt()
        norm = torch.stack([mean, gamma * inverse_std, beta])
        kernels.project_channels(
            *_to_arrays(z, norm, projection.T, rows, shortcut.T, output.flatten(0, 3)), thread_count
        )

        batch_norm.running_mean.lerp_(mean, batch_norm.momentum)
        batch_norm.running_var.lerp_(variance * (row_count / max(row_count - 1, 1)), batch_norm.momentum)
        batch_norm.num_batches_tracked += 1
        ctx.save_for_backward(x, expansion, depthwise, projection, shortcut, padded, z, norm, inverse_std)
        return output

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, expansion, depthwise, projection, shortcut, padded, z, norm, inverse_std = ctx.saved_tensors
        rows = x.flatten(0, 3)
        hidden_channels = len(expansion)
        thread_count = _synchronize_thread_count()
        row_indices, offsets, _ = _compute_layout(x.shape[:4])
        d_output = output_gradients[0].contiguous().flatten(0, 3)
        d_padded = _allocate_padded(x.shape[:4], hidden_channels)
        sums = x.new_zeros(thread_count, 2, hidden_channels)
        d_projection = x.new_zeros(thread_count, *projection.shape)
        d_expansion = x.new_zeros(thread_count, *expansion.T.shape)
        d_depthwise = x.new_zeros(thread_count, KERNEL_VOLUME + 1, hidden_channels)
        d_shortcut = x.new_zeros(thread_count, *shortcut.T.shape)
        d_x = x.new_empty(len(rows) if ctx.needs_input_grad[0] else 0, rows.shape[1])

        kernels.backpropagate_projection(
            *_to_arrays(d_output, z, norm, projection, row_indices, d_padded, d_projection, sums)
        )
        d_beta, centered_product = sums.sum(0)
        coefficients = torch.stack([d_beta, centered_product * inverse_std**2]) / len(rows)
        kernels.backpropagate_batch_norm(*_to_arrays(z, norm, coefficients, row_indices, d_padded))
        kernels.backpropagate_expansion(
            _to_arrays(rows, padded, d_padded, d_output),
            _to_arrays(expansion, depthwise.T, shortcut),
            *_to_arrays(offsets, row_indices, d_x, d_expansion, d_depthwise, d_shortcut),
        )
        d_depthwise = d_depthwise.sum(0)
        return (
            d_x.view(x.shape) if len(d_x) else None,
            d_expansion.sum(0).T,
            d_depthwise[:KERNEL_VOLUME].T,
            d_projection.sum(0),
            d_shortcut.sum(0).T,
            d_depthwise[KERNEL_VOLUME],
            centered_product * inverse_std,
            d_beta,
            None,
        )


class _Layout(NamedTuple):
    """For a padded array: each voxel's row, the row offsets of its 27 neighbors, and the rows of zero padding."""

    row_indices: Tensor
    offsets: Tensor
    padding_indices: Tensor


@functools.lru_cache(32)
def _compute_layout(shape: torch.Size) -> _Layout:
    """Return the layout for `shape`, (B, X, Y, Z). One line of zeros pads the voxels on both sides of it."""
    padded_shape = (shape[0], *(length + 1 for length in shape[1:]))
    strides = torch.tensor([padded_shape[2] * padded_shape[3], padded_shape[3], 1])
    row_count = math.prod(padded_shape)
    row_indices = (torch.arange(row_count).view(padded_shape)[:, :-1, :-1, :-1] + strides.sum()).flatten()
    offsets = (torch.cartesian_prod(*[torch.arange(-1, 2)] * 3) * strides).sum(1)
    is_padding = torch.ones(row_count + int(strides.sum()), dtype=torch.bool).index_fill_(0, row_indices, False)
    return _Layout(row_indices, offsets, is_padding.nonzero()[:, 0])


def _allocate_padded(shape: torch.Size, channel_count: int) -> Tensor:
    row_indices, _, padding_indices = _compute_layout(shape)
    return torch.empty(len(row_indices) + len(padding_indices), channel_count).index_fill_(0, padding_indices, 0)


def _synchronize_thread_count() -> int:
    """Limit Numba to PyTorch's thread count, and return Numba's."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    if torch.get_num_threads() != thread_count:  # Numba's initialization resets the shared OpenMP runtime to all cores.
        torch.set_num_threads(thread_count)
    return numba.get_num_threads()


def _to_arrays(*tensors: Tensor) -> tuple[np.ndarray, ...]:
    return tuple(tensor.detach().contiguous().numpy() for tensor in tensors)
