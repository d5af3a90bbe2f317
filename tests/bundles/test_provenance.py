"""What a written bundle records about its weights."""

import json

import pytest
from support import CONFIGS

from mglia_monai.bundles.configs import read_config
from mglia_monai.bundles.licenses import SYNTHETIC_DATA_TERMS
from mglia_monai.bundles.provenance import TrainingHistory, describe_origins
from mglia_monai.bundles.writing import write_bundle


def test_mixed_origins_are_counted_and_have_all_terms():
    trained_on, terms = describe_origins(
        [{"simulated": "inserted"}, {}, {"simulated": True}, {"simulated": "inserted"}]
    )
    assert trained_on == (
        "1 scan of this bundle's author and 2 real scans with inserted aneurysms and 1 simulated scan (no patients)"
    )
    assert len(terms.split("\n\n")) == 3


def test_further_training_accumulates_history_and_replaces_vessel_flag():
    parent = TrainingHistory("A", "Terms of A.", frozenset("a"), frozenset("v"), has_vessel_output=True, step_count=10)
    training = TrainingHistory("B", "Terms of A.\n\nTerms of B.", frozenset("b"), frozenset(), False, 5)
    expected = TrainingHistory("A, then on B", "Terms of A.\n\nTerms of B.", frozenset("ab"), frozenset("v"), False, 15)
    assert parent.append_training(training) == expected


def write_empty_bundle(root, terms, **config_entries):
    config = read_config(CONFIGS.parent, "train") | config_entries
    write_bundle(root, CONFIGS.parent, config, {}, {"trained_on": "nothing", "eval_metrics": {}}, terms)
    return root


def test_metadata_describes_network_channels(tmp_path):
    write_empty_bundle(tmp_path, "", network_def={"out_channels": "@width"}, width=3, windows_hu=[[0, 9], [9, 99]])
    data_format = json.loads((tmp_path / "configs/metadata.json").read_text())["network_data_format"]
    assert data_format["inputs"]["image"]["channel_def"] == {"0": "0 to 9 HU", "1": "9 to 99 HU"}
    assert data_format["inputs"]["image"]["num_channels"] == 2
    assert data_format["outputs"]["pred"]["num_channels"] == 3
    assert data_format["outputs"]["pred"]["logit_channels"] == ["aneurysm", "artery", "vein"]


@pytest.mark.parametrize(
    ("terms", "is_apache", "is_non_commercial"),
    [(SYNTHETIC_DATA_TERMS, True, False), ("Ask Ward 9.", False, False), ("CC BY-NC 4.0 and MIT License", False, True)],
)
def test_license_has_apache_text_only_for_unrestricted_weights(tmp_path, terms, is_apache, is_non_commercial):
    text = (write_empty_bundle(tmp_path, terms) / "LICENSE").read_text()
    assert ("Apache License" in text) == is_apache
    assert ("non-commercial" in text) == is_non_commercial
    assert "MIT License" not in text
    assert is_apache or "Apache License" in (tmp_path / "docs/code_license.txt").read_text()
