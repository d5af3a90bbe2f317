"""Measurement errors on real sacs: MGLIA_TEST_DATA=... python benchmarks/measurements.py [--development]

Each sac in `anatomy/sacs` is rotated at random and rendered as CTA at 0.5 mm, with blur and noise. The method was
developed on every second patient, which `--development` reports; by default the other patients are reported.
"""

import argparse
import csv
import os
import zlib
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from mglia_monai.geometry.grid import Grid
from mglia_monai.geometry.lesions import find_lesions
from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.io.reader import read_volume
from mglia_monai.morphometry.measurements import measure_sac
from mglia_monai.morphometry.parent_vessel import ParentVessel
from mglia_monai.morphometry.sac import Sac

MEASUREMENT_NAMES = ("max_diameter_mm", "volume_mm3", "dome_area_mm2", "neck_diameter_mm", "height_mm")
SPACING_MM = 0.5
PADDING_VOXELS = 8
SAC_LABEL = 2
TISSUE_HU = 35
BLUR_SIGMA_RANGE_MM = (0.3, 0.5)
ENHANCEMENT_RANGE_HU = (245, 485)
NOISE_RANGE_HU = (6, 18)
MISSING_VALUE_ERROR = 999  # A missing measurement ranks as the largest error.


def render_sac(path: Path) -> tuple[Volume, Volume]:
    """Return a synthetic scan of the label map at `path`, and the sac's mask on the same grid."""
    rng = np.random.default_rng(zlib.crc32(path.name.encode()))
    labels = read_volume(path)
    labels = Volume(np.pad(labels.voxels, 1), labels.affine)
    size = int(np.linalg.norm(np.ptp(labels.grid.corners_mm, axis=0)) / SPACING_MM) + PADDING_VOXELS
    steps_mm = SPACING_MM * Rotation.random(rng=rng).as_matrix()
    grid = Grid.from_center(labels.grid.corners_mm.mean(0), (size,) * 3, steps_mm)

    lumen = np.pad(labels.voxels > 0, PADDING_VOXELS).astype(float)
    lumen = ndimage.gaussian_filter(lumen, rng.uniform(*BLUR_SIGMA_RANGE_MM) / labels.grid.spacing_mm)
    lumen_grid = labels.grid.crop(tuple(slice(-PADDING_VOXELS, size + PADDING_VOXELS) for size in labels.voxels.shape))
    hu = TISSUE_HU + resample(Volume(lumen, lumen_grid.affine), grid).numpy() * rng.uniform(*ENHANCEMENT_RANGE_HU)
    hu += rng.normal(0, rng.uniform(*NOISE_RANGE_HU), grid.shape)
    mask = resample(Volume(labels.voxels == SAC_LABEL, labels.affine), grid).numpy() > 0.5
    return Volume(np.rint(hu).astype(np.int16), grid.affine), Volume(mask, grid.affine)


def measure_rendered_sac(path: Path) -> list[float | None]:
    """Return the values of `MEASUREMENT_NAMES` for the label map at `path`."""
    scan, mask = render_sac(path)
    lesion = max(find_lesions(mask), key=lambda lesion: lesion.volume_mm3)
    measurements = measure_sac(ParentVessel.from_sac(Sac.from_lesion(lesion, scan), scan), scan)
    return [getattr(measurements, name) for name in MEASUREMENT_NAMES]


def get_patient_id(row: dict[str, str]) -> str:
    return row["id"].split("-")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--development", action="store_true")
    start_index = 0 if parser.parse_args().development else 1
    sac_directory = Path(os.environ["MGLIA_TEST_DATA"]) / "anatomy" / "sacs"
    rows = list(csv.DictReader((sac_directory / "measures.csv").read_text().splitlines()))
    patient_ids = sorted(set(map(get_patient_id, rows)))[start_index::2]
    rows = [row for row in rows if get_patient_id(row) in patient_ids]

    actual = np.array([measure_rendered_sac(sac_directory / f"{row['id']}.nii.gz") for row in rows], float)
    reference = np.array([[row[name] for name in MEASUREMENT_NAMES] for row in rows], float)
    print(f"{len(rows)} sacs of {len(patient_ids)} patients; a neck was found in {np.isfinite(actual[:, -1]).sum()}.")
    print(f"{'':20}{'median error':>16}{'90th percentile':>16}{'median bias':>16}")
    for name, errors, reference_values in zip(MEASUREMENT_NAMES, (actual - reference).T, reference.T, strict=True):
        unit = "mm"
        if not name.endswith("_mm"):
            errors = 100 * errors / reference_values
            unit = "% "
        percentiles = np.percentile(np.nan_to_num(np.abs(errors), nan=MISSING_VALUE_ERROR), (50, 90))
        print(f"{name:20}" + "".join(f"{value:13.2f} {unit}" for value in (*percentiles, np.nanmedian(errors))))


if __name__ == "__main__":
    main()
