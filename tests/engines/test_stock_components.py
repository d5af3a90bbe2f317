"""Tests of the examples in docs/customizing.md."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser
from monai.inferers import SlidingWindowInferer
from support import make_sphere, run_training, save_nifti

from mglia_monai import Segmenter
from mglia_monai.bundles.stock_components import match_windows_to_patches
from mglia_monai.networks import MGLIANet, TrainingWrapper
from mglia_monai.utils.errors import InputError

PAGE = (Path(__file__).parents[2] / "docs" / "customizing.md").read_text()
OVERLAYS = dict(re.findall(r"```yaml\n# (\w+)\.yaml\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("small_dataset")
    for index in range(3):
        sac = make_sphere((28, 28, 28), (12 + index, 14, 14), 4)
        hu = 40 + 300 * sac + np.random.default_rng(index).normal(0, 5, sac.shape)
        affine = np.diag([0.6, 0.6, 0.6, 1])
        save_nifti(directory / "imagesTr" / f"case{index}.nii", hu.astype(np.int16), affine)
        save_nifti(directory / "labelsTr" / f"case{index}.nii", sac.astype(np.uint8), affine)
    return directory


def build_network(overlay_name):
    parser = ConfigParser(yaml.safe_load(OVERLAYS[overlay_name]) | {"windows_hu": [0, 1, 2]})
    return parser.get_parsed_content("network_def")


@pytest.mark.parametrize("overlay_names", [["segresnet", "flips"], ["dice_ce", "sliding_window"]], ids="+".join)
def test_overlays_train_a_bundle_that_segments(small_dataset, tmp_path, overlay_names):
    paths = [tmp_path / f"{name}.yaml" for name in overlay_names]
    for path in paths:
        path.write_text(OVERLAYS[path.stem])
    overrides = {"force": True, "sampler#size": [32] * 3, "check_before_training": True}
    run = run_training(small_dataset, tmp_path / "run", paths, **overrides)
    segmenter = Segmenter(run / "bundle", device="cpu", force=True)
    if "segresnet" in overlay_names:
        assert type(segmenter.network).__name__ == "SegResNet"
        assert not segmenter.inferer.planner.shrink
    else:
        assert isinstance(segmenter.inferer.inferer, SlidingWindowInferer)
    probability = np.asarray(segmenter.segment(small_dataset / "imagesTr" / "case0.nii").probability.dataobj)
    assert probability.shape == (28, 28, 28)
    assert 0 < probability.min() < probability.max() < 1


def test_unsupported_patch_size_error_names_a_size_that_works():
    pytest.importorskip("einops")
    inputs = torch.rand(1, 3, 32, 32, 32), torch.rand(1, 3, 8, 8, 8), torch.eye(3, 4)[None]
    assert yaml.safe_load(OVERLAYS["swin_unetr"])["sampler#size"] == [64, 64, 64]
    with pytest.raises(InputError, match=r"SwinUNETR .*\[32, 32, 32\].*--sampler#size \[64,64,64\]"):
        TrainingWrapper(build_network("swin_unetr"))(*inputs)


def test_only_an_unsupported_size_is_reported_as_one():
    wrapper = TrainingWrapper(MGLIANet(channels=(4, 4, 4), global_channels=(4, 4)))
    context = torch.rand(2, 3, 16, 16, 16)
    box = torch.eye(3, 4).expand(2, 3, 4)
    with pytest.raises(InputError, match=r"\[10, 10, 10\].*sampler#size"):
        wrapper(torch.rand(2, 3, 10, 10, 10), context, box)
    with pytest.raises(RuntimeError, match="channels"):
        wrapper(torch.rand(2, 1, 16, 16, 16), context, box)


@pytest.mark.parametrize("size", [16, 32, 64, 96])
def test_stock_network_gets_windows_of_its_patch_size_unless_the_inferer_is_set(size):
    default_inferer = {"plan": {"core": 96, "halo": 4}}
    config = {"network_def": {"_target_": "SegResNet"}, "sampler": {"size": [size] * 3}, "inferer": default_inferer}
    customized = config | {"inferer": {"plan": {"core": 48, "halo": 4}}}
    for candidate in (config, customized):
        match_windows_to_patches(candidate, default_inferer)
    assert config["inferer"]["plan"]["core"] + 2 * config["inferer"]["plan"]["halo"] == size
    assert customized["inferer"] == {"plan": {"core": 48, "halo": 4}}


def test_script_example_computes_gradients(small_dataset):
    (script,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    paths = sorted((small_dataset / "imagesTr").iterdir())[:2]
    namespace = {"cases": [{"image": path, "label": small_dataset / "labelsTr" / path.name} for path in paths]}
    exec(script, namespace)
    assert namespace["loss"].isfinite()
    assert namespace["network"].global_branch[0].weight.grad.abs().max() > 0
