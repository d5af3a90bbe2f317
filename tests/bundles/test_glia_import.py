"""GLIA-Net against reference values from its authors' code, and the import of their checkpoint."""

import json
from fractions import Fraction

import nibabel as nib
import numpy as np
import pytest
import torch
from glia_reference import make_reference_scan, make_reference_weights
from hypothesis import given
from hypothesis import strategies as st
from support import ORIENTATIONS, run_bundle, run_mglia

from mglia_monai.geometry.resampling import resample
from mglia_monai.geometry.volume import Volume
from mglia_monai.inferers.glia_net import GLIAContext, GLIAWindowPlanner
from mglia_monai.io.reader import read_scan
from mglia_monai.networks.glia_net import GLIANet, compute_context_bounds
from mglia_monai.transforms.windowing import CTAWindow
from mglia_monai.utils.errors import InputError


@pytest.fixture(scope="module")
def expected(reference_data):
    return np.load(reference_data / "glia-net/expected.npz")


@pytest.fixture(scope="module")
def weights(reference_data):
    return make_reference_weights(reference_data / "glia-net/state_dict_shapes.json")


def compute_boxes(inference_grid, windows, context_grid):
    return torch.tensor(
        np.array([inference_grid.crop(window.box).compute_theta(context_grid) for window in windows])
    ).float()


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7])
def test_windows_boxes_and_context_match_reference_in_any_storage_order(expected, orientation):
    scan = read_scan(make_reference_scan().as_reoriented(orientation)).to_scan_frame()
    inference_grid, windows = GLIAWindowPlanner()(scan)
    image, grid = GLIAContext()(scan)
    assert [[axis.start for axis in window.box] for window in windows] == expected["window_starts"].tolist()
    np.testing.assert_array_equal(
        compute_context_bounds(compute_boxes(inference_grid, windows, grid), [96] * 3).flatten(1),
        expected["window_boxes"],
    )
    np.testing.assert_allclose(image[::6, ::6, ::6], expected["global_image_step6"], atol=1e-3)
    np.testing.assert_allclose(resample(scan, inference_grid), make_reference_scan().dataobj.T, atol=1e-6)


@given(st.sampled_from([192, 384, 512, 1310]), st.integers(96, 192))
def test_boxes_round_half_to_even(max_size, length):
    scan = Volume(np.broadcast_to(np.int16(0), (length, 96, max_size)), np.diag([0.43, 0.43, 0.625, 1])).to_scan_frame()
    inference_grid, windows = GLIAWindowPlanner()(scan)
    _, grid = GLIAContext(8)(scan)

    def compute_edge(index, size):
        return round(96 * (index + Fraction(max_size - size, 2)) / max_size)

    exact = [
        [
            [compute_edge(axis.start, size), compute_edge(axis.stop, size) - 1]
            for axis, size in zip(window.box, inference_grid.shape, strict=True)
        ]
        for window in windows
    ]
    assert compute_context_bounds(compute_boxes(inference_grid, windows, grid), [96] * 3).tolist() == exact


def test_logits_match_reference(expected, weights):
    network = GLIANet().eval()
    scan = read_scan(make_reference_scan()).to_scan_frame()
    network.load_state_dict(weights)
    inference_grid, windows = GLIAWindowPlanner()(scan)
    image, grid = GLIAContext()(scan)
    inputs = [CTAWindow()(hu[None])[None] for hu in (resample(scan, inference_grid.crop(windows[7].box)), image)]
    with torch.no_grad():
        (logits,), window_logit = network.forward_supervised(*inputs, compute_boxes(inference_grid, windows[7:8], grid))
    np.testing.assert_allclose(window_logit, np.diff(expected["global_logits"][7]), atol=1e-4)
    np.testing.assert_allclose(
        logits[0, :, ::12, ::12, ::12], np.diff(expected["local_logits_step12"][7], axis=0), atol=1e-4
    )


def test_imported_checkpoint_gives_reference_probabilities(expected, weights, tmp_path):
    torch.save({"model_state_dict": weights, "num_iteration": 1}, tmp_path / "checkpoint.pt")
    nib.save(make_reference_scan().as_reoriented(ORIENTATIONS[29]), tmp_path / "scan.nii")
    assert run_mglia("import-glianet", tmp_path / "checkpoint.pt", "-o", tmp_path / "b") == 0
    options = ["--bundle", tmp_path / "b", "--save-probability", "--force"]
    assert run_mglia("segment", tmp_path / "scan.nii", "-o", tmp_path, *options) == 0
    lps = nib.as_closest_canonical(nib.load(tmp_path / "scan/scan_prob.nii.gz")).get_fdata()[::-1, ::-1]
    np.testing.assert_allclose(lps.T[::6, ::6, ::6], expected["probability_step6"], atol=1e-5, rtol=0)
    trained_on = json.loads((tmp_path / "scan/findings.json").read_text())["model"]["trained_on"]
    assert "non-commercial" in trained_on
    assert "unknown data" in trained_on


def test_label_round_rejects_imported_bundle(tmp_path):
    torch.save({"model_state_dict": GLIANet().state_dict()}, tmp_path / "checkpoint.pt")
    run_mglia("import-glianet", tmp_path / "checkpoint.pt", "-o", tmp_path / "b")
    with pytest.raises(InputError, match=r"`inferer#context.*MONAI Label cannot train this bundle"):
        run_bundle("run", str(tmp_path / "b/configs/train.json"), **{"train#dataset#data": []})


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("score", [np.float64(0.6), np.float32(0.6), 0.6])
def test_both_torch_formats_load_with_numpy_score(tmp_path, is_zip, score):
    weights = GLIANet().state_dict()
    path = tmp_path / "checkpoint.pt"
    content = {"model_state_dict": weights, "num_iteration": 245700, "best_eval_score": score, "epoch_finished": False}
    torch.save(content, path, _use_new_zipfile_serialization=is_zip)
    if not is_zip:  # As NumPy 1 named it.
        path.write_bytes(path.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert run_mglia("import-glianet", path, "-o", tmp_path / "b") == 0
    torch.testing.assert_close(torch.load(tmp_path / "b/models/model.pt"), dict(weights))
    assert "1,186 clinical" in (tmp_path / "b/docs/README.md").read_text()
    assert "non-commercial" in (tmp_path / "b/LICENSE").read_text().splitlines()[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"model_state_dict": {}}, "not a GLIA-Net"),
        ([1], "not a GLIA-Net"),
        ({"x": Fraction(1, 2)}, "more than weights"),
    ],
)
def test_other_files_are_rejected_without_output(tmp_path, capsys, content, message):
    torch.save(content, tmp_path / "other.pt")
    assert run_mglia("import-glianet", tmp_path / "other.pt", "-o", tmp_path / "b") == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "b").exists()
