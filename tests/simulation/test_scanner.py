from dataclasses import replace

import numpy as np
import pytest

from mglia_monai.simulation.scanner import sample_scanner


def test_noise_has_requested_deviation_and_gaussian_correlation():
    rng = np.random.default_rng(0)
    scanner = sample_scanner((32, 32, 32), rng)
    grid = scanner.phantom_grid
    scanner = replace(scanner, scan_grid=grid, blur_sigmas_mm=grid.spacing_mm, sharpening=0, noise_hu=18)
    hu = scanner.acquire_image(np.full(grid.shape, 40, np.float32), rng)[3:-3, 3:-3, 3:-3]
    assert hu.mean() == pytest.approx(40, abs=1)
    assert hu.std() == pytest.approx(18, rel=0.05)
    # White noise filtered with a standard deviation of one voxel has a lag-1 correlation of exp(-1/4).
    assert np.corrcoef(hu[1:].ravel(), hu[:-1].ravel())[0, 1] == pytest.approx(np.exp(-0.25), abs=0.02)


def test_sampled_scanners_include_thin_slices_and_isotropic_resampling():
    scanners = [sample_scanner(None, np.random.default_rng(seed)) for seed in range(100)]
    spacings_mm = np.array([scanner.scan_grid.spacing_mm for scanner in scanners])
    assert (spacings_mm.min(1) >= 0.8).sum() >= 10
    assert (spacings_mm.max(1) <= 0.63).sum() >= 25
    assert max(scanner.phantom_grid.spacing_mm.max() for scanner in scanners) <= 0.8
