"""`mglia export`: a self-contained bundle for the model zoo and the Hugging Face Hub."""

import configparser
import json
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile
from unittest import mock

import monai.bundle
import numpy as np
import pytest
import torch
import yaml
from support import CONFIGS, read_voxels, run_mglia, run_training

from mglia_monai import InputError, Segmenter
from mglia_monai.bundles.export import export_bundle
from mglia_monai.networks.glia_net import GLIANet

NAME = "intracranial_aneurysm_cta_segmentation"
TRAINED_ON = "$5 scans from Ward #9"
DATA_TERMS = "@@Ward 9: non-commercial use only"


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The shipped bundle, unpacked from its archive."""
    directory = tmp_path_factory.mktemp("export")
    assert run_mglia("export", "-o", directory) == 0
    shutil.unpack_archive(next(directory.glob("*.zip")), directory / "unpacked")
    return directory / "unpacked" / NAME


@pytest.fixture(scope="module")
def user_run(dataset, tmp_path_factory):
    """A U-Net run whose settings have a case name, paths, and text with the parser's special characters."""
    settings = {"exclude": "sim0_004", "trained_on": TRAINED_ON, "data_terms": DATA_TERMS, "val_fraction": 0}
    return run_training(dataset, tmp_path_factory.mktemp("user") / "run #1", ["unet.yaml"], **settings)


@pytest.fixture(scope="module")
def user_export(user_run):
    options = ["--name", "ward_9", "--bundle-version", "1.2.0", "--authors", "A. Author"]
    assert run_mglia("export", "--bundle", user_run, "-o", user_run / "zoo", *options) == 0
    return user_run / "zoo/ward_9"


def read_config(root, name):
    return json.loads((root / "configs" / f"{name}.json").read_text())


def run_python_without_package(*arguments, cwd):
    """Return the exit status. With `-S`, Python does not read the link of the editable install."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    command = [sys.executable, "-S", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, check=False).returncode


def test_export_loads_and_passes_zoo_checks_without_package(exported, reference_data, dataset, tmp_path):
    assert run_python_without_package("-c", "import mglia_monai", cwd=tmp_path) != 0
    script = f"""
