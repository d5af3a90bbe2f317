"""The public API that configs name, and what MONAI's tools require of the shipped bundle and of a trained one."""

import importlib
import json
import re
import sys
from unittest import mock

import monai.bundle
import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser, ConfigWorkflow
from monai.transforms import Compose
from support import CONFIGS

import mglia_monai
from mglia_monai.networks.mglia_net import MGLIANet
from mglia_monai.utils.hashes import compute_file_hash


@pytest.fixture(params=["shipped", "trained"])
def configs(request):
    return CONFIGS if request.param == "shipped" else request.getfixturevalue("run") / "bundle" / "configs"


def read_json(path):
    return json.loads(path.read_text())


def test_root_package_exports_flat_api():
    assert sorted(mglia_monai.__all__) == ["InputError", "Segmenter", "__version__"]
    assert all(getattr(mglia_monai, name) for name in mglia_monai.__all__)


def test_configs_name_only_public_package_members(configs):
    sources = [*configs.iterdir(), *(CONFIGS.parents[1] / "src/mglia_monai/bundles").glob("*.py")]
    pattern_by_suffix = {".py": r'"_target_": "mglia_monai\.([\w.]+)"'}
    targets = {
        target
        for path in sources
        for target in re.findall(pattern_by_suffix.get(path.suffix, r"mglia_monai\.([\w.]+)"), path.read_text())
    }
    assert {"networks.MGLIANet", "bundles.EnsembleInferer"} < targets
    for target in targets:
        package_name, _, name = target.partition(".")
        package = importlib.import_module(f"mglia_monai.{package_name}")
        assert name in package.__all__, target
        assert callable(getattr(package, name))


def test_shipped_train_json_equals_train_yaml():
    expected = yaml.safe_load((CONFIGS / "train.yaml").read_text())
    actual = read_json(CONFIGS / "train.json")
    assert list(actual.items()) == list(expected.items()), "Run scripts/generate_train_json.py."


def test_training_and_inference_define_same_model(configs):
    training = read_json(configs / "train.json")
    inference = read_json(configs / "inference.json")
    for name in ("network_def", "spacing_mm", "windows_hu", "inferer", "postprocessing"):
        assert training[name] == inference[name], name


@pytest.mark.parametrize("workflow_type", ["train", "inference"])
def test_configs_have_required_properties(configs, workflow_type, dataset, tmp_path):
    paths = {"dataset_dir": str(dataset), "output_dir": str(tmp_path)} if workflow_type == "train" else {}
    config_file = str(configs / f"{workflow_type}.json")
    workflow = ConfigWorkflow(config_file, workflow_type=workflow_type, logging_file=False, **paths)
    with mock.patch.object(sys, "excepthook"):
        workflow.initialize()
    assert workflow.check_properties() == []


def test_bundle_has_zoo_files_and_valid_metadata(configs, reference_data):
    for name in ("LICENSE", "docs/README.md", "docs/data_license.txt"):
        assert (configs.parent / name).stat().st_size
    metadata = read_json(configs / "metadata.json")
    assert metadata["weights_sha256"] == compute_file_hash(configs.parent / "models/model.pt")
    assert metadata["version"] in metadata["changelog"]
    assert "10.1038/s41598-025-95143-2" in metadata["references"][0]
    monai.bundle.verify_metadata(str(configs / "metadata.json"), str(next((reference_data / "zoo").glob("*.json"))))


def test_zoo_network_checks_pass(configs, tmp_path):
    files = {"meta_file": str(configs / "metadata.json"), "config_file": str(configs / "inference.json")}
    monai.bundle.verify_net_in_out("network_def", device="cpu", n=2, **files)
    weights_path = configs.parent / "models/model.pt"
    monai.bundle.ckpt_export("network_def", str(tmp_path / "model.ts"), str(weights_path), **files)
    channel_count = read_json(configs / "metadata.json")["network_data_format"]["outputs"]["pred"]["num_channels"]
    assert torch.jit.load(tmp_path / "model.ts")(torch.rand(1, 3, 16, 16, 16)).shape == (1, channel_count, 16, 16, 16)


def test_monai_load_returns_network_with_weights(configs):
    root = configs.parent
    with mock.patch.object(sys, "excepthook"), mock.patch("monai.bundle.workflows._apply_logging_file"):
        network = monai.bundle.load(root.name, bundle_dir=root.parent)
    assert isinstance(network, MGLIANet)
    torch.testing.assert_close(network.cpu().state_dict(), torch.load(root / "models/model.pt"), rtol=0, atol=0)


def test_components_that_monai_label_builds_give_segmenter_mask(scan_and_label, segmenter, tmp_path):
    scan_path = tmp_path / "scan.nii"
    scan_and_label[0].to_filename(scan_path)
    parser = ConfigParser(read_json(CONFIGS / "inference.json"))
    parser.update({"bundle_root": str(CONFIGS.parent), "device": "cpu", "network_def#dropout": 0.2})
    network = parser.get_parsed_content("network_def").eval()
    network.load_state_dict(torch.load(CONFIGS.parent / "models/model.pt"))
    transforms = parser.get_parsed_content("preprocessing").transforms
    transforms[0]._loader.image_only = False
    data = Compose(transforms)({"image": str(scan_path), "image_path": str(scan_path)})
    data["pred"] = parser.get_parsed_content("inferer")(data["image"][None], network)[0]
    mask = parser.get_parsed_content("postprocessing")(data)["pred"][0].numpy()
    assert mask.any()
    np.testing.assert_array_equal(mask, segmenter.segment(scan_path).mask.dataobj)
