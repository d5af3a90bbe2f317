"""Multiplanar reformats and their contours."""

import numpy as np
import pytest
from support import make_sphere

from mglia_monai.geometry.volume import Volume
from mglia_monai.reports.reformat import Reformat, render_overlay
from mglia_monai.reports.rendering import VIEWS

SHAPE = (41, 41, 41)
AFFINE = np.diag([0.5, 0.5, 0.5, 1])
CENTER_MM = np.full(3, 10.0)


def test_overlay_draws_each_contour_in_radiological_convention():
    scan = Volume(np.zeros(SHAPE, np.int16), AFFINE)
    label = Volume(make_sphere(SHAPE, (30, 20, 20), 4), AFFINE)  # 5 mm to the patient's right.
    prediction = Volume(make_sphere(SHAPE, (20, 30, 20), 4), AFFINE)  # 5 mm anterior.

    axial = np.asarray(render_overlay(scan, label, prediction, CENTER_MM, 80, 0.25))[:, :80]

    for color, expected_center in (((0, 255, 0), (39.5, 19.5)), ((255, 0, 0), (19.5, 39.5))):
        pixels = np.argwhere((axial == color).all(-1))
        assert pixels.mean(0) == pytest.approx(expected_center, abs=0.7)
        assert np.linalg.norm(pixels - expected_center, axis=1).mean() == pytest.approx(8, abs=0.7)


def test_pixels_outside_the_scan_are_black():
    scan = Volume(np.full(SHAPE, 500, np.int16), AFFINE)
    image = np.asarray(Reformat(VIEWS[0], CENTER_MM, 60, 0.5).render_slices(scan, (0, 400)))
    assert image[10:50, 10:50].min() == 255
    assert image[:9].max() == image[:, 51:].max() == 0
