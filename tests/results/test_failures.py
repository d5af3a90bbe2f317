import errno

import pytest

from mglia_monai.results.failures import describe_failure_without_identifiers
from mglia_monai.utils.errors import InputError, wrap_read_errors

CASE = {"case": "cta", "image": "/data/Doe Jane/cta.nii.gz"}


def describe_read_failure(error):
    with pytest.raises(InputError) as raised, wrap_read_errors(CASE["image"]):
        raise error
    assert "Doe" in str(raised.value)
    return describe_failure_without_identifiers(raised.value, CASE)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (InputError("its slices are 5 mm thick"), "its slices are 5 mm thick"),
        (PermissionError(errno.EACCES, "Permission denied", CASE["image"]), "Permission denied"),
        (ValueError("unknown field 'Doe^Jane'"), "truncated or damaged"),
        (OSError("cannot open Doe Jane"), "truncated or damaged"),
        (InputError("/mnt/Doe/cta.raw is missing"), "invalid input"),
        (InputError("Doe Jane/cta.raw is missing"), "invalid input"),
        (InputError(r"'C:\Doe\cta.raw' is missing"), "invalid input"),
    ],
)
def test_reason_of_read_failure_has_no_identifier(error, expected):
    reason = describe_read_failure(error)
    assert expected in reason
    assert "Doe" not in reason


def test_reason_of_unexpected_error_has_only_its_type():
    reason = describe_failure_without_identifiers(KeyError("Doe^Jane"), CASE)
    assert reason == "KeyError; the command's output has the details"
