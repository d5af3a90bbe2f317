"""Conversion of the checkpoint that GLIA-Net's authors published to a bundle."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.bundle import ConfigParser

from mglia_monai.bundles.weights import list_non_finite_tensors, verify_checksums
from mglia_monai.bundles.writing import write_bundle
from mglia_monai.networks.glia_net import GLIANet
from mglia_monai.utils.bundle_paths import get_shipped_bundle
from mglia_monai.utils.errors import InputError, summarize_error
from mglia_monai.utils.files import require_empty_directory

TERMS = (
    "These weights are GLIA-Net's (Bo et al., Patterns 2021, doi 10.1016/j.patter.2020.100197). Its authors released "
    "them for non-commercial research only, and their terms apply to this bundle and to all that is derived from it."
)

_PUBLISHED_STEP = 245_700
_PUBLISHED_INFERENCE = {
    "threshold": 0.5,
    "min_volume_mm3": 0.0,
    "inferer": {
        "_target_": "mglia_monai.inferers.GlobalToLocalInferer",
        "plan": {"_target_": "mglia_monai.inferers.GLIAWindowPlanner"},
        "context": {"_target_": "mglia_monai.inferers.GLIAContext"},
        "intensity": {"_target_": "mglia_monai.transforms.CTAWindow", "windows_hu": "@windows_hu"},
        "amp": False,
    },
    "postprocessing": {
        "_target_": "Compose",
        "transforms": [
            {
                "_target_": "mglia_monai.transforms.LesionMaskd",
                "keys": "pred",
                "threshold": "@threshold",
                "min_volume_mm3": "@min_volume_mm3",
            }
        ],
    },
}
_PUBLISHED_WINDOWS_HU = [[0, 100], [100, 200], [200, 800]]
_ADVICE = "Download the checkpoint from GLIA-Net's authors again."


def import_glianet(checkpoint_path: Path, bundle_root: Path) -> None:
    """Write a bundle that runs a GLIA-Net checkpoint with its authors' sliding windows and blending.

    Raises:
        InputError: if `bundle_root` is not empty, or the file is damaged or is not a GLIA-Net checkpoint.
    """
    require_empty_directory(bundle_root)
    checkpoint = _read_checkpoint(checkpoint_path)
    network = GLIANet()
    try:
        weights = {name.removeprefix("module."): tensor for name, tensor in checkpoint["model_state_dict"].items()}
        network.load_state_dict(weights)
    except (KeyError, TypeError, IndexError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"{checkpoint_path} is not a GLIA-Net checkpoint: {summarize_error(error)}. {_ADVICE}"
        ) from error
    if names := list_non_finite_tensors(weights):
        raise InputError(f"{checkpoint_path} has NaN or infinite values in {names[0]}. {_ADVICE}")

    step = int(checkpoint.get("num_iteration", 0))
    data = "1,186 clinical CTAs" if step == _PUBLISHED_STEP else "unknown data, as this is not the published step"
    metadata_entries = {
        "name": "glia_net_aneurysm_segmentation",
        "description": "GLIA-Net, converted from a checkpoint. Segments intracranial aneurysms in head CT angiography.",
        "authors": "Bo et al. (the weights)",
        "copyright": "The weights belong to GLIA-Net's authors, and are for non-commercial research only",
        "trained_on": f"{data} (GLIA-Net at step {step:,}; for non-commercial research only)",
        "training_steps": step,
        "eval_metrics": {},
        "fingerprints": {},
    }
    template_root = get_shipped_bundle()
    config = ConfigParser.load_config_files(
        [template_root / "configs" / name for name in ("train.yaml", "glia_net.yaml")]
    )
    config["windows_hu"] = _PUBLISHED_WINDOWS_HU
    write_bundle(
        bundle_root, template_root, config, network.state_dict(), metadata_entries, TERMS, _PUBLISHED_INFERENCE
    )


def _read_checkpoint(path: Path) -> Any:
    """Load only tensors and plain values. The best score may be a NumPy scalar, pickled by NumPy 1 or 2."""
    scalar = np.float64(0).__reduce__()[0]
    allowed: list[Any] = [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    allowed += [np.dtype, *(type(np.dtype(name)) for name in ("f2", "f4", "f8", "i4", "i8", "bool"))]
    try:
        verify_checksums(path)
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, zipfile.BadZipFile, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise InputError(f"{path} is damaged, or holds more than weights and plain values. {_ADVICE}") from error
