import json
import logging
import shutil
from pathlib import Path
from unittest import mock

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.transforms import LoadImage
from nibabel.affines import apply_affine, from_matvec
from result_builders import SHAPE, make_mask, make_result, save_phantom
from scipy import ndimage
from support import ORIENTATIONS, read_rows, read_voxels, run_mglia

from mglia_monai import InputError, Segmenter
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers import GlobalToLocalInferer
from mglia_monai.io.reader import read_scan
from mglia_monai.utils.bundle_paths import get_shipped_bundle
from mglia_monai.utils.hashes import compute_file_hash

SINGLE_CHANNEL_BUNDLE = Path(__file__).parents[1] / "compatibility/format_1/bundle"


@pytest.fixture(scope="module")
def expected(segmenter, scan_and_label):
    return segmenter.segment(scan_and_label[0])


@pytest.fixture(scope="module")
def vein_bundle(tmp_path_factory):
    """A small bundle with vessel output, whose network classifies every voxel as a vein."""
    root = shutil.copytree(get_shipped_bundle(), tmp_path_factory.mktemp("vein") / "bundle")
    config = json.loads((root / "configs/inference.json").read_text())
    config["network_def"] = {"_target_": "mglia_monai.networks.MGLIANet", "channels": [8, 8, 8], "out_channels": 3}
    config["inferer"]["close_up"] = None
    (root / "configs/inference.json").write_text(json.dumps(config))
    network = ConfigParser(config).get_parsed_content("network_def")
    for module in network.modules():
        if isinstance(module, torch.nn.Conv3d) and module.out_channels == 3:
            module.weight.data.zero_()
            module.bias.data = torch.tensor([-9.0, -9.0, 9.0])
    torch.save(network.state_dict(), root / "models/model.pt")
    metadata = json.loads((root / "configs/metadata.json").read_text())
    metadata |= {"has_vessel_output": True, "weights_sha256": compute_file_hash(root / "models/model.pt")}
    (root / "configs/metadata.json").write_text(json.dumps(metadata))
    return root


@pytest.fixture
def eager_inference():
    """Skip the compilation of a network that runs only once."""
    with mock.patch("mglia_monai.inferers.runtime.is_compilable", return_value=False):
        yield


def test_shipped_weights_locate_simulated_aneurysm(expected, scan_and_label):
    label = scan_and_label[1]
    components, count = ndimage.label(label.dataobj, np.ones((3, 3, 3)))
    centers_mm = apply_affine(label.affine, ndimage.center_of_mass(components > 0, components, range(1, count + 1)))
    assert np.linalg.norm(centers_mm - expected.findings[0].center_ras_mm, axis=1).min() < 1.5


def test_scores_are_maximum_probabilities_in_descending_order(expected):
    components, count = ndimage.label(expected.mask.dataobj, np.ones((3, 3, 3)))
    maxima = ndimage.maximum(expected.probability.dataobj, components, range(1, count + 1))
    assert [finding.score for finding in expected.findings] == pytest.approx(sorted(maxima, reverse=True), abs=1e-6)
    assert expected.case_score == expected.findings[0].score


def test_higher_threshold_turns_finding_into_candidate_and_is_recorded(expected, scan_and_label, tmp_path):
    last_finding = expected.findings[-1]
    threshold = last_finding.score + 1e-6
    result = Segmenter(device="cpu", threshold=threshold).segment(scan_and_label[0])
    assert result.findings == expected.findings[:-1]
    candidate = result.candidates[0]
    assert (candidate.score, candidate.max_diameter_mm) == (last_finding.score, last_finding.max_diameter_mm)
    assert result.case_score == expected.case_score
    assert json.loads((result.save(tmp_path) / "findings.json").read_text())["threshold"] == threshold
    assert expected.threshold == json.loads((get_shipped_bundle() / "configs/inference.json").read_text())["threshold"]


@pytest.mark.parametrize(
    "orientation", ORIENTATIONS, ids=lambda orientation: "".join(nib.orientations.ornt2axcodes(orientation))
)
def test_storage_order_does_not_change_findings(segmenter, scan_and_label, expected, orientation):
    scan = scan_and_label[0].as_reoriented(orientation)
    result = segmenter.segment(scan)
    np.testing.assert_array_equal(result.mask.dataobj, expected.mask.as_reoriented(orientation).dataobj)
    np.testing.assert_allclose(result.mask.affine, scan.affine, atol=1e-4)
    for finding, expected_finding in zip(result.findings, expected.findings, strict=True):
        for name, value in vars(expected_finding).items():
            assert getattr(finding, name) == pytest.approx(value, abs=0.021), name


