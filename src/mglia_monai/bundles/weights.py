"""Reading and writing a bundle's weights, with checks for damage."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mglia_monai.utils.errors import InputError, summarize_error
from mglia_monai.utils.files import replace_atomically

WEIGHTS_FILE = "models/model.pt"

_RESTORE_ADVICE = "Restore the file from a copy, or use another bundle."


def find_weights_path(bundle_root: str | Path) -> Path:
    """Return the path of the bundle's weights, or raise `InputError` if the file does not exist."""
    path = Path(bundle_root) / WEIGHTS_FILE
    if not path.is_file():
        raise InputError(f"The bundle has no weights: {path} does not exist. {_RESTORE_ADVICE}")
    return path


def load_weights(network: nn.Module, bundle_root: str | Path, device: str | torch.device) -> nn.Module:
    """Load a bundle's weights into `network`, and return it on `device` in evaluation mode.

    Raises:
        InputError: if the file is missing or damaged, if its tensors do not match the network's exactly or are not
            finite, or if `device` is not available.
    """
    path = find_weights_path(bundle_root)
    content = read_tensor_file(path, _RESTORE_ADVICE)
    try:
        network.load_state_dict(content.get("model", content))
    except (RuntimeError, AttributeError, TypeError) as error:
        raise InputError(
            f"The weights in {path} do not match `network_def`: {summarize_error(error)} {_RESTORE_ADVICE}"
        ) from error
    if names := list_non_finite_tensors(network.state_dict()):
        raise InputError(
            f"{path} has NaN or infinite values in {len(names)} tensors, such as {names[0]}. {_RESTORE_ADVICE}"
        )
    return network.to(resolve_device(device)).eval()


def save_weights(state_dict: Mapping[str, Tensor], bundle_root: Path) -> None:
    """Write `state_dict` as the bundle's weights. Equal weights give identical files."""
    # Given a path, `torch.save` would store the temporary file's name in the archive.
    with replace_atomically(bundle_root / WEIGHTS_FILE, durable=True) as path, path.open("wb") as file:
        torch.save({name: tensor.detach().cpu().contiguous() for name, tensor in state_dict.items()}, file)


def read_tensor_file(path: Path, advice: str) -> Any:
    """Return the tensors and plain values in a file from `torch.save`, on the CPU.

    Raises:
        InputError: with `advice` appended, if the file is truncated, fails its checksums, or holds other objects.
    """
    try:
        verify_checksums(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError, PermissionError, FileNotFoundError:
        raise
    except Exception as error:  # The unpickler raises almost any type for damaged data.
        raise InputError(f"{path} is truncated or damaged ({summarize_error(error)}). {advice}") from error


def verify_checksums(path: Path) -> None:
    """Raise `ValueError` for a CRC mismatch, which `torch.load` ignores. PyTorch's legacy format has no CRCs."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if (entry_name := archive.testzip()) is not None:
                raise ValueError(f"the checksum of {entry_name} does not match")


def list_non_finite_tensors(state_dict: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that contain NaN or infinity."""
    return [name for name, tensor in state_dict.items() if not tensor.isfinite().all()]


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device, or raise `InputError` if PyTorch cannot allocate on it."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Cannot use the device '{name}': {summarize_error(error)}. Set `device` to cpu.") from error
