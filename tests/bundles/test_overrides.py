"""User text is data to MONAI's parser, and the overrides of the bundle CLI have the right type."""

import json
import sys
from unittest import mock

import fire
import monai.bundle
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from monai.bundle import ConfigParser
from support import CONFIGS

from mglia_monai.bundles.loading import create_inference_parser
from mglia_monai.bundles.quoting import quote_text, unquote_text
from mglia_monai.utils.errors import InputError, unwrap_input_errors

TEXTS = st.lists(st.sampled_from([*"$@%#'\"\\ \nb1é\udc80", "::", "import os", "x23", "a.json"])).map("".join)


def parse_command(*options):
    """Return the initialized parser of `python -m monai.bundle run` with these command-line options."""
    arguments = ["--config_file", str(CONFIGS / "inference.json"), "--logging_file", "False", *options]
    parsers = []

    def initialize_workflow(**overrides):
        parsers.append(monai.bundle.create_workflow(**overrides).parser)

    with (
        mock.patch.object(sys, "argv", ["run", *arguments]),
        mock.patch.object(sys, "excepthook"),
        unwrap_input_errors(),
    ):
        fire.Fire(initialize_workflow)
    return parsers[0]


@settings(max_examples=200)
@given(TEXTS)
@example("$open('marker','w')")
@example("@###")
def test_quoted_text_survives_json_and_parser(text):
    config = json.loads(json.dumps({"b": 1, "text": quote_text([text]), "copy": {"of": "@text"}}))
    assert unquote_text(config["text"]) == [text]
    assert ConfigParser(config).get_parsed_content("copy") == {"of": [text]}


def test_inference_parser_passes_text_unchanged(tmp_path):
    overrides = {"output_dir": tmp_path / "batch #2", "exclude": ("@device", "$1 + 1"), "subset": "%folds"}
    parser = create_inference_parser(None, **overrides)
    actual = [parser.get_parsed_content(name) for name in overrides]
    assert actual == [str(tmp_path / "batch #2"), ["@device", "$1 + 1"], "%folds"]


def test_command_line_text_is_not_parsed():
    parser = parse_command(
        "--output_dir=2027_01_08", "--dataset_dir", "batch #2", "--exclude", "1_0,b", "--subset", "@fold"
    )
    actual = [parser.get_parsed_content(name) for name in ("output_dir", "dataset_dir", "exclude", "subset")]
    assert actual == ["2027_01_08", "batch #2", ["1_0", "b"], "@fold"]


def test_quoted_strings_and_lists_keep_their_meaning():
    parser = parse_command("--output_dir", "'a, b'", "--dataset_dir", "['x #1.nii', 'y,z.nii']", "--exclude", "[7, 8]")
    actual = [parser.get_parsed_content(name) for name in ("output_dir", "dataset_dir", "exclude")]
    assert actual == ["a, b", ["x #1.nii", "y,z.nii"], ["7", "8"]]


def test_threshold_override_replaces_literal_threshold_of_stored_config():
    parser = parse_command("--postprocessing#transforms#0#threshold", "0.5", "--threshold", "0.3")
    assert parser.get_parsed_content("postprocessing#transforms#0#threshold") == 0.3


def test_lowercase_booleans_are_booleans():
    parser = parse_command(
        "--overwrite", "false", "--force", "true", "--inferer#compiled", "false", "--subset", "false"
    )
    actual = [parser.get_parsed_content(name) for name in ("overwrite", "force", "inferer#compiled", "subset")]
    assert actual == [False, True, False, "false"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--overwrite", "no"], "overwrite must be True or False, but is 'no'"),
        (["--threshold", "0,5"], r"threshold must be a number, but is \(0, 5\)"),
        (["--inferer#plan#core", "big"], "inferer#plan#core must be a number"),
        (["--windows_hu", "100"], "windows_hu must be a list"),
        (["--fold", "1.5"], "fold must be an integer of at least 0"),
        (["--output_dir"], "output_dir must be text, but is True"),
        (["--output_dir", "--force"], "output_dir must be text, but is True"),
        (["--treshold", "0.3"], "did you mean 'threshold'"),
    ],
)
def test_invalid_override_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        parse_command(*options)