def test_origin_shift_changes_only_centers(segmenter, scan_and_label, expected):
    scan = scan_and_label[0]
    shift_mm = np.array([500, -500, 500])
    result = segmenter.segment(nib.Nifti1Image(scan.dataobj, from_matvec(np.eye(3), shift_mm) @ scan.affine))
    np.testing.assert_array_equal(result.probability.dataobj, expected.probability.dataobj)
    for finding, expected_finding in zip(result.findings, expected.findings, strict=True):
        assert finding.center_ras_mm == pytest.approx(expected_finding.center_ras_mm + shift_mm, abs=0.002)


@pytest.mark.parametrize("space", ["RAS", "LPS"])
def test_meta_tensor_gives_same_findings_and_is_not_modified(segmenter, scan_and_label, expected, tmp_path, space):
    nib.save(scan_and_label[0], tmp_path / "cta.nii")
    tensor = LoadImage(ensure_channel_first=space == "RAS")(tmp_path / "cta.nii")
    if space == "LPS":
        tensor.affine = torch.diag(torch.tensor([-1.0, -1, 1, 1])).double() @ tensor.affine
        tensor.meta["space"] = "LPS"
    tensor[..., 0, 0, 0] = float(tensor[..., 0, 0, 0]) + 0.25
    original_voxels = tensor.numpy().copy()
    result = segmenter.segment(tensor)
    assert result.case == "cta"
    np.testing.assert_array_equal(result.mask.dataobj, expected.mask.dataobj)
    assert result.findings[0].center_ras_mm == pytest.approx(expected.findings[0].center_ras_mm, abs=0.002)
    np.testing.assert_array_equal(tensor.numpy(), original_voxels)


@pytest.mark.parametrize(
    ("scan", "cause"), [(np.zeros((4, 4, 4)), "got ndarray"), (MetaTensor(torch.zeros(2, 4, 4, 4)), r"got \(2, 4")]
)
def test_array_without_geometry_or_with_channels_is_rejected(segmenter, scan, cause):
    with pytest.raises(InputError, match=cause):
        segmenter.segment(scan)


def test_slab_thinner_than_window_gives_finding_at_aneurysm(segmenter, scan_and_label, expected):
    scan = scan_and_label[0]
    finding = expected.findings[0]
    center_index = round(apply_affine(np.linalg.inv(scan.affine), finding.center_ras_mm)[2])
    radius = int(np.ceil((finding.max_diameter_mm / 2 + 3) / scan.header.get_zooms()[2]))
    slab = np.s_[:, :, max(center_index - radius, 0) : center_index + radius + 1]
    result = segmenter.segment(scan.slicer[slab])
    assert result.mask.shape == scan.slicer[slab].shape
    assert (result.mask.dataobj & expected.mask.dataobj[slab]).any()
    assert segmenter.segment(scan.slicer[:, :, 5:8]).mask.shape == (*scan.shape[:2], 3)


@pytest.mark.parametrize(
    ("convert", "slice_spacing_mm", "cause"),
    [(lambda hu: hu + 1024, 0.5, "Hounsfield"), (lambda hu: hu / 1000, 0.5, "Hounsfield"), (lambda hu: hu, 5, "5 mm")],
)
def test_unsuitable_scan_is_rejected(segmenter, scan_and_label, convert, slice_spacing_mm, cause):
    scan = nib.Nifti1Image(convert(np.asarray(scan_and_label[0].dataobj)), np.diag([0.5, 0.5, slice_spacing_mm, 1]))
    with pytest.raises(InputError, match=cause):
        segmenter.segment(scan)


def test_weights_of_another_network_are_rejected(tmp_path):
    bundle = shutil.copytree(get_shipped_bundle(), tmp_path / "bundle")
    shutil.copy(SINGLE_CHANNEL_BUNDLE / "models/model.pt", bundle / "models")
    with pytest.raises(InputError, match=r"model\.pt"):
        Segmenter(bundle)


def test_replaced_weights_do_not_inherit_provenance(segmenter, tmp_path):
    bundle = shutil.copytree(get_shipped_bundle(), tmp_path / "bundle")
    torch.save({key: value + 1 for key, value in segmenter.network.state_dict().items()}, bundle / "models/model.pt")
    assert "unknown" in Segmenter(bundle).metadata["trained_on"]
    assert "unknown" not in segmenter.metadata["trained_on"]


