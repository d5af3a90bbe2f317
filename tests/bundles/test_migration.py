"""`migrate_config` on single entries. `tests/compatibility` runs complete stored bundles."""

import copy
import pydoc

import pytest
from support import CONFIGS

from mglia_monai.bundles.configs import parse_config_file
from mglia_monai.bundles.migration import _TARGETS, migrate_config
from mglia_monai.utils.errors import InputError


def test_every_migrated_target_exists():
    assert [target for target in _TARGETS.values() if pydoc.locate(f"mglia_monai.{target}") is None] == []


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.glob("*.yaml")) + sorted(CONFIGS.glob("[ei]*.json")), ids=lambda p: p.name
)
def test_current_configs_need_no_migration(path):
    config = parse_config_file(path)
    assert list(migrate_config(config).items()) == list(config.items())


def test_ids_references_targets_and_arguments_are_renamed_in_order():
    config = {
        "large_every": 0,
        "first_rank": {"_target_": "mglia_monai.ranks.is_first"},
        "run_folder#output_dir": "run_folder",
        "rate_share": "$1 if @run_folder.parent else @run_folder_size",
        "train": [{"_target_": "mglia_monai.handlers.Checkpointing", "run": "@run_folder", "parts": 1}],
    }
    original = copy.deepcopy(config)
    expected = {
        "is_rank_zero": {"_target_": "mglia_monai.runtime.is_rank_zero"},
        "run_directory#output_dir": "run_folder",
        "rate_share": "$1 if @run_directory.parent_bundle else @run_folder_size",
        "train": [{"_target_": "mglia_monai.handlers.CheckpointHandler", "run": "@run_directory", "components": 1}],
    }
    assert list(migrate_config(config).items()) == list(expected.items())
    assert migrate_config(expected) == expected
    assert config == original


@pytest.mark.parametrize("names", [("parts", "components"), ("components", "parts")])
def test_later_spelling_of_argument_wins(names):
    component = {"_target_": "mglia_monai.handlers.Checkpointing", names[0]: "default", names[1]: "override"}
    assert migrate_config({"handler": component})["handler"]["components"] == "override"


def test_removed_feature_is_rejected():
    with pytest.raises(InputError, match="`large_every` is 3"):
        migrate_config({"large_every": 3})


def test_literal_threshold_moves_to_top_level():
    transform = {"_target_": "mglia_monai.transforms.LesionMaskd", "threshold": 0.7}
    migrated = migrate_config({"threshold": 0.5, "postprocessing": {"transforms": [transform]}})
    assert migrated == {"threshold": 0.7, "postprocessing": {"transforms": [transform | {"threshold": "@threshold"}]}}
