"""Tests of intensity windowing."""

import numpy as np
import pytest
import torch
from monai.data import MetaTensor

from mglia_monai.transforms.windowing import CTAWindow, CTAWindowd

HU = np.array([-1000, 50, 150, 500, 3000], np.int16).reshape(1, 5, 1, 1)
EXPECTED = [[0, 0.5, 1, 1, 1], [0, 0, 0.5, 1, 1], [0, 0, 0, 0.5, 1]]


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, lambda hu: torch.tensor(hu).float()])
def test_each_window_is_scaled_to_the_unit_interval_and_the_input_is_unchanged(convert):
    hu = convert(HU)
    assert CTAWindow()(hu).flatten(1).tolist() == EXPECTED
    np.testing.assert_array_equal(hu, HU)


def test_dictionary_form_preserves_the_affine_and_other_keys():
    affine = torch.diag(torch.tensor([0.5, 0.5, 2, 1], dtype=torch.double))
    result = CTAWindowd("image")({"image": MetaTensor(torch.tensor(HU), affine=affine), "case": "a"})
    assert (result["image"].flatten(1).tolist(), result["case"]) == (EXPECTED, "a")
    assert torch.equal(result["image"].affine, affine)


def test_descending_window_is_rejected():
    with pytest.raises(ValueError, match="100, 0"):
        CTAWindow([(100, 0)])
