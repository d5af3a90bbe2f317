import numpy as np
import pytest
import torch
from dataset_files import ARTERY, SAC, write_phantom_dataset
from monai.transforms import Compose
from torch.utils.data import DataLoader

from mglia_monai.data.cache import ScanCache
from mglia_monai.data.datasets import PatchDataset, PatchIndexSampler, ScanDataset
from mglia_monai.data.layouts import list_cases
from mglia_monai.transforms.sampling import RandPatch, RandPatchd
from mglia_monai.utils.errors import InputError


def test_patches_differ_between_epochs_and_not_between_workers(tmp_path):
    cases = list_cases(write_phantom_dataset(tmp_path, {"a": SAC}))
    dataset = PatchDataset(cases, ScanCache(tmp_path), Compose([RandPatchd(RandPatch((8, 8, 8)))]))

    def load_two_epochs(**options):
        loader = DataLoader(dataset, sampler=PatchIndexSampler(2), **options)
        return torch.cat([batch["box"] for _ in range(2) for batch in loader])

    boxes = load_two_epochs()
    assert len(boxes.unique(dim=0)) == 4
    assert torch.equal(load_two_epochs(num_workers=1, multiprocessing_context="spawn", persistent_workers=True), boxes)


def test_cases_are_sampled_uniformly_or_by_weight(tmp_path):
    first, second = list_cases(write_phantom_dataset(tmp_path, {"a": SAC, "b": SAC}))

    def sample_scan_indices(cases, count):
        dataset = PatchDataset(cases, ScanCache(tmp_path), Compose([]), seed=5)
        return [dataset[index]["scan"] for index in range(count)]

    expected = [np.random.default_rng([5, index]).integers(2) for index in range(20)]
    assert sample_scan_indices([first, second], 20) == expected
    assert np.mean(sample_scan_indices([first, second | {"weight": 4}], 400)) == pytest.approx(0.8, abs=0.06)


def test_vessel_labels_alone_require_insertion(tmp_path):
    cases = list_cases(write_phantom_dataset(tmp_path, {"a": ARTERY}, {"labels": {"artery": 1}}))

    def create_dataset(point_type):
        transform = Compose([RandPatchd(RandPatch((8, 8, 8), shares={point_type: 1}))])
        return PatchDataset(cases, ScanCache(tmp_path), transform)

    assert create_dataset("artery").has_vessel_labels
    with pytest.raises(InputError, match="the sampler inserts none"):
        create_dataset("tissue")


def test_validation_scan_has_its_ignored_region(tmp_path):
    write_phantom_dataset(tmp_path, {"a": SAC + 2 * ARTERY, "b": SAC}, {"labels": {"aneurysm": 1, "ignore": 2}})
    dataset = ScanDataset(list_cases(tmp_path), ScanCache(tmp_path))
    np.testing.assert_array_equal(dataset[0]["ignored"][0], ARTERY[2:23, 2:23, 2:23])
    assert dataset[0]["label"].sum() == SAC.sum()
    assert "ignored" not in dataset[1]
