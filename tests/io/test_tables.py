import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mglia_monai.io.tables import read_table
from mglia_monai.utils.errors import InputError
from mglia_monai.utils.files import write_csv

COLUMNS = ("case", "patient", "notes")
CELLS = st.text('ab7 ,;\t"=-é患', min_size=1, max_size=8).map(lambda text: f"x{text}x")


@pytest.fixture(scope="module")
def table_path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=4),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    titles=st.sampled_from([[], [["Cohort 2"], []]]),
)
def test_every_dialect_gives_the_written_rows(table_path, rows, delimiter, quoting, newline, encoding, titles):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=newline)
    header = [" Case", "PATIENT\xa0", "Notes", ""]
    writer.writerows([*titles, header, *rows[:2], ["", "", ""], header, *rows[2:]])
    table_path.write_bytes(stream.getvalue().encode(encoding))
    assert read_table(table_path, ("case", "patient")) == [dict(zip(COLUMNS, row, strict=True)) for row in rows]


@given(
    st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2)), min_size=1, max_size=2, unique_by=lambda pair: pair[0])
)
def test_stray_quotes_never_drop_a_row(table_path, positions):
    rows = [[f"c{index}", f"p{index}", "saccular"] for index in range(7)]
    for row_index, column_index in positions:
        rows[row_index][column_index] = '"' + rows[row_index][column_index]
    table_path.write_text("\n".join(map(",".join, [COLUMNS, *rows])))
    try:
        row_count = len(read_table(table_path, COLUMNS))
    except InputError as error:
        assert f"table.csv, line {min(positions)[0] + 2}:" in str(error) and "quote" in str(error)
    else:
        assert row_count == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("case,patient\na,Müller\n".encode("cp1252"), "not UTF-8"),
        ("case,patient\na,b\n".encode("utf-16-le"), "not UTF-8"),
        (b"case,patient\na,Doe, Jane\n", "line 2: the row has 3 cells"),
        (b"case,patient,Patient\na,b,c\n", "more than one column named 'patient'"),
        (b"a,b\n", "no header with the columns case,patient"),
        (b"", "no header"),
    ],
)
def test_ambiguous_table_is_rejected_with_the_cause(table_path, content, message):
    table_path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(table_path, ("case", "patient"))


def test_note_with_a_line_break_is_one_cell(table_path):
    table_path.write_text('case,patient,notes\na,p,"first line\nsecond, short"\nb,q,\n')
    assert [row["notes"] for row in read_table(table_path, COLUMNS)] == ["first line\nsecond, short", ""]


def test_alias_applies_only_without_its_column(table_path):
    aliases = {"patient_id": "patient"}
    table_path.write_text("case,Patient ID\na,1\n")
    assert read_table(table_path, ("case", "patient"), aliases=aliases) == [{"case": "a", "patient": "1"}]
    table_path.write_text("case,patient_id,patient\na,1,2\n")
    assert read_table(table_path, ("case", "patient"), aliases=aliases)[0]["patient"] == "2"


def test_spreadsheet_escapes_are_removed(table_path):
    write_csv(table_path, COLUMNS, [{"case": "=a", "patient": "-1", "notes": "@b"}])
    assert read_table(table_path, COLUMNS) == [{"case": "=a", "patient": "-1", "notes": "@b"}]
    table_path.write_text('case,patient\n="007",p\n')
    assert read_table(table_path, ("case",))[0]["case"] == "007"
