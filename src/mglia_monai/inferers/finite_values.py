"""Checks that keep a damaged network from being reported as a scan without findings."""

from torch import Tensor, nn

from mglia_monai.utils.errors import InputError


def validate_weights(network: nn.Module) -> None:
    """Raise `InputError` if a weight is not finite, even in a layer that this scan would not reach."""
    tensors = {name: tensor for name, tensor in network.state_dict().items() if tensor.is_floating_point()}
    if not nn.utils.get_total_norm(list(tensors.values()), 1).isfinite():
        name = min(tensors, key=lambda name: bool(tensors[name].isfinite().all()))
        raise InputError(f"The network's weight `{name}` is not finite. Restore `model.pt`, or train the model again.")


def validate_logits(logits: Tensor) -> Tensor:
    """Return `logits`, or raise `InputError` if any is not finite."""
    if not logits.float().sum().isfinite():
        raise InputError(
            "The network's output is not finite, so the scan cannot be segmented. Check the scan's voxel values and "
            "the bundle's `model.pt`; on a GPU, set `inferer#amp` to false."
        )
    return logits
