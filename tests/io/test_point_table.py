"""Parsing of point tables."""

import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mglia_monai.io.point_table import is_point_table, read_point_table
from mglia_monai.utils.errors import InputError

COORDINATES_MM = st.floats(-2000, 2000).map(lambda value: round(value, 2))
POSITIONS = st.lists(st.tuples(COORDINATES_MM, COORDINATES_MM, COORDINATES_MM), max_size=3, unique=True)
COLUMNS = ("case", "r", "a", "s", "notes")


@given(
    st.lists(POSITIONS, min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(".,"),
    st.permutations(COLUMNS),
)
def test_points_are_independent_of_spreadsheet_format(
    tmp_path_factory, scan_positions, delimiter, decimal_mark, columns
):
    path = tmp_path_factory.mktemp("table") / "points.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter=delimiter)
        writer.writerow({column: column.upper() for column in columns})
        for index, positions in enumerate(scan_positions):
            for position in positions or [("", "", "")]:
                cells = [str(value).replace(".", decimal_mark) for value in position]
                writer.writerow(dict(zip(COLUMNS, [f"scan {index}", *cells, "a, b; c"], strict=True)))

    scans, unused_columns = read_point_table(path)

    assert [[point.position_mm for point in scan.points] for scan in scans] == scan_positions
    assert [scan.is_negative for scan in scans] == [not positions for positions in scan_positions]
    assert unused_columns == ["notes"]


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("a,1,2,,,,", "entry 1: `s` must be a number"),
        ("a,1,2,nan,,,", "entry 1: `s` must be a number"),
        ("a,1,2,3,-4,,", "entry 1: `diameter_mm` must be positive"),
        ("a,,,,4,,", "entry 1: the row has `diameter_mm` or `location`, but no coordinates"),
        ("a,1,2,3,,no,", "entry 1: `present` is false"),
        ("a,,,,,maybe,", "entry 1: `present` must be"),
        ("a,1,2,3,,,\n,4,5,6,,,", "entry 2: `case` is blank"),
        ("a,1,2,3,,,\na,1,2,3,,,", "entry 2: .* same position"),
        ("a,1,2,3,,,\na,,,,,,", "entry 2: .* both a positive and a negative row"),
        ("a,1,2,3,,,X\na,4,5,6,,,Y", "entry 2: `site` is 'Y', but 'X'"),
    ],
)
def test_invalid_row_is_reported_with_its_entry(tmp_path, rows, expected_message):
    path = tmp_path / "points.csv"
    path.write_text(f"case,r,a,s,diameter_mm,present,site\n{rows}\n")
    with pytest.raises(InputError, match=rf"points\.csv, {expected_message}"):
        read_point_table(path)


@pytest.mark.parametrize(
    ("header", "expected"),
    [("case,r,a,s", True), ("case,label,r,a,s", True), ("image,present", True), ("image,label,present", False)],
)
def test_point_table_is_distinguished_from_a_table_of_label_files(tmp_path, header, expected):
    path = tmp_path / "table.csv"
    path.write_text(f"{header}\nscan\n")
    assert is_point_table(path) is expected
