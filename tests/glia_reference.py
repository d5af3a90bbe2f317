"""The synthetic weights and scan for which the reference outputs of the published GLIA-Net were computed."""

import json
import zlib

import nibabel as nib
import numpy as np
import torch


def make_reference_weights(shapes_path):
    """Return a seeded state dict with the keys and shapes of the JSON file `shapes_path`."""
    weights = {}
    for key, shape in json.loads(shapes_path.read_text()).items():
        noise = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        if len(shape) == 5:
            value = noise * np.sqrt(2 / np.prod(shape[1:]))
        else:
            value = (1 if key.endswith(".weight") else 0) + 0.1 * noise
        weights[key] = torch.tensor(value, dtype=torch.float32)
    return weights


def make_reference_scan():
    """Return a NIfTI image of superimposed sinusoids."""
    z, y, x = np.indices((110, 150, 128))
    hu = np.rint(200 + 500 * np.sin(z / 7) * np.cos(y / 11) + 300 * np.sin((x + 2 * y + 3 * z) / 13))
    return nib.Nifti1Image(hu.T.astype(np.int16), np.diag([-0.45, -0.45, 0.7, 1]))
