"""Opening bundles: damaged weights, thresholds and ensembles."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from torch import nn

from mglia_monai.bundles import load_weights
from mglia_monai.bundles.configs import get_threshold
from mglia_monai.bundles.loading import create_inference_parser
from mglia_monai.bundles.weights import save_weights
from mglia_monai.bundles.workflow import flatten_config
from mglia_monai.utils.errors import InputError


def copy_bundle(run, directory, **inference_entries):
    shutil.copytree(run / "bundle", directory)
    path = directory / "configs/inference.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | inference_entries))
    return directory


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 300), st.booleans())
def test_damaged_weights_are_rejected_or_unchanged(tmp_path_factory, position, length, is_truncated):
    root = tmp_path_factory.getbasetemp() / "damaged"
    expected = {"weight": torch.linspace(1, 2, 1600).view(40, 40), "bias": torch.ones(40)}
    save_weights(expected, root)
    path = root / "models/model.pt"
    content = path.read_bytes()
    offset = int(position * len(content))
    path.write_bytes(
        content[:offset] if is_truncated else content[:offset] + bytes(length) + content[offset + length :]
    )
    try:
        actual = load_weights(nn.Linear(40, 40), root, "cpu").state_dict()
    except InputError as error:
        assert f"{path} is truncated or damaged" in str(error)
    else:
        torch.testing.assert_close(dict(actual), expected, rtol=0, atol=0)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_weights_are_rejected(tmp_path, value):
    save_weights({"weight": torch.ones(1, 1), "bias": torch.tensor([value])}, tmp_path)
    with pytest.raises(InputError, match=r"model\.pt has NaN or infinite values .* bias"):
        load_weights(nn.Linear(1, 1), tmp_path, "cpu")


def test_weights_in_legacy_format_load(tmp_path):
    expected = nn.Linear(2, 2).state_dict()
    (tmp_path / "models").mkdir()
    torch.save({"model": expected}, tmp_path / "models/model.pt", _use_new_zipfile_serialization=False)
    assert not zipfile.is_zipfile(tmp_path / "models/model.pt")
    torch.testing.assert_close(load_weights(nn.Linear(2, 2), tmp_path, "cpu").state_dict(), expected)


@pytest.mark.parametrize(("override", "expected"), [(None, 0.7), (0.3, 0.3)])
def test_threshold_applies_to_bundle_with_literal_threshold(run, tmp_path, override, expected):
    transforms = [{"_target_": "mglia_monai.transforms.LesionMaskd", "keys": "pred", "threshold": 0.7}]
    root = copy_bundle(run, tmp_path / "bundle", postprocessing={"_target_": "Compose", "transforms": transforms})
    parser = create_inference_parser(root, threshold=override)
    assert get_threshold(flatten_config(parser)) == expected
    probability = MetaTensor(torch.full((1, 4, 4, 4), 0.5), affine=torch.eye(4))
    assert parser.get_parsed_content("postprocessing")({"pred": probability})["pred"].any() == (expected < 0.5)


def test_threshold_that_postprocessing_would_ignore_is_rejected(run, tmp_path):
    root = copy_bundle(run, tmp_path / "bundle", postprocessing={"_target_": "Compose"})
    with pytest.raises(InputError, match=r"Cannot apply threshold=0\.3"):
        create_inference_parser(root, threshold=0.3)


def test_ensemble_averages_probabilities_and_thresholds_in_any_order(run, tmp_path):
    roots = []
    for name, probability, threshold in (("$a #1", 0.2, 0.9), ("b", 0.4, 0.2), ("c", 0.9, 0.4)):
        inferer = f"$lambda inputs, network: torch.zeros_like(inputs) + {probability}"
        roots.append(copy_bundle(run, tmp_path / name, inferer=inferer, threshold=threshold))
    parsers = [create_inference_parser(order, device="cpu") for order in (roots, roots[::-1])]
    assert flatten_config(parsers[0]) == flatten_config(parsers[1])
    assert get_threshold(flatten_config(parsers[0])) == pytest.approx(0.5)
    output = parsers[0].get_parsed_content("inferer")(MetaTensor(torch.zeros(1, 1, 2, 2, 2)), None)
    np.testing.assert_allclose(output.numpy(), 0.5, rtol=1e-6)
    assert parsers[0].get_parsed_content("metadata")["name"].startswith("mean of 3")
