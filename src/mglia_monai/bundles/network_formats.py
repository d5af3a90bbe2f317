"""Export of a network to TorchScript and ONNX."""

import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from monai.data import save_net_with_metadata
from torch import nn

from mglia_monai.networks.protocols import has_global_branch

_WINDOW_SHAPE = (32, 32, 32)
_CONTEXT_SHAPE = (16, 16, 16)
_ONNX_OPSET_VERSION = 20  # The first with 3D `GridSample`.


def write_torchscript(network: nn.Module, bundle_root: Path, metadata: dict[str, Any]) -> None:
    """Write `models/model.ts`, with the metadata and the bundle's `inference.json` embedded."""
    extra_files = {"inference.json": (bundle_root / "configs" / "inference.json").read_bytes()}
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):  # It is deprecated.
        path = Path(directory) / "model.ts"
        save_net_with_metadata(torch.jit.script(network), str(path), meta_values=metadata, more_extra_files=extra_files)
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(bundle_root / "models" / "model.ts", "w") as target:
            for entry in source.infolist():
                # The debug records contain the paths of the source files, which may contain the user's name.
                if not entry.filename.endswith(".debug_pkl"):
                    target.writestr(entry, source.read(entry))


def write_onnx(network: nn.Module, bundle_root: Path, input_channel_count: int) -> None:
    """Write `models/model.onnx`, with dynamic spatial axes. A global branch adds the inputs `context` and `box`."""
    inputs = {"image": torch.rand(1, input_channel_count, *_WINDOW_SHAPE)}
    if has_global_branch(network):
        inputs |= {"context": torch.rand(1, input_channel_count, *_CONTEXT_SHAPE), "box": torch.eye(3, 4)[None]}
    dynamic_axes = {name: {axis: f"{name}_{axis}" for axis in (2, 3, 4)} for name in (*inputs, "pred") if name != "box"}
    with warnings.catch_warnings(action="ignore"):  # The TorchScript-based exporter is deprecated.
        torch.onnx.export(
            network,
            tuple(inputs.values()),
            bundle_root / "models" / "model.onnx",
            input_names=list(inputs),
            output_names=["pred"],
            dynamic_axes=dynamic_axes,
            opset_version=_ONNX_OPSET_VERSION,
            dynamo=False,
        )
