"""Parsing of label tables (file, label, split) from delimited text and Excel workbooks. Heavy imports are lazy."""

import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from v2gcli.datasets.naming import (
    WORKBOOK_SUFFIXES,
    get_suffix,
    has_shape_suffix,
    is_unlabelled_name,
    make_label_key,
    normalise_label,
    parse_split_name,
)
from v2gcli.errors import InputError, format_truncated_list
from v2gcli.io.text import decode_head, decode_text

SEPARATORS = ",;\t|"  # The first wins a tie.
WHITESPACE_SEPARATOR = " "
MAX_WORKBOOK_BYTES = 2**30
_MAX_LISTED_COLUMNS = 20
_ESCAPED_FORMULA_PATTERN = re.compile(r"^'(?=[-=+@])")  # v2g's CSV output escapes formulas this way
TABLE_HEAD_BYTES = 16_384
EXCLUDED = "excluded"  # The split of a shape that must not be imported.
_TABLE_HEAD_ROWS = 500
_MAX_HEADER_ROW = 10
_HEADER_PATTERNS = {
    "file": r"((shape|mesh|model|object|relative|rel)?(file|filename|filepath|path)|fname)s?",
    "stem": r"(shape|mesh|model|object|part|scan|sample|item|file)?(id|uid|name|stem|key|no|number)?",
    "label": r"(class|category|label|classlabel)(name)?|classes|labels",
    "split": r"(data)?(split|set|subset|partition)",
    "inside": r"inside",
    "up": r"upaxis",
    "library": r"librarypath",
    "base": r"basepath",
}
_MERGED_RANGE_PATTERN = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([^"']+)""")
_TOTAL_PATTERN = re.compile(r"(?i)((grand )?totals?|sum)?:?")
_OPTIONAL_ROLES = ("inside", "up", "library", "base")
# Missing values, as spreadsheets, databases, R and pandas write them.
_MISSING_VALUE_PATTERN = re.compile(r"(?i:#?n/a|nan|null)|NA|<NA>|\?")
_NUMERIC_CELL_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?")
_FILE_COLUMN_HINT = "Choose one with --file-column, or name the columns: file, label, split"

CellTable = list[tuple[int, list[str]]]
"""The (line number, cells) of each non-blank row, without trailing empty cells."""


def parse_delimited_text(text: str, separator: str, name: str) -> CellTable:
    """Split `text` into cells. `name` identifies the file in errors."""
    if separator == WHITESPACE_SEPARATOR:
        return _build_cell_table(enumerate(map(_split_whitespace_cells, io.StringIO(text, newline=None)), 1))
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        return _build_cell_table(
            (reader.line_num, [_ESCAPED_FORMULA_PATTERN.sub("", cell) for cell in cells]) for cells in reader
        )
    except csv.Error as error:
        raise InputError(f"{name} is not a valid CSV file ({error}). Look for a quote that is not closed.") from error


def _split_whitespace_cells(line: str) -> list[str]:
    """Split on whitespace. A path may contain spaces, so the first cell extends to a shape suffix if there is one."""
    end = next((word.end() for word in re.finditer(r"\S+", line) if has_shape_suffix(word[0])), 0)
    return [line[:end]] * (end > 0) + line[end:].split()


def read_worksheets(data: bytes, name: str, max_rows: int | None = None) -> dict[str, CellTable]:
    """Return the visible worksheets by title. A formula gives its cached value."""
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise ValueError(f"it unpacks to over {MAX_WORKBOOK_BYTES >> 30} GiB, the limit")
        sheets = {}
        with warnings.catch_warnings(action="ignore"):  # about unsupported styles and extensions
            for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheets[sheet.title] = _read_worksheet(sheet, max_rows)
    except Exception as error:  # openpyxl lets the errors of its zip and XML parsers through.
        raise InputError(f"{name} cannot be read as a workbook ({error}). Save it again, or as CSV.") from error
    return sheets


def _read_worksheet(sheet: Any, max_rows: int | None) -> CellTable:
    """Read a read-only openpyxl worksheet. A merged cell's value is repeated in each non-blank row that it spans."""
    sheet.reset_dimensions()  # Some programs declare too few rows.
    rows = [list(map(_format_cell_value, row)) for row in itertools.islice(sheet.iter_rows(values_only=True), max_rows)]
    for column, first_row, last_row in _iter_merged_ranges(sheet):
        value = _get_cell(rows[first_row], column) if first_row < len(rows) else ""
        for cells in filter(any, rows[first_row + 1 : last_row + 1] if value else ()):
            cells += [""] * (column + 1 - len(cells))
            cells[column] = value
    return _build_cell_table(enumerate(rows, 1))


def _iter_merged_ranges(sheet: Any) -> Iterator[tuple[int, int, int]]:
    """Yield the 0-based (first column, first row, last row) of each merged range, which read-only mode omits."""
    from openpyxl.worksheet.cell_range import CellRange

    with sheet._get_source() as source:
        for reference in _MERGED_RANGE_PATTERN.findall(source.read()):
            cell_range = CellRange(reference.decode())
            yield cell_range.min_col - 1, cell_range.min_row - 1, cell_range.max_row - 1


def _format_cell_value(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)


def _build_cell_table(rows: Iterable[tuple[int, list[str]]]) -> CellTable:
    table = []
    for line, raw_cells in rows:
        cells = [cell.strip() for cell in raw_cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            table.append((line, cells))
    return table


@dataclass(frozen=True)
class LabelRecord:
    """One row of a label table. Paths are relative to the table's directory.

    Attributes:
        container: the archive, array file or data set in which `file` names a shape; empty for a file on disk.
        up: the shape's up axis, as for --up.
        library: a source whose shapes are imported without labels where the table does not list them.
        base: the directory that the paths are relative to if the table has been moved away from its shapes.
        is_excluded: the shape is not imported, even though it is in `library`.
        metadata: the non-empty cells of the other columns, by column name, or by 1-based number without a header.
    """

    file: str
    label: str | None
    split: str | None
    line: int
    container: str = ""
    up: str | None = None
    library: str = ""
    base: str = ""
    is_excluded: bool = False
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LabelColumns:
    """The values of --file-column, --label-column and --split-column: a name, a 1-based number, or None to infer it.

    Attributes:
        ignores_labels: the caller needs only the files, so ambiguous labels and invalid splits are not errors.
    """

    file: str | None = None
    label: str | None = None
    split: str | None = None
    ignores_labels: bool = False

    @property
    def selectors(self) -> dict[str, str]:
        """The values that are set, by role."""
        values = {"file": self.file, "label": self.label, "split": self.split}
        return {role: str(value).strip() for role, value in values.items() if value is not None}


INFERRED_COLUMNS = LabelColumns()


@dataclass(frozen=True)
class TableSchema:
    """A label table's structure, inferred from its first rows.

    Attributes:
        file_column: the index of the column that names the shapes.
        first_line: the line number of the first data row.
        file_names: the file column's cells in the first rows.
        by_stem: neither the header nor a suffix shows that `file_names` are files.
        separator: empty for a workbook.
        selected_count: how many of the user's `LabelColumns` the table has.
    """

    file_column: int
    header: list[str] | None
    first_line: int
    file_names: list[str]
    by_stem: bool
    separator: str
    selected_count: int = 0

    @property
    def has_label_header(self) -> bool:
        """Whether the header names a label or split column."""
        return any(_find_header_column(self.header or [], role) is not None for role in ("label", "split"))


def infer_text_schema(head: bytes, columns: LabelColumns = INFERRED_COLUMNS) -> TableSchema | None:
    """Infer the schema of the text that starts with `head`; None if it cannot be a label table."""
    return _select_best_schema(decode_head(head), columns)


def infer_workbook_schema(data: bytes, name: str, columns: LabelColumns) -> TableSchema | None:
    """Infer the schema of the worksheet that most resembles a label table; None if none does."""
    sheets = read_worksheets(data, name, _TABLE_HEAD_ROWS).values()
    schemas = (_infer_table_schema(sheet, "", columns) for sheet in sheets)
    return max(filter(None, schemas), key=_score_schema, default=None)


def parse_label_table(data: bytes, name: str, columns: LabelColumns) -> list[LabelRecord]:
    """Parse the contents of the text file or workbook `name`."""
    if get_suffix(name) in WORKBOOK_SUFFIXES:
        return _parse_workbook_records(data, name, columns)
    text = decode_text(data, name)
    schema = _select_best_schema(text[:TABLE_HEAD_BYTES], columns)
    if schema is None:
        raise InputError(f"{name} has no column of file names. {_FILE_COLUMN_HINT}")
    return _parse_label_records(parse_delimited_text(text, schema.separator, name), schema, columns, name, None)


def _parse_workbook_records(data: bytes, name: str, columns: LabelColumns) -> list[LabelRecord]:
    """Parse the only worksheet that labels shapes, or several that are named after splits."""
    sheets = read_worksheets(data, name)
    schemas = {
        title: schema
        for title, sheet in sheets.items()
        if (schema := _infer_table_schema(sheet[:_TABLE_HEAD_ROWS], "", columns))
    }
    if not schemas:
        raise InputError(f"{name} has no column of file names. {_FILE_COLUMN_HINT}")
    best_score = max(_score_schema(schema)[:-1] for schema in schemas.values())
    schemas = {title: schema for title, schema in schemas.items() if _score_schema(schema)[:-1] == best_score}
    if len(schemas) > 1 and not all(map(parse_split_name, schemas)):
        raise InputError(
            f"{name}: the sheets {format_truncated_list(schemas)} all label shapes. Keep one, or call them "
            "train, val and test."
        )
    records = []
    for title, schema in schemas.items():
        default_split = parse_split_name(title) if len(schemas) > 1 else None
        records += _parse_label_records(sheets[title], schema, columns, f"{name}, sheet {title}", default_split)
    return records


def _parse_label_records(
    table: CellTable, schema: TableSchema, columns: LabelColumns, name: str, default_split: str | None
) -> list[LabelRecord]:
    table = [
        (line, cells)
        for line, cells in table
        if line >= schema.first_line and cells != schema.header and not _is_comment_row(cells)
    ]
    if not table:
        raise InputError(f"{name} names no files. Add a row of file,label for each shape.")
    header, rows = schema.header or [], [cells for _, cells in table]
    column_count = len(header) or max(map(len, rows))
    roles = _assign_column_roles(schema, rows, column_count, columns, name)
    if len(table) > 1 and _is_annotation_row(table[-1][1], roles):
        del table[-1]
    if len(table) > 1 and _is_annotation_row(table[0][1], roles):
        del table[0]
    metadata_columns: dict[str, int] = {}
    for column, column_name in enumerate(header or map(str, range(1, column_count + 1))):
        if column_name and column not in roles.values():
            metadata_columns[column_name + f" ({column + 1})" * (column_name in metadata_columns)] = column
    return [
        _parse_label_record(cells, line, schema, roles, metadata_columns, name, default_split) for line, cells in table
    ]


def _is_annotation_row(cells: list[str], roles: dict[str, int]) -> bool:
    """Return whether `cells` are units or totals: values in the metadata columns, but no file, label or split."""
    role_text = "".join(_get_cell(cells, column) for column in roles.values())
    return role_text != "".join(cells) and _TOTAL_PATTERN.fullmatch(role_text) is not None


def _is_comment_row(cells: list[str]) -> bool:
    """Distinguish comments from file names that start with #, such as `#8 screw.stl`."""
    return bool(re.match(r"#(?!\d)|```", cells[0])) and not (len(cells) > 1 and any(map(has_shape_suffix, cells)))


def _find_header_column(header: list[str], role: str) -> int | None:
    normalised_names = [re.sub(r"[^a-z]", "", column_name.lower()) for column_name in header]
    return next(
        (column for column, word in enumerate(normalised_names) if word and re.fullmatch(_HEADER_PATTERNS[role], word)),
        None,
    )


def _find_selected_column(header: list[str], selector: str) -> int | None:
    """Return the index of the column named `selector`, preferring the exact spelling, else of that 1-based number."""
    if selector in header:
        return header.index(selector)
    keys = list(map(make_label_key, header))
    if make_label_key(selector) in keys:
        return keys.index(make_label_key(selector))
    return int(selector) - 1 if selector.isdecimal() and int(selector) > 0 else None


def _score_schema(schema: TableSchema) -> tuple[int, bool, bool, int]:
    return schema.selected_count, not schema.by_stem, schema.has_label_header, len(schema.file_names)


def _select_best_schema(head: str, columns: LabelColumns) -> TableSchema | None:
    """Infer a schema for each separator, and return the best by `_score_schema`."""

    def infer_schema(separator: str) -> TableSchema | None:
        return _infer_table_schema(parse_delimited_text(head, separator, ""), separator, columns)

    schemas = (infer_schema(separator) for separator in SEPARATORS if separator in head)
    best = max(filter(None, schemas), key=_score_schema, default=None)
    if best is None and (whitespace_schema := infer_schema(WHITESPACE_SEPARATOR)) and not whitespace_schema.by_stem:
        return whitespace_schema
    return best


def _infer_table_schema(table: CellTable, separator: str, columns: LabelColumns) -> TableSchema | None:
    """Infer the schema, then override its header row and file column by the user's `columns`."""
    schema, selectors = _infer_default_schema(table, separator), columns.selectors
    rows = [(line, cells) for line, cells in table if len(cells) > 1 and not _is_comment_row(cells)]
    if not selectors or not rows or (schema is None and "file" not in selectors and _is_point_table(rows)):
        return schema
    column_names = [selector for selector in selectors.values() if not selector.isdecimal()]

    def count_named_columns(row: tuple[int, list[str]]) -> int:
        return sum(_find_selected_column(row[1], column_name) is not None for column_name in column_names)

    header: list[str] | None
    if schema and schema.header and not schema.by_stem:
        header, first_line = schema.header, schema.first_line
    elif count_named_columns(header_row := max(rows[:_MAX_HEADER_ROW], key=count_named_columns)):
        header, first_line = header_row[1], header_row[0] + 1
    elif schema and (schema.header or not schema.by_stem):
        header, first_line = schema.header, schema.first_line
    else:
        line, cells = rows[0]
        is_header = column_names or any(_find_header_column(cells, role) is not None for role in _HEADER_PATTERNS)
        header, first_line = (cells, line + 1) if is_header else (None, line)
    rows = [(line, cells) for line, cells in rows if line >= first_line]
    column_count = len(header or ()) or max((len(cells) for _, cells in rows), default=0)
    selected = {role: _find_selected_column(header or [], selector) for role, selector in selectors.items()}
    candidates = (
        schema.file_column if schema and not schema.by_stem else None,
        *(_find_header_column(header or [], role) for role in ("file", "stem")),
        *range(column_count),
    )
    file_column = selected.get("file")
    if file_column is None or file_column >= column_count:
        file_column = next((column for column in candidates if column not in (None, *selected.values())), None) or 0
    file_names = [_get_cell(cells, file_column) for _, cells in rows]
    by_stem = file_column != _find_header_column(header or [], "file") and not any(map(has_shape_suffix, file_names))
    selected_count = sum(column is not None and column < column_count for column in selected.values())
    return TableSchema(file_column, header, first_line, file_names, by_stem, separator, selected_count)


def _infer_default_schema(table: CellTable, separator: str) -> TableSchema | None:
    rows = [(line, cells) for line, cells in table if len(cells) > 1]
    file_rows = [(line, cells) for line, cells in rows if any(map(has_shape_suffix, cells))]
    # An unlabelled row has one cell, but is not a title.
    first_file_line = next(
        (line for line, cells in table if any(map(has_shape_suffix, cells)) and not _is_comment_row(cells)), None
    )
    preamble_rows = [
        (line, cells) for line, cells in rows if not file_rows or first_file_line is None or line < first_file_line
    ]
    header_rows = [
        (line, cells, file_column)
        for line, cells in preamble_rows
        if (file_column := _find_header_column(cells, "file")) is not None
    ]

    def make_schema(file_column: int, header: list[str] | None, first_line: int, by_stem: bool = False) -> TableSchema:
        names = [
            _get_cell(cells, file_column) for line, cells in rows if line >= first_line and not _is_comment_row(cells)
        ]
        return TableSchema(file_column, header, first_line, names, by_stem, separator)

    if header_rows and (file_rows or _find_header_column(header_rows[-1][1], "label") is not None):
        line, cells, file_column = header_rows[-1]
        return make_schema(file_column, cells, line + 1)
    if file_rows and first_file_line and 2 * len(file_rows) >= len(rows):
        cells = file_rows[0][1]
        file_column = next(column for column, cell in enumerate(cells) if has_shape_suffix(cell))
        return make_schema(
            file_column,
            preamble_rows[-1][1] if preamble_rows and len(preamble_rows[-1][1]) >= len(cells) else None,
            first_file_line,
        )
    rows = [(line, cells) for line, cells in rows if not _is_comment_row(cells)]
    if not rows or _is_point_table(rows):
        return None
    for line, cells in rows[:_MAX_HEADER_ROW]:
        roles = {_find_header_column(cells, "label"), _find_header_column(cells, "split")} - {None}
        if roles and (other_columns := [column for column, cell in enumerate(cells) if cell and column not in roles]):
            file_column = _find_header_column(cells, "stem")
            return make_schema(other_columns[0] if file_column is None else file_column, cells, line + 1, by_stem=True)
    first_line, cells = rows[0]
    return make_schema(0, None, first_line, by_stem=True) if len(cells) <= 3 else None


def _is_point_table(rows: CellTable) -> bool:
    """Return whether `rows` are a point cloud, which may also have a label column."""
    if any(
        {"x", "y", "z"} <= {cell[:1].lower() for cell in cells if not cell[1:2].isalpha()}
        for _, cells in rows[:_MAX_HEADER_ROW]
    ):
        return True
    cells = rows[len(rows) // 2][1]
    is_numeric = [bool(_NUMERIC_CELL_PATTERN.fullmatch(word)) for cell in cells for word in cell.split()]
    has_coordinates = any(sum(is_numeric[start : start + 3]) == 3 for start in range(len(is_numeric)))
    return has_coordinates and bool(_NUMERIC_CELL_PATTERN.match(cells[0]))


def _get_cell(cells: list[str], column: int | None) -> str:
    return cells[column] if column is not None and column < len(cells) else ""


def _assign_column_roles(
    schema: TableSchema, rows: list[list[str]], column_count: int, columns: LabelColumns, name: str
) -> dict[str, int]:
    """Return column indices by role: from `columns`, else from the header, else (label and split) from the values."""
    header, roles = schema.header or [], {"file": schema.file_column}

    def format_columns(indices: Iterable[int]) -> str:
        names = (f"{index + 1} {_get_cell(header, index)!r}" if header else str(index + 1) for index in indices)
        return format_truncated_list(names, _MAX_LISTED_COLUMNS)

    for role, selector in columns.selectors.items():
        column = _find_selected_column(header, selector)
        if column is None or column >= column_count:
            raise InputError(
                f"{name}: --{role}-column {selector!r} is not among its columns: {format_columns(range(column_count))}."
            )
        if other_role := next((other for other, index in roles.items() if index == column and other != role), None):
            raise InputError(
                f"{name}: --{role}-column {selector!r} is also the {other_role} column. "
                f"Give --{other_role}-column and --{role}-column different columns."
            )
        roles[role] = column
    for role in ("label", "split", *_OPTIONAL_ROLES):
        if (column := _find_header_column(header, role)) is not None and column not in roles.values():
            roles.setdefault(role, column)
    values = {column: {_get_cell(cells, column) for cells in rows} - {""} for column in range(column_count)}
    for column in values:
        if values[column] and column not in roles.values() and all(map(parse_split_name, values[column])):
            roles.setdefault("split", column)
    if columns.ignores_labels and EXCLUDED not in map(str.lower, values.get(roles.get("split", -1), ())):
        roles.pop("split", None)
    candidates = [column for column in values if values[column] and column not in roles.values()]
    if "label" not in roles and len(candidates) == 1:
        roles["label"] = candidates[0]
    elif "label" not in roles and candidates and not columns.ignores_labels:
        raise InputError(
            f"{name}: cannot tell which of the columns {format_columns(candidates)} has the labels. "
            "Choose one with --label-column, by name or number."
        )
    return roles


def _parse_label_record(
    cells: list[str],
    line: int,
    schema: TableSchema,
    roles: dict[str, int],
    metadata_columns: dict[str, int],
    name: str,
    default_split: str | None,
) -> LabelRecord:
    location = f"{name}, line {line:,}"
    file, label, split = (_get_cell(cells, roles.get(role)) for role in ("file", "label", "split"))
    if schema.separator and "\n" in file + label + split:
        raise InputError(f"{location}: a cell runs over several lines. Look for a quote that is not closed.")
    if control := re.search(r"[\x00-\x08\x0b-\x1f\x7f]", file + label):
        raise InputError(f"{location}: a cell holds the control character {control[0]!r}. Remove it.")
    if schema.separator and schema.header and len(cells) > len(schema.header):
        raise InputError(
            f"{location}: {len(cells)} cells under {len(schema.header)} headings. "
            f"Name every column, and put quotes around a cell that holds {schema.separator!r}."
        )
    if not file:
        raise InputError(
            f"{location}: the file's name is missing from column {schema.file_column + 1}. "
            "Fill it in, remove the row, or choose another column with --file-column."
        )
    container, up, library, base = (_get_cell(cells, roles.get(role)).replace("\\", "/") for role in _OPTIONAL_ROLES)
    if up and up.lower() not in ("x", "y", "z"):
        raise InputError(f"{location}: up_axis is {up!r}. Write x, y or z, or leave the cell empty.")
    split = _parse_cell_value(split) or ""
    is_excluded = split.lower() == EXCLUDED
    if split and not is_excluded and parse_split_name(split) is None:
        raise InputError(
            f"{location}: {split!r} is not a split. Write train, val or test, leave the cell empty, or choose "
            "another column with --split-column."
        )
    return LabelRecord(
        file.replace("\\", "/"),
        None if is_excluded else _parse_cell_value(label),
        parse_split_name(split) if split else default_split,
        line,
        container,
        up.lower() or None,
        library,
        base,
        is_excluded,
        {
            key: value
            for key, column in metadata_columns.items()
            if (value := normalise_label(_get_cell(cells, column)))
        },
    )


def _parse_cell_value(cell: str) -> str | None:
    cell = normalise_label(cell)
    return None if not cell or _MISSING_VALUE_PATTERN.fullmatch(cell) or is_unlabelled_name(cell) else cell
