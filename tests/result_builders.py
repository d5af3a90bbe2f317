"""Small scans and results for the tests of result directories. They need no inference."""

import json
from dataclasses import replace

import numpy as np
from support import make_sphere, save_nifti

from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.reader import compute_content_hash, read_scan
from mglia_monai.records.candidates import Candidate
from mglia_monai.records.findings_file import FindingsFile, ModelInfo, Provenance, ScanInfo
from mglia_monai.records.mask_origin import MaskOrigin
from mglia_monai.results.result import Result

SHAPE = (24, 24, 20)
SPHERE_CENTER = (12, 12, 10)
SCORE = 0.8
MODEL = ModelInfo(name="test model", version="1", trained_on="nothing", weights_sha256="0" * 64)


def save_phantom(path, seed=0, is_enhanced=True):
    """Save a scan with 1 mm voxels: an enhanced sphere in tissue, beside air and bone. `seed` sets the noise."""
    voxels = np.random.default_rng(seed).normal(40, 5, SHAPE).astype(np.int16)
    voxels[:2] = -1000
    if is_enhanced:
        voxels[make_sphere(SHAPE, SPHERE_CENTER, 2.5)] = 300
    voxels[:, :2] = 1200
    return save_nifti(path, voxels)


def make_mask(radius=2.5, center=SPHERE_CENTER):
    return make_sphere(SHAPE, center, radius).astype(np.uint8)


def make_result(scan_path, has_finding=True):
    """Return what a model would give for a phantom: its sphere with `SCORE`, or no finding."""
    scan = read_scan(scan_path)
    mask = Volume(make_mask() if has_finding else np.zeros(SHAPE, np.uint8), scan.affine)
    description = FindingsFile(
        case="",
        model=MODEL,
        scan=ScanInfo(fingerprint=scan.compute_fingerprint()),
        provenance=Provenance(compute_content_hash(scan_path), "settings"),
        mask_origin=MaskOrigin.MODEL,
        threshold=0.5,
    )
    case = {"case": scan_path.name.split(".")[0], "image": str(scan_path)}
    candidates = [Candidate(lesion, SCORE) for lesion in find_lesions(mask)]
    result = Result.from_mask(case, scan, mask, description, candidates)
    return replace(result, probability=result.mask)


def read_findings_json(case_directory):
    return json.loads((case_directory / "findings.json").read_text())


def read_files(directory):
    """Return the content of each file under `directory`, by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def find_files_containing(directory, text):
    return [name for name, content in read_files(directory).items() if text.encode() in content]
