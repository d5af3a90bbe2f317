"""Optional capabilities of a network. A network that has none of them maps windows to logits in `forward`."""

from typing import Protocol, TypeIs, get_protocol_members

from torch import Tensor

from mglia_monai.networks.mosaic import Mosaic

type TrainingOutputs = tuple[list[Tensor], Tensor | None]
"""The voxel logits of each deep supervision level, finest first, and the patch logits (B,) of a global branch."""


class GlobalBranchNetwork(Protocol):
    """A network whose global branch runs once per scan, and whose local branch runs once per window."""

    def compute_global_map(self, context: Tensor) -> Tensor: ...

    def sample_gate(self, global_map: Tensor, box: Tensor, size: list[int]) -> Tensor: ...

    def segment_window(self, window: Tensor, gate: Tensor) -> Tensor: ...


class CoarseDetectionNetwork(Protocol):
    """A network that can stop at a coarse decoder level."""

    def compute_coarse_logits(self, window: Tensor, gate: Tensor, level: int) -> Tensor: ...


class SupervisedNetwork(Protocol):
    """A network with further outputs for the loss."""

    def forward_supervised(self, image: Tensor, context: Tensor, box: Tensor) -> TrainingOutputs: ...


class MosaicNetwork(Protocol):
    """A network that can train on a tiled batch, because no output voxel depends on the complete window."""

    def forward_mosaic(self, image: Tensor, context: Tensor, box: Tensor, mosaic: Mosaic) -> TrainingOutputs: ...


def has_global_branch(network: object) -> TypeIs[GlobalBranchNetwork]:
    """Return whether `network` implements `GlobalBranchNetwork`."""
    return _has_members(network, GlobalBranchNetwork)


def has_coarse_detection(network: object) -> TypeIs[CoarseDetectionNetwork]:
    """Return whether `network` implements `CoarseDetectionNetwork`."""
    return _has_members(network, CoarseDetectionNetwork)


def has_supervised_forward(network: object) -> TypeIs[SupervisedNetwork]:
    """Return whether `network` implements `SupervisedNetwork`."""
    return _has_members(network, SupervisedNetwork)


def has_mosaic_forward(network: object) -> TypeIs[MosaicNetwork]:
    """Return whether `network` implements `MosaicNetwork`."""
    return _has_members(network, MosaicNetwork)


def _has_members(network: object, protocol: type) -> bool:
    # `isinstance` looks attributes up statically, and so misses the methods of a loaded TorchScript module.
    return all(hasattr(network, name) for name in get_protocol_members(protocol))
