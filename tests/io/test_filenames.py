from pathlib import Path

import pytest

from mglia_monai.io.filenames import derive_case_name, index_by_case_name
from mglia_monai.utils.errors import InputError


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        ("a_0000.nii.gz", "a"),
        ("1.2.3 b.NII", "1.2.3 b"),
        ("c.seg.nrrd", "c"),
        ("d_0001.mha", "d_0001"),
        ("e.img.gz", "e"),
        ("...nii", "...nii"),
    ],
)
def test_case_name_omits_extension_and_first_channel(file_name, expected):
    assert derive_case_name(Path("directory") / file_name) == expected


def test_names_that_differ_only_in_letter_case_are_rejected():
    with pytest.raises(InputError, match=r"a\.nii and A\.nrrd have the same case name"):
        index_by_case_name([Path("a.nii"), Path("A.nrrd")])
