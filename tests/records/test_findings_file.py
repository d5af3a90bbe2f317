import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mglia_monai.records.findings_file import FindingsFile
from mglia_monai.results.summary import write_summary
from mglia_monai.utils.errors import InputError

STORED_PATH = Path(__file__).parents[1] / "compatibility/format_1/expected/bundle/sim0_002/findings.json"


def list_key_paths(value, prefix=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [path for key, child in items for path in [(*prefix, key), *list_key_paths(child, (*prefix, key))]]


def test_file_of_release_0_4_0_keeps_every_value():
    expected = json.loads(STORED_PATH.read_text())
    stored = FindingsFile.read(STORED_PATH)
    assert stored.to_json() == expected | {"threshold": None, "case_score": None}
    assert stored.findings[0].center_ras_mm == tuple(expected["findings"][0]["center_ras_mm"])


def test_later_format_version_is_rejected(tmp_path):
    path = tmp_path / "findings.json"
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match=r"format_version 2.*upgrade"):
        FindingsFile.read(path)


@settings(max_examples=150)
@given(
    st.sampled_from(list_key_paths(json.loads(STORED_PATH.read_text()))),
    st.sampled_from(["delete", None, "text", [], {}, [1], -1, float("nan")]),
)
def test_damaged_value_gives_input_error_or_usable_record(tmp_path_factory, key_path, replacement):
    content = json.loads(STORED_PATH.read_text())
    parent = content
    for key in key_path[:-1]:
        parent = parent[key]
    if replacement == "delete":
        del parent[key_path[-1]]
    else:
        parent[key_path[-1]] = replacement
    directory = tmp_path_factory.getbasetemp() / "damaged_findings"
    (directory / "a").mkdir(parents=True, exist_ok=True)
    (directory / "a/a_seg.nii.gz").touch()
    (directory / "a/findings.json").write_text(json.dumps(content))

    with suppress(InputError):
        json.dumps(FindingsFile.read(directory / "a/findings.json").to_json(), allow_nan=False)
    write_summary(directory, {})
    assert (directory / "findings.csv").read_text().splitlines()[1].startswith("a,")
