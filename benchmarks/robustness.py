"""Count the scans whose findings change under small perturbations: python benchmarks/robustness.py IMAGES [--bundle B]

Findings are unchanged if both runs have equally many, and each lies within 3 mm of one of the other run.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from mglia_monai import Segmenter
from mglia_monai.anatomy.attenuation import AIR_HU, SOFT_TISSUE_HU
from mglia_monai.geometry.boxes import make_box
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.filenames import list_image_files
from mglia_monai.io.reader import read_scan
from mglia_monai.io.writer import to_nifti

_MATCH_DISTANCE_MM = 3


def transform_content(scan: Volume, transform_mm: np.ndarray) -> tuple[Volume, np.ndarray]:
    """Return `scan` with its content moved by the 4x4 `transform_mm` on the same grid, and that transform."""
    to_source = np.linalg.inv(scan.affine) @ np.linalg.inv(transform_mm) @ scan.affine
    hu = ndimage.affine_transform(scan.voxels, to_source, order=1, cval=AIR_HU)
    return Volume(hu, scan.affine), transform_mm


def iterate_perturbations(scan: Volume) -> Iterator[tuple[str, Volume, np.ndarray]]:
    """Yield each perturbation's name, the perturbed scan, and the 4x4 transform of positions into it."""
    yield "A crop of 3 voxels", scan.crop(make_box((3, 3, 3), scan.grid.shape)), np.eye(4)
    yield "A half-voxel shift", *transform_content(scan, from_matvec(np.eye(3), scan.affine[:3, :3].sum(1) / 2))
    rotation = Rotation.from_euler("z", 5, degrees=True).as_matrix()
    center_mm = scan.grid.corners_mm.mean(0)
    yield "A rotation by 5°", *transform_content(scan, from_matvec(rotation, center_mm - rotation @ center_mm))
    hu = scan.voxels - np.rint(0.1 * (scan.voxels - SOFT_TISSUE_HU).clip(0)).astype(np.int16)
    yield "10% less contrast", Volume(hu, scan.affine), np.eye(4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=Path)
    parser.add_argument("--bundle", type=Path)
    arguments = parser.parse_args()
    segmenter = Segmenter(arguments.bundle)

    def locate_findings(scan: Volume) -> np.ndarray:
        findings = segmenter.segment(to_nifti(scan)).findings
        return np.reshape([finding.center_ras_mm for finding in findings], (-1, 3))

    paths = list_image_files(arguments.images)
    changed_counts: Counter[str] = Counter()
    for scan in map(read_scan, paths):
        original_mm = locate_findings(scan)
        for name, perturbed, transform_mm in iterate_perturbations(scan):
            is_near = cdist(original_mm @ transform_mm[:3, :3].T + transform_mm[:3, 3], locate_findings(perturbed))
            is_near = is_near < _MATCH_DISTANCE_MM
            is_equal = is_near.shape[0] == is_near.shape[1] and is_near.any(0).all() and is_near.any(1).all()
            changed_counts[name] += not is_equal
    for name, count in changed_counts.items():
        print(f"{name} changes the findings of {count} of {len(paths)} scans.")


if __name__ == "__main__":
    main()
