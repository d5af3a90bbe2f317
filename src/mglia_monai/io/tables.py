"""Reading CSV files as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from mglia_monai.utils.errors import InputError

_DELIMITERS = ",;\t"
_INVISIBLE_CHARACTERS = re.compile("[\u200b\u2060\ufeff\x1a]")
# `write_csv` puts an apostrophe before text that a spreadsheet would evaluate, and people write ="007" to keep zeros.
_SPREADSHEET_ESCAPE = re.compile(r"""^'(?=[=+@-])|^="(.*)"$""")


def read_table(path: Path, *headers: Sequence[str], aliases: Mapping[str, str] | None = None) -> list[dict[str, str]]:
    """Return the rows below the first line that has all the columns of one of `headers`.

    The file is UTF-8, with commas, semicolons or tabs. Title lines, empty rows and repeated headers are skipped.

    Args:
        path: the file.
        headers: alternative sets of required columns. Letter case, spaces and punctuation do not affect the match.
        aliases: maps other names of a column to its name. An alias applies unless the table has that column too.

    Returns:
        One mapping per row, from each column's name (in lower case) to its stripped cell.

    Raises:
        InputError: if the file is unreadable or has no such header, or if any cell's row or column is ambiguous.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise InputError(f"{path} contains NUL bytes, so it is damaged or not UTF-8 text; save it as 'CSV UTF-8'")

    columns = [column for header in headers for column in header]
    for delimiter in _DELIMITERS:
        records = _parse_records(path, text, delimiter)
        for _, cells in records:
            names = resolve_column_names([cell.lower() for cell in cells], columns, aliases or {})
            if any(set(header) <= set(names) for header in headers):
                if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
                    raise InputError(f"{path} has more than one column named {repeated[0]!r}; rename or delete one")
                return [_make_row(path, delimiter, names, *record) for record in records if record[1] != cells]
    raise InputError(
        f"{path} has no header with the columns {' or '.join(','.join(header) for header in headers)}, "
        "separated by commas, semicolons or tabs"
    )


def resolve_column_names(names: Sequence[str], columns: Sequence[str], aliases: Mapping[str, str]) -> list[str]:
    """Return `names`, with each spelling of one of `columns` or of a key of `aliases` replaced by the column's name."""
    canonical_names = {compact_name(column): column for column in (*columns, *aliases.values())}
    names = [canonical_names.get(compact_name(name), name) for name in names]
    usable_aliases = {compact_name(alias): column for alias, column in aliases.items() if column not in names}
    return [usable_aliases.get(compact_name(name), name) for name in names]


def compact_name(name: str) -> str:
    """Return the letters and digits of `name` in lower case, for comparisons that ignore spelling variants."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def _parse_records(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cleaned cells of each nonempty record."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    try:
        for record in reader:
            cells = [_SPREADSHEET_ESCAPE.sub(r"\1", _INVISIBLE_CHARACTERS.sub("", cell).strip()) for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: {error}; check for an unclosed quote") from error


def _make_row(path: Path, delimiter: str, names: list[str], line_number: int, cells: list[str]) -> dict[str, str]:
    for index, cell in enumerate(cells):
        # After a stray quote, a cell contains the rest of its row, or the preceding columns of the following rows.
        first_count, *later_counts = (line.count(delimiter) for line in cell.split("\n"))
        if later_counts and (first_count >= len(names) - 1 - index > 0 or max(later_counts) >= max(index, 1)):
            raise InputError(
                f"{path}, line {line_number}: a quoted cell contains the following rows; close or delete the quote"
            )
    if len(cells) > len(names):
        raise InputError(
            f"{path}, line {line_number}: the row has {len(cells)} cells, and the header has {len(names)}; "
            f"name every column, and quote cells that contain {delimiter!r}"
        )
    return dict(zip(names, cells + [""] * len(names), strict=False))
