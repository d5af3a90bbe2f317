"""The MONAI Label app, and a real server that is driven through its REST API."""

import itertools
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import requests
import torch
from scipy.spatial.transform import Rotation
from support import find_free_port, read_voxels, run_mglia

from mglia_monai.apps.monai_label import MODEL_NAME, find_label_environment, prepare_app
from mglia_monai.utils.bundle_paths import get_shipped_bundle
from mglia_monai.utils.errors import InputError

STORED_BUNDLE = Path(__file__).parents[1] / "compatibility/format_1/bundle"
STEP_COUNT = 3
TIMEOUT_SECONDS = 300


@pytest.fixture
def studies(tmp_path, scan_and_label):
    """One scan in three orientations. Its labels are in the sibling directory `labels`."""
    rotation = nib.affines.from_matvec(Rotation.from_rotvec([12, -20, 8], degrees=True).as_matrix())
    for directory, image in zip(("studies", "labels"), scan_and_label, strict=True):
        (tmp_path / directory).mkdir()
        oblique = nib.Nifti1Image(image.dataobj, rotation @ image.affine)
        for name, variant in (("lps", image), ("ras", nib.as_closest_canonical(image)), ("oblique", oblique)):
            nib.save(variant, tmp_path / directory / f"{name}.nii.gz")
    return tmp_path / "studies"


@pytest.fixture
def bundle(tmp_path):
    """The shipped bundle with short epochs, whose weights every training round replaces."""
    root = shutil.copytree(get_shipped_bundle(), tmp_path / "bundle")
    text = (root / "configs/train.yaml").read_text()
    for setting, value in (("steps_per_epoch", STEP_COUNT), ("validate_initial_weights", "false")):
        text, count = re.subn(rf"(?m)^{setting}: \w+", f"{setting}: {value}", text)
        assert count == 1
    (root / "configs/train.yaml").write_text(text)
    return root


@pytest.fixture
def send_request(studies, bundle):
    """Start a server, and yield a function that sends it a request and asserts success."""
    try:
        find_label_environment()
    except InputError as error:
        pytest.skip(str(error))
    port = find_free_port()
    command = [sys.executable, "-m", "mglia_monai", "label", "--studies", studies, "--bundle", bundle]
    with subprocess.Popen([*command, "--port", str(port)]) as process, requests.Session() as session:
        session.trust_env = False

        def send(method, path, **options):
            response = session.request(method, f"http://127.0.0.1:{port}{path}", timeout=TIMEOUT_SECONDS, **options)
            assert response.ok, response.text
            return response

        def is_listening():
            assert process.poll() is None
            try:
                return send("GET", "/info/").ok
            except requests.ConnectionError:
                return False

        try:
            wait_until(is_listening)
            yield send
        finally:
            process.terminate()


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.mark.parametrize("has_trained_round", [False, True])
def test_stored_copy_is_migrated_on_every_start(tmp_path, has_trained_round):
    (tmp_path / "stock").mkdir()
    app_directory = prepare_app(tmp_path, STORED_BUNDLE, tmp_path / "stock")
    bundle_copy = app_directory / "model" / MODEL_NAME
    config_path = bundle_copy / "configs/inference.json"
    migrated_config = config_path.read_text()
    assert "LatticePlan" not in migrated_config

    shutil.copyfile(STORED_BUNDLE / "configs/inference.json", config_path)
    assert "LatticePlan" in config_path.read_text()
    if has_trained_round:
        (bundle_copy / "rounds/001/before").mkdir(parents=True)
    assert prepare_app(tmp_path, None if has_trained_round else STORED_BUNDLE, tmp_path / "stock") == app_directory
    assert config_path.read_text() == migrated_config


def test_server_segments_like_command_before_and_after_two_training_rounds(send_request, studies, bundle, tmp_path):
    def assert_masks_match(bundle_root, names):
        """Compare the server's masks with those of `mglia segment`, and return the last probability map."""
        output = tmp_path / "results"
        scan_paths = [studies / f"{name}.nii.gz" for name in names]
        assert run_mglia("segment", *scan_paths, "-o", output, "--bundle", bundle_root, "--save-probability") == 0
        for name in names:
            response = send_request("POST", f"/infer/{MODEL_NAME}", params={"image": name, "output": "image"})
            actual_path = tmp_path / "response.nii.gz"
            actual_path.write_bytes(response.content)
            expected_path = output / name / f"{name}_seg.nii.gz"
            np.testing.assert_array_equal(read_voxels(actual_path), read_voxels(expected_path))
            np.testing.assert_allclose(nib.load(actual_path).affine, nib.load(expected_path).affine, atol=1e-3)
            assert read_voxels(expected_path).any()
        return read_voxels(output / name / f"{name}_prob.nii.gz")

    def submit_and_train(name):
        """Submit a label, train in the background as 3D Slicer does, and return the new weights."""
        with (tmp_path / "labels" / f"{name}.nii.gz").open("rb") as label:
            send_request("PUT", "/datastore/label", params={"image": name, "tag": "final"}, files={"label": label})
        send_request("POST", f"/train/{MODEL_NAME}", json={"max_epochs": 1})
        wait_until(lambda: send_request("GET", "/train/").json()["status"] in ("DONE", "ERROR"))
        task = send_request("GET", "/train/").json()
        assert task["status"] == "DONE", "\n".join(task["details"])
        return torch.load(bundle_copy / "models/model.pt")

    info = send_request("GET", "/info/", headers={"Origin": "https://example.org"})
    assert list(info.json()["models"]) == list(info.json()["trainers"]) == [MODEL_NAME]
    assert "access-control-allow-origin" not in info.headers
    response = send_request("POST", f"/infer/{MODEL_NAME}", params={"image": "lps", "output": "json"})
    assert "no head" in response.json()["warnings"][0]
    initial_probability = assert_masks_match(bundle, ("lps", "ras", "oblique"))

    (bundle_copy,) = studies.glob(f".mglia-label/*/model/{MODEL_NAME}")
    weights = [torch.load(bundle / "models/model.pt"), submit_and_train("lps"), submit_and_train("ras")]
    for previous, current in itertools.pairwise(weights):
        kernel = "encoder.1.0.body.0.weight"
        counter = "encoder.0.0.body.3.num_batches_tracked"
        assert 0 < (current[kernel] - previous[kernel]).norm() < 0.1 * previous[kernel].norm()  # Over 1 from scratch.
        assert current[counter] == previous[counter] + STEP_COUNT
    assert not np.array_equal(assert_masks_match(bundle_copy, ("lps", "oblique")), initial_probability)

    assert [path.name for path in (bundle_copy / "models").iterdir()] == ["model.pt"]
    backup_weights = torch.load(bundle_copy / "rounds/002/before/models/model.pt")
    torch.testing.assert_close(backup_weights, weights[1], atol=0, rtol=0)
    assert (bundle / "models/model.pt").read_bytes() == (get_shipped_bundle() / "models/model.pt").read_bytes()
    initial_history, final_history = (
        json.loads((root / "configs/metadata.json").read_text())["trained_on"] for root in (bundle, bundle_copy)
    )
    assert final_history.startswith(initial_history)
    assert final_history.removeprefix(initial_history).count("then on") == 2
    assert prepare_app(studies, None, tmp_path / "unused") == bundle_copy.parents[1]