import os, torch, monai.bundle as bundle
network = bundle.load("{NAME}", bundle_dir=r"{exported.parent}").cpu()
os.chdir(r"{exported}")
torch.testing.assert_close(network.state_dict(), torch.load("models/model.pt"), rtol=0, atol=0)
files = dict(meta_file="configs/metadata.json", config_file="configs/inference.json")
bundle.verify_metadata(files["meta_file"], r"{next((reference_data / "zoo").glob("*.json"))}")
bundle.verify_net_in_out("network_def", device="cpu", n=2, **files)
bundle.ckpt_export("network_def", r"{tmp_path / "model.ts"}", "models/model.pt", **files)
assert bundle.create_workflow(config_file="configs/inference.json", workflow_type="infer").check_properties() == []
paths = dict(dataset_dir=r"{dataset}", output_dir=r"{tmp_path}")
assert bundle.create_workflow(config_file="configs/train.json", workflow_type="train", **paths).check_properties() == []
"""
    assert run_python_without_package("-c", script, cwd=tmp_path) == 0


def test_export_segments_from_any_directory_without_package(exported, scan_and_label, segmenter, tmp_path):
    scan_path = tmp_path / "a.nii"
    scan_and_label[0].to_filename(scan_path)
    options = ["--config_file", exported / "configs/inference.json", "--dataset_dir", scan_path]
    options += ["--output_dir", "2027_01_08"]
    assert run_python_without_package("-m", "monai.bundle", "run", "inference", *options, cwd=tmp_path) == 0
    mask = read_voxels(tmp_path / "2027_01_08/a/a_seg.nii.gz")
    assert mask.any()
    np.testing.assert_array_equal(mask, segmenter.segment(scan_path).mask.dataobj)


def test_metadata_and_requirements_list_every_dependency(exported):
    setup = configparser.ConfigParser()
    setup.read(CONFIGS.parents[1] / "setup.cfg")
    expected = {re.match(r"[\w-]+", line)[0] for line in setup["options"]["install_requires"].strip().splitlines()}
    expected = (expected | {"jsonschema"}) - {"onnx"}  # `verify_metadata` needs the first, and only export the second.
    assert set(read_config(exported, "metadata")["required_packages_version"]) == expected - {"monai", "numpy", "torch"}
    assert set(re.findall(r"^([\w-]+)==\d", (exported / "requirements.txt").read_text(), re.MULTILINE)) == expected


@pytest.mark.parametrize("source", ["shipped", "glia_net", "unet"])
def test_torchscript_and_onnx_match_pytorch(source, request, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    torch.manual_seed(0)
    if source == "glia_net":
        torch.save({"model_state_dict": GLIANet().state_dict()}, tmp_path / "checkpoint.pt")
        run_mglia("import-glianet", tmp_path / "checkpoint.pt", "-o", tmp_path / "bundle")
        root = export_bundle(tmp_path / "bundle", tmp_path / "zoo")
    else:
        root = request.getfixturevalue("exported" if source == "shipped" else "user_export")
    inputs = {"image": torch.rand(1, 3, 24, 48, 16)}
    if source != "unet":
        inputs["context"] = torch.rand(1, 3, 24, 32, 40)
        inputs["box"] = torch.tensor([[[0.2, 0.1, 0, 0.4], [-0.1, 0.2, 0, -0.3], [0, 0, 0.3, 0.1]]])

    with torch.no_grad():
        expected = Segmenter(root, "cpu").network(*inputs.values())
        scripted = torch.jit.load(root / "models/model.ts")(*inputs.values())
    torch.testing.assert_close(scripted, expected, atol=1e-3, rtol=0)
    session = onnxruntime.InferenceSession(root / "models/model.onnx")
    (actual,) = session.run(["pred"], {name: tensor.numpy() for name, tensor in inputs.items()})
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_written_and_exported_bundles_contain_no_path_or_case_name(user_run, user_export, dataset):
    paths = [path for root in (user_run / "bundle", user_export) for path in root.rglob("*") if path.is_file()]
    content = b"".join(path.read_bytes() for path in paths)
    with zipfile.ZipFile(user_export / "models/model.ts") as archive:
        content += b"".join(archive.read(name) for name in archive.namelist())
    for private_text in ("sim0_", dataset, user_run.parent, CONFIGS.parents[1] / "src"):
        assert str(private_text).encode() not in content


def test_stored_text_is_data(user_export):
    with mock.patch.object(sys, "excepthook"):
        parser = monai.bundle.create_workflow(
            config_file=str(user_export / "configs/train.json"), logging_file=False
        ).parser
    assert parser.get_parsed_content("trained_on") == TRAINED_ON
    assert parser.get_parsed_content("data_terms") == DATA_TERMS
    assert Segmenter(user_export, "cpu").metadata["trained_on"] == TRAINED_ON


def test_export_has_requested_identity_and_zoo_card(user_export):
    metadata = read_config(user_export, "metadata")
    assert [metadata[key] for key in ("name", "version", "authors")] == ["ward_9", "1.2.0", "A. Author"]
    assert list(metadata["changelog"]) == ["1.2.0"]
    assert (user_export.parent / "ward_9_v1.2.0.zip").is_file()
    card = (user_export / "docs/README.md").read_text()
    assert re.findall(r"Bundle `.*", card) == ["Bundle `ward_9`, version 1.2.0. Authors: A. Author."]
    headings = re.findall(r"^##+ (.*)", card, re.MULTILINE)
    assert {"Model Overview", "Data", "Input", "Output", "Installation", "References", "License"} < set(headings)
    assert len(headings) == len(set(headings))
    assert TRAINED_ON in card
    assert "Scientific Reports 15, 10593 (2025)" in card


def test_restricted_weights_are_not_published_as_apache(user_export, tmp_path):
    root = shutil.copytree(user_export, tmp_path / "ward_9")

    def read_license_tag():
        return yaml.safe_load((root / "README.md").read_text().split("---")[1])["license"]

    assert read_license_tag() == "other"
    with mock.patch("monai.bundle.scripts.huggingface_hub", mock.MagicMock()):
        monai.bundle.push_to_hf_hub("owner/ward_9", "ward_9", str(tmp_path))
    assert read_license_tag() == "unknown"
    assert "non-commercial" in (root / "LICENSE").read_text()


def test_trained_bundle_cannot_pass_for_shipped_bundle(user_run, tmp_path):
    shipped = read_config(CONFIGS.parent, "metadata")
    trained = read_config(user_run / "bundle", "metadata")
    assert trained["version"] not in shipped["changelog"]
    assert trained["authors"] != shipped["authors"]
    with pytest.raises(InputError, match="is a release of the shipped bundle"):
        export_bundle(user_run, tmp_path, version=shipped["version"])


@pytest.mark.parametrize(("name", "message"), [("ward_9", "already exists"), ("../other", "cannot be part of a file")])
def test_existing_or_invalid_name_is_rejected(user_run, user_export, name, message):
    with pytest.raises(InputError, match=message):
        export_bundle(user_run, user_export.parent, name=name)