def test_ensemble_averages_probabilities_and_thresholds(scan_and_label, expected):
    second = Segmenter(SINGLE_CHANNEL_BUNDLE, device="cpu").segment(scan_and_label[0])
    ensemble = Segmenter([get_shipped_bundle(), SINGLE_CHANNEL_BUNDLE], device="cpu").segment(scan_and_label[0])
    mean = (expected.probability.dataobj + second.probability.dataobj) / 2
    np.testing.assert_allclose(ensemble.probability.dataobj, mean, atol=1e-3)
    assert ensemble.threshold == pytest.approx((expected.threshold + second.threshold) / 2)
    assert all(result.model["trained_on"] in ensemble.model["trained_on"] for result in (expected, second))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_mask_matches_cpu_mask(scan_and_label, expected):
    gpu_mask = Segmenter(device="cuda").segment(scan_and_label[0]).mask.dataobj
    cpu_mask = expected.mask.dataobj
    assert 2 * (gpu_mask & cpu_mask).sum() / (gpu_mask.sum() + cpu_mask.sum()) >= 0.98


@pytest.mark.parametrize("padding", [((0, 0), (0, 0), (1300, 0)), ((500, 500), (500, 500), (0, 0))])
def test_long_scan_and_large_matrix_give_same_aneurysm(segmenter, scan_and_label, expected, padding):
    scan = scan_and_label[0]
    affine = scan.affine @ from_matvec(np.eye(3), -np.array(padding)[:, 0])
    result = segmenter.segment(nib.Nifti1Image(np.pad(scan.dataobj, padding, constant_values=-1000), affine))
    assert max(result.mask.shape) > 1024
    # The padding changes the global context and so the scores, but must not move a lesion.
    centers_mm = [lesion.center_ras_mm for lesion in (*result.findings, *result.candidates)]
    offsets_mm = np.subtract(centers_mm, expected.findings[0].center_ras_mm)
    assert np.linalg.norm(offsets_mm, axis=1).min() < 1


@pytest.mark.usefixtures("eager_inference")
def test_command_and_segmenter_write_same_vessel_map_and_score_negative_case(vein_bundle, tmp_path):
    scan_path = save_phantom(tmp_path / "a.nii")
    arguments = ["segment", scan_path, "-o", tmp_path / "cli", "--bundle", vein_bundle, "--device", "cpu"]
    assert run_mglia(*arguments) == 0
    assert not (tmp_path / "cli/a/a_vessels.nii.gz").exists()
    assert run_mglia(*arguments, "--save-vessels") == 0
    segmenter = Segmenter(vein_bundle, device="cpu")
    result = segmenter.segment(scan_path, save_vessels=True)
    result.save(tmp_path / "python")

    vessel_map = read_voxels(tmp_path / "cli/a/a_vessels.nii.gz")
    np.testing.assert_array_equal(vessel_map, np.full(SHAPE, 2, np.uint8), strict=True)
    np.testing.assert_array_equal(read_voxels(tmp_path / "python/a/a_vessels.nii.gz"), vessel_map)
    np.testing.assert_array_equal(segmenter.segment_vessels(read_scan(scan_path)).voxels, vessel_map)
    (row,) = read_rows(tmp_path / "cli")
    assert row["score"] == ""
    assert 0 < float(row["case_score"]) == pytest.approx(result.probability.dataobj.max(), abs=1e-6)


@pytest.mark.usefixtures("eager_inference")
def test_bundle_without_vessel_output_uses_shipped_network(vein_bundle, tmp_path, caplog):
    caplog.set_level(logging.INFO, "mglia_monai")
    segmenter = Segmenter(SINGLE_CHANNEL_BUNDLE, device="cpu")
    with mock.patch("mglia_monai.utils.bundle_paths.get_shipped_bundle", return_value=vein_bundle):
        assert (segmenter.segment_vessels(save_phantom(tmp_path / "a.nii")).voxels == 2).all()
    assert "shipped bundle's network" in caplog.text


@pytest.mark.usefixtures("eager_inference")
def test_failing_vessel_segmentation_leaves_mask_and_warning(vein_bundle, tmp_path):
    arguments = ["-o", tmp_path / "out", "--bundle", vein_bundle, "--device", "cpu", "--save-vessels"]
    with mock.patch.object(GlobalToLocalInferer, "segment_vessels", side_effect=MemoryError):
        assert run_mglia("segment", save_phantom(tmp_path / "a.nii"), *arguments) == 0
    assert (tmp_path / "out/a/a_seg.nii.gz").is_file()
    assert "'a_vessels.nii.gz' was not written: MemoryError" in read_rows(tmp_path / "out")[0]["message"]


def test_vessel_map_includes_findings_as_artery(tmp_path):
    result = make_result(save_phantom(tmp_path / "a.nii")).add_vessels(Volume(np.full(SHAPE, 2, np.uint8), np.eye(4)))
    np.testing.assert_array_equal(result.vessels.dataobj, 2 - make_mask())
