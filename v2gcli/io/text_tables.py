"""Numeric text tables, and the point clouds in them: detection of separators, headers and coordinate columns."""

import csv
import re
from dataclasses import dataclass, replace

import numpy as np

from v2gcli.errors import InputError
from v2gcli.io.assembly import make_cloud
from v2gcli.io.errors import check_file_content, prefix_errors, quote_excerpt
from v2gcli.io.file_types import parse_column_roles
from v2gcli.io.geographic import has_geographic_extents, project_to_local_metres
from v2gcli.io.point_fields import (
    find_field,
    format_field_names,
    infer_field_names,
    make_point_cloud,
    normalise_field_name,
)
from v2gcli.io.text import convert_to_utf8
from v2gcli.io.tokeniser import (
    TOKEN_DECIMAL_COMMA,
    TOKEN_DECIMAL_POINT,
    TOKEN_EMPTY,
    TOKEN_INTEGER,
    TOKEN_TEXT,
    WHITESPACE,
    TokenisedLines,
    normalise_nan_tokens,
    tokenise_lines,
)
from v2gcli.structures.shape import PointCloud, Shape

_TABLE_SEPARATORS = b";\t|, "  # The first wins a tie.
_SAMPLE_BYTES = 8192
_SAMPLE_ROWS = 200
_ASCII_REPLACEMENTS = {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{ZERO WIDTH NO-BREAK SPACE}": ""}
_SPREADSHEET_ERROR = re.compile(rb"#(?=N/A|DIV/0!|VALUE!|REF!|NUM!|NAME\?|NULL!)")
_UNAMBIGUOUS_DECIMAL_COMMA = re.compile(rb",(?:(?<=\D0,)|(?<=\d{4},)|(?=\d)(?!\d{3}(?![\deE])))")


@dataclass(frozen=True)
class NumericTable:
    """A table's data rows, which all have the same column count, and the lines that precede them."""

    lines: TokenisedLines
    separator: int
    preamble: list[str]

    @property
    def column_count(self) -> int:
        return int(self.lines.field_counts[0])

    def get_token_types(self, column: int) -> np.ndarray:
        return self.lines.token_types[self.lines.starts + column]

    def get_column(self, column: int) -> np.ndarray:
        return self.lines.values[self.lines.starts + column]

    def find_nonempty_columns(self, start: int = 0) -> list[int]:
        return [
            column for column in range(start, self.column_count) if (self.get_token_types(column) != TOKEN_EMPTY).any()
        ]

    def read_finite_columns(self, columns: list[int], *, allow_invalid_points: bool = False) -> np.ndarray:
        """Return (rows, columns) finite float64. `allow_invalid_points` also accepts rows with no finite value."""
        numbers = self.lines.read_columns(columns)
        if not (finite := np.isfinite(numbers)).all():
            is_invalid_point = allow_invalid_points & ~finite.any(axis=1)
            self.lines.check_lines(finite.all(axis=1) | is_invalid_point, "has a value that is not a finite number")
        token_types = np.stack([self.get_token_types(column) for column in columns], axis=1)
        if (token_types == TOKEN_DECIMAL_COMMA).any():
            is_unambiguous = self.separator == ord(";") or self._has_decimal_comma(token_types == TOKEN_DECIMAL_COMMA)
            if not is_unambiguous or (token_types == TOKEN_DECIMAL_POINT).any():
                raise self.lines.make_line_error(
                    int(np.nonzero(token_types == TOKEN_DECIMAL_COMMA)[0][0]),
                    "has a comma that may mark decimals or thousands",
                    "save the table with decimal points and no thousands separators",
                )
        return numbers

    def _has_decimal_comma(self, comma_mask: np.ndarray) -> bool:
        rows = self.lines[np.flatnonzero(comma_mask.any(axis=1))[:_SAMPLE_ROWS]]
        text = b" ".join(rows.get_line(row) for row in range(len(rows)))
        if self.separator == ord(","):
            text = b" ".join(text.split(b'"')[1::2])
        return _UNAMBIGUOUS_DECIMAL_COMMA.search(b" " + text) is not None


def parse_numeric_table(data: bytes, name: str) -> np.ndarray:
    """Parse a table of finite numbers as (rows, columns) float64, without its titles, header and empty columns."""
    with prefix_errors(name):
        check_file_content(data)
        table = detect_numeric_table(data)
        return table.read_finite_columns(table.find_nonempty_columns())


def detect_numeric_table(data: bytes) -> NumericTable:
    """Detect the separator, and separate the data rows from titles, headers and count lines."""
    text = _normalise_table_text(data)
    separator = _detect_separator(text)
    rows = _tokenise_table(text, separator)
    if not (rows.token_types < TOKEN_TEXT).any():
        raise InputError("the file holds no rows of numbers; expected a row for each point, such as `0.5 1.0 2.0`")
    if (rows.token_types == TOKEN_EMPTY).any():
        rows = rows[np.minimum.reduceat(rows.token_types, rows.starts) != TOKEN_EMPTY]
        if separator == ord("\t") and len(set(rows.field_counts[-_SAMPLE_ROWS:])) > 1:  # The tabs only align columns.
            separator, rows = WHITESPACE, _tokenise_table(text, WHITESPACE)
    first, column_count = _find_first_data_line(rows)
    rows = _strip_count_lines(rows[first:]) if column_count > 1 else rows[first:]
    if (rows.field_counts != column_count).any():
        row = int(np.argmax(rows.field_counts != column_count))
        raise rows.make_line_error(row, f"has {rows.field_counts[row]} values where other rows have {column_count}")
    return NumericTable(
        rows, separator, [line.decode(errors="replace") for line in text[: rows.offsets[0]].splitlines()]
    )


def _normalise_table_text(data: bytes) -> bytes:
    text = convert_to_utf8(data)
    if not text.isascii():
        for character, replacement in _ASCII_REPLACEMENTS.items():
            text = text.replace(character.encode(), replacement.encode())
    return text


def _tokenise_table(text: bytes, separator: int) -> TokenisedLines:
    """Tokenise so that a row that starts with #N/A is rejected, not skipped as a comment."""
    return replace(
        tokenise_lines(_SPREADSHEET_ERROR.sub(b"?", normalise_nan_tokens(text)), separator=separator), text=text
    )


def _detect_separator(text: bytes) -> int:
    """Return the separator that gives the most numeric fields. The end is sampled, as the start may be all titles."""
    sample = normalise_nan_tokens(text.rstrip(b" \r\n\t,;")[-_SAMPLE_BYTES:])
    present = [separator for separator in _TABLE_SEPARATORS if separator in sample or separator == WHITESPACE]
    return max(
        present, key=lambda separator: int((tokenise_lines(sample, separator=separator).token_types < TOKEN_TEXT).sum())
    )


def _find_first_data_line(lines: TokenisedLines) -> tuple[int, int]:
    """Return the index of the first data or count line, and the column count. A corrupt data row is not a title."""
    numbers = np.add.reduceat(np.append(lines.token_types < TOKEN_TEXT, False), lines.starts, dtype=np.int64)
    sample_indices = np.flatnonzero(numbers)[np.count_nonzero(numbers) // 2 :][:_SAMPLE_ROWS]
    column_count = int(np.sort(lines.field_counts[sample_indices])[len(sample_indices) // 2])
    median_number_count = int(np.sort(numbers[sample_indices])[len(sample_indices) // 2])
    is_data = (numbers == lines.field_counts) | (2 * numbers > median_number_count) & (
        (lines.field_counts == column_count) | (numbers >= median_number_count)
    )
    is_data |= (lines.token_types[lines.starts] != TOKEN_TEXT) & (lines.field_counts == column_count) & (numbers > 0)
    first = int(np.argmax(is_data))
    return first + _has_numeric_header(lines[first : first + _SAMPLE_ROWS], column_count), column_count


def _has_numeric_header(lines: TokenisedLines, column_count: int) -> bool:
    """Whether the first row is the header 0, 1, 2... that pandas gives to unnamed columns."""
    if column_count < 3 or len(lines) < 2 or (lines.field_counts != column_count).any():
        return False
    cells = lines.starts[:, None] + np.arange(column_count)
    indexed = int(lines.token_types[cells[0, 0]] == TOKEN_EMPTY)
    names = cells[0, indexed:]
    if (lines.token_types[names] != TOKEN_INTEGER).any() or (lines.values[names] != np.arange(len(names))).any():
        return False
    return bool(
        (lines.token_types[cells[1:, 0]] == TOKEN_INTEGER).all()
        if indexed
        else (lines.token_types[cells[1:, :3]] != TOKEN_INTEGER).all()
    )


def _strip_count_lines(lines: TokenisedLines) -> TokenisedLines:
    """Check and drop the counts that PTS and XYZ files put before each block of points."""
    is_count = (lines.field_counts == 1) & (lines.token_types[lines.starts] == TOKEN_INTEGER)
    if not is_count[0] or is_count.all():
        return lines
    if (
        len(lines) > 2
        and not is_count[1]
        and lines.token_types[lines.starts[1]] == TOKEN_TEXT
        and lines.field_counts[1] != lines.field_counts[2]
    ):
        keep_mask = np.arange(len(lines)) != 1  # The title that may follow the count.
        lines, is_count = lines[keep_mask], is_count[keep_mask]
    row_counts = np.diff(np.flatnonzero(is_count), append=len(lines)) - 1
    counts = lines[is_count]
    for block in np.flatnonzero(counts.values[counts.starts] != row_counts)[:1]:
        raise counts.make_line_error(
            block, f"is a count of points, but {row_counts[block]:,} follow", "fix it or copy the file again"
        )
    return lines[~is_count]


COLMAP_CAMERA_PATTERN = re.compile(rb"# (Camera|Image|Frame|Rig calib) list with")
"""Matches the start of COLMAP's other text files, which hold no shape."""
_COLMAP_HEAD_BYTES = 16_384
_COLMAP_FIXED_FIELDS = 8


def parse_colmap_points(data: bytes) -> PointCloud | None:
    """Parse COLMAP's points3D.txt; None if the text is another table."""
    text = convert_to_utf8(data)
    head = text[:_COLMAP_HEAD_BYTES]
    if not re.search(rb"(?m)^#\W*POINT3D_ID\W+X\W+Y\W+Z", head) and not _has_colmap_tracks(head):
        return None
    rows = tokenise_lines(text)
    rows.check_lines(
        (rows.field_counts >= _COLMAP_FIXED_FIELDS) & (rows.field_counts % 2 == 0),
        "is not a complete row of COLMAP's points",
    )
    colour_names = ["red", "green", "blue"]
    return make_point_cloud(
        rows.read_columns([1, 2, 3]), colour_names, lambda index: rows.values[rows.starts + 4 + index]
    )


def _has_colmap_tracks(head: bytes) -> bool:
    """Whether rows with no header have COLMAP's form, and differ in length as no other table's do."""
    rows = tokenise_lines(head)[:-1]
    if (
        len(set(rows.field_counts)) < 2
        or rows.field_counts.min() < _COLMAP_FIXED_FIELDS
        or (rows.field_counts % 2).any()
    ):
        return False
    return bool((rows.token_types[rows.starts[:, None] + [0, 4, 5, 6]] == TOKEN_INTEGER).all())


_AXIS_NAMES = {
    "x": 0,
    "y": 1,
    "z": 2,
    "easting": 0,
    "northing": 1,
    "elevation": 2,
    "east": 0,
    "north": 1,
} | dict.fromkeys(("height", "altitude", "alt", "elev", "ele"), 2)
_DEGREE_NAMES = [
    re.compile(rf"(gps[ _]?)?({name})([ _]?(deg(rees)?|dd|wgs84))?") for name in ("longitude|long?|lng", "latitude|lat")
]
_FEET_PATTERN = re.compile(r"(?i)(ele|alt|height|z)[a-z]*[ _(\[]+(ft|feet)\b")
_METRES_PER_FOOT = 0.3048
_TIMESTAMP_PATTERN = re.compile(rb"\W*(\d{8}[T_]\d|\d+[-/:]\w+[-/:]\d|\d\d?\.\d\d?\.\d{4}\b)")
_MIN_EPOCH_TIME = 1e8  # below any Unix or adjusted GPS time since 2015, and above any map coordinate
_AXIS_AFFIX_PATTERN = re.compile(
    r"pos(ition)?s?|coord(inate)?s?|points?|pt|p|vertex|axis|value|loc(ation)?|[cm]?m|in|ft|met[er]+s"
)
_INDEX_NAME = re.compile(r"|unnamed.*|(.*[ _])?(id|idx|index)|point_?id|i|n|no\.?|nr\.?|num(ber)?|row|point|name|#")
_NUMBERED_NAME = re.compile(r"\D*\d+")
_UNIT_ANNOTATION_PATTERN = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_COLUMNS_HINT = "choose x, y and z by name or number with --columns, as in --columns 4,5,6"
_COORDINATE_HEADER_HINT = f"{_COLUMNS_HINT}, or name them in a header row"
_MAX_HEADER_LINES = 50
_MIN_INDEXED_ROWS = 4
_MIN_GRID_R_SQUARED = 0.8  # the fraction of the row's and the column's variance that x, y and z explain


@dataclass(frozen=True)
class ColumnLayout:
    """What each column of a text cloud holds.

    Attributes:
        names: each column's field name, or "".
        coordinate_columns: the indices of x, y and z or, if `is_geographic`, of longitude, latitude and height.
        header_index: the index of the header among the file's lines; None if there is no header.
    """

    names: list[str]
    coordinate_columns: list[int]
    is_geographic: bool
    header_index: int | None


def parse_cloud_table(data: bytes, label_field: str | None = None, columns: str | None = None) -> Shape:
    """Parse a text cloud. Longitude and latitude become metres east and north of its first point."""
    if columns is None and (cloud := parse_colmap_points(data)) is not None:
        return make_cloud(cloud)
    table = detect_numeric_table(data)
    if re.match(rb"(?i)\W*(grand )?(totals?|sum|mean|average)\b", table.lines.get_line(-1)):
        raise table.lines.make_line_error(-1, "sums up the table and is not a point", "remove it")
    layout = detect_column_layout(table, columns)
    points = table.read_finite_columns(layout.coordinate_columns, allow_invalid_points=True)
    if layout.is_geographic and (is_valid := np.isfinite(points[:, 0])).any():
        points[is_valid] = project_to_local_metres(points[is_valid], points[is_valid.argmax()])
        if layout.header_index is not None and _FEET_PATTERN.search(table.preamble[layout.header_index]):
            points[:, 2] *= _METRES_PER_FOOT
    elif columns is None and has_geographic_extents(points):
        numbers = [column + 1 for column in layout.coordinate_columns]
        raise InputError(
            "its first two coordinates appear to be degrees; say which is which, as in "
            "--columns lon={0},lat={1},z={2}, or pass --columns {0},{1},{2} if they are lengths".format(*numbers)
        )
    return make_cloud(make_point_cloud(points, layout.names, table.get_column, label_field))


def detect_column_layout(table: NumericTable, columns: str | None = None) -> ColumnLayout:
    """Identify the table's columns from `columns` (see `parse_column_roles`), else its header, else its values."""
    headers = {
        index: _parse_column_names(line, table)
        for index, line in list(enumerate(table.preamble))[: -_MAX_HEADER_LINES - 1 : -1]
        if re.search(r"\w", line)
    }
    # The header is the nearest line with a name per column that names the most axes, so not a row of units.
    header_index = max(
        (index for index, names in headers.items() if len(names) == table.column_count),
        key=lambda index: sum(map(bool, _match_axis_names(headers[index]) + _match_degree_names(headers[index]))),
        default=None,
    )
    names = [""] * table.column_count if header_index is None else headers[header_index].copy()
    axes, degree_axes = _match_axis_names(names), _match_degree_names(names)
    if columns is not None:
        roles = {role: _find_column(names, column) for role, column in parse_column_roles(columns).items()}
        if len(set(roles.values())) < len(roles):
            raise InputError(f"--columns {quote_excerpt(columns)} selects one column twice; name distinct columns")
    elif all(degree_axes) and not (axes[0] and axes[1]):
        if not axes[2]:
            raise InputError(f"the header names longitude and latitude but no height; {_COORDINATE_HEADER_HINT}")
        roles = {"lon": degree_axes[0][0], "lat": degree_axes[1][0], "z": axes[2][0]}
    else:
        named_lines = [(table.preamble[index], header_names) for index, header_names in headers.items()]
        roles = dict(zip("xyz", _detect_coordinate_columns(table, named_lines), strict=True))
    is_geographic = "lon" in roles
    coordinate_columns = [roles[role] for role in (("lon", "lat", "z") if is_geographic else "xyz")]
    first_extra = max(coordinate_columns) + 1
    if header_index is None and columns is None and (extra_columns := table.find_nonempty_columns(first_extra)):
        extra_names = infer_field_names(np.stack([table.get_column(column) for column in extra_columns], axis=1))
        for column, name in zip(extra_columns, extra_names, strict=True):
            names[column] = name
    names = ["" if normalise_field_name(name) in roles else name for name in names]
    for role, column in roles.items():
        names[column] = role
    return ColumnLayout(names, coordinate_columns, is_geographic, header_index)


def _find_column(names: list[str], name_or_number: str) -> int:
    index = find_field(names, _UNIT_ANNOTATION_PATTERN.sub("", name_or_number).strip())
    if index is None:
        raise InputError(
            f"it has no column {quote_excerpt(name_or_number)}; pass --columns from {format_field_names(names)}"
        )
    return index


def _match_degree_names(names: list[str]) -> list[list[int]]:
    """Return the columns whose names match longitude, and those that match latitude."""
    return [[column for column, name in enumerate(names) if pattern.fullmatch(name)] for pattern in _DEGREE_NAMES]


def _detect_coordinate_columns(table: NumericTable, headers: list[tuple[str, list[str]]]) -> list[int]:
    """Find x, y and z. `headers` has each preamble line with its column names, nearest to the data first."""
    for line, names in headers:
        axes = _match_axis_names(names)
        if all(axes) and (len(names) == table.column_count or axes == [[0], [1], [2]]) and table.column_count >= 3:
            if any(len(columns) > 1 for columns in axes):
                raise InputError(f"the header {quote_excerpt(line)} names an axis twice; {_COLUMNS_HINT}")
            return [columns[0] for columns in axes]
    for line, names in headers:
        axes = _match_axis_names(names)
        is_comment = line.lstrip().startswith(("#", "//", "%"))
        is_padded_title = 2 * sum(map(bool, names)) <= len(names)
        if len(names) == table.column_count and (not (is_comment or is_padded_title) or sum(map(bool, axes)) == 2):
            return _infer_columns_from_header(table, line, names)
        if all(axes) and not is_comment:
            raise InputError(
                f"the header {quote_excerpt(line)} has {len(names)} names for {table.column_count} columns; "
                f"{_COORDINATE_HEADER_HINT}"
            )
    return _infer_columns_without_header(table)


def _parse_column_names(line: str, table: NumericTable) -> list[str]:
    line = _UNIT_ANNOTATION_PATTERN.sub("", line[:10_000]).lower().replace("\0", "")
    separator = chr(table.separator)
    if table.separator == WHITESPACE or separator not in line:
        names = [name.strip("\"'") for name in re.split(r"[\s,;]+", line.lstrip("#/% ").strip())]
    else:
        names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        names[0] = names[0].lstrip("#/% ")
    while len(names) > table.column_count and not names[-1]:
        names.pop()
    if len(names) == table.column_count - 1:
        if table.column_count - 1 not in table.find_nonempty_columns():
            names.append("")
        elif _is_index_column(table, 0) or _is_id_column_candidate(
            table, 0
        ):  # R gives the column of row names no header.
            names.insert(0, "")
    return names


def _match_axis_names(names: list[str]) -> list[list[int]]:
    """Return the columns whose names match each of x, y and z. A bare `x` takes precedence over `pos_x`."""
    axes: list[list[int]] = [[], [], []]
    for column, name in enumerate(names):
        bare_name = re.sub(r"^(pos|coord|point|p)?([xyz])(pos|coord)?$", r"\2", name)
        words = [word for word in re.findall(r"[a-z]+|\d+", bare_name) if not _AXIS_AFFIX_PATTERN.fullmatch(word)]
        if len(words) == 1 and words[0] in _AXIS_NAMES:
            axes[_AXIS_NAMES[words[0]]].append(column)
        elif paraview := re.fullmatch(r"points(?:_m_xyz)?[:_]([012])", name):
            axes[int(paraview[1])].append(column)
    return [[column for column in columns if names[column] in ("x", "y", "z")] or columns for columns in axes]


def _infer_columns_from_header(table: NumericTable, line: str, names: list[str]) -> list[int]:
    """Select the coordinate columns when the header does not name x, y and z, if the choice is unambiguous."""
    columns = [column for column in _find_numeric_columns(table) if not _INDEX_NAME.fullmatch(names[column])]
    missing = [axis for axis, matches in zip("xyz", _match_axis_names(names), strict=True) if not matches]
    if len(missing) == 1:
        raise InputError(f"the header {quote_excerpt(line)} names no {missing[0]} column; {_COORDINATE_HEADER_HINT}")
    if len(columns) == 3:
        return columns
    if (
        table.column_count == 3 and table.separator == WHITESPACE and not _is_index_column(table, 0)
    ):  # A title of three words.
        return [0, 1, 2]
    if len(columns) > 3 and all(_NUMBERED_NAME.fullmatch(names[column]) for column in columns):
        return columns[:3]
    raise InputError(
        f"the header {quote_excerpt(line)} does not say which three columns are the coordinates; "
        f"{_COORDINATE_HEADER_HINT}"
    )


def _infer_columns_without_header(table: NumericTable) -> list[int]:
    """Select the first three columns after any names, an index, or a scanner's row and column indices."""
    columns = table.find_nonempty_columns()
    if len(columns) > 3 and _is_timestamp_first(table):
        return _infer_columns_after_timestamp(table)
    if len(columns) >= 5 and _is_grid_candidate(table, columns):
        if not _has_grid_indices(table, columns):
            raise table.lines.make_line_error(
                0,
                "starts with two integers, like every row: a row and a column, or x and y",
                _COORDINATE_HEADER_HINT,
            )
        return columns[2:5]
    while len(columns) > 3 and _is_index_column(table, columns[0]):
        columns.pop(0)
    if len(columns) < 3:
        raise table.lines.make_line_error(0, "has fewer than three values", "a point needs x, y and z")
    if _is_id_column_candidate(table, columns[0]):
        raise table.lines.make_line_error(
            0, "starts with an integer, like every row, which may be an id or x", _COORDINATE_HEADER_HINT
        )
    return columns[:3]


def _is_timestamp_first(table: NumericTable) -> bool:
    """Whether the first column holds dates, times of day, or seconds or finer units since an epoch."""
    if (table.get_token_types(0) == TOKEN_TEXT).all():
        return _TIMESTAMP_PATTERN.match(table.lines.get_line(0)) is not None
    # Map coordinates in millimetres can be as large, but then so is the second column.
    return bool(
        (table.get_column(0) > _MIN_EPOCH_TIME).all() and not (table.get_column(1) > _MIN_EPOCH_TIME / 10).any()
    )


def _infer_columns_after_timestamp(table: NumericTable) -> list[int]:
    """A sensor's log has no conventional order, so accept only three numeric, or three non-integer, columns."""
    columns = [column for column in _find_numeric_columns(table) if column > 0]
    if len(columns) > 3:
        columns = [column for column in columns if (table.get_column(column) % 1 > 0).any()]
    if len(columns) != 3 or columns[2] - columns[0] != 2:
        raise table.lines.make_line_error(
            0, "starts with a timestamp, and has no header to identify the coordinates", _COORDINATE_HEADER_HINT
        )
    return columns


def _select_valid_rows(table: NumericTable, columns: list[int]) -> np.ndarray:
    """Return (rows, columns) values, without non-finite rows and those whose last three values are all zero."""
    values = np.stack([table.get_column(column) for column in columns], axis=1)
    return values[np.isfinite(values).all(axis=1) & values[:, -3:].any(axis=1)]


def _is_grid_candidate(table: NumericTable, columns: list[int]) -> bool:
    """Whether two integer columns identify each row, and are followed by non-integers that are not a normal."""
    if any((table.get_column(column) % 1 != 0).any() for column in columns[:2]):
        return False
    values = _select_valid_rows(table, columns[:5])
    if (
        len(values) < _MIN_INDEXED_ROWS
        or values[:, :2].min() < 0
        or np.count_nonzero((values[:, 2:] % 1).any(axis=0)) < 2
    ):
        return False
    if len(np.unique(values[:, 0] + 1j * values[:, 1])) < len(values):
        return False
    # A height map, x y z with integer x and y, may be followed by a normal or by colours from 0 to 1.
    trailing_values = np.stack([table.get_column(column) for column in columns[3:6]], axis=1)
    is_normal = np.allclose(np.linalg.norm(trailing_values, axis=1), 1, atol=0.01)
    return not (
        trailing_values.shape[1] == 3 and (is_normal or ((trailing_values >= 0) & (trailing_values <= 1)).all())
    )


def _has_grid_indices(table: NumericTable, columns: list[int]) -> bool:
    """Whether the rows end in a colour, or the two integers are nearly linear in the next three columns."""
    if len(columns) >= 8:
        colours = np.stack([table.get_column(column) for column in columns[5:]], axis=1)[:, -3:]
        if np.isin(colours, np.arange(256)).all():
            return True
    values = _select_valid_rows(table, columns[:5])
    values -= values.mean(axis=0)
    fitted = values[:, 2:] @ np.linalg.lstsq(values[:, 2:], values[:, :2])[0]
    return bool((fitted.var(axis=0) >= _MIN_GRID_R_SQUARED * values[:, :2].var(axis=0)).all())


def _find_numeric_columns(table: NumericTable) -> list[int]:
    return [column for column in range(table.column_count) if (table.get_token_types(column) < TOKEN_TEXT).any()]


def _is_index_column(table: NumericTable, column: int) -> bool:
    """Whether the column holds names, or consecutive integers."""
    if (table.get_token_types(column) == TOKEN_TEXT).all():
        return not re.match(rb"\W*\d+[.,]\d", table.lines.get_line(0))  # Not coordinates with their unit attached.
    values = table.get_column(column)
    return len(values) >= _MIN_INDEXED_ROWS and values[0] % 1 == 0 and bool((np.diff(values) == 1).all())


def _is_id_column_candidate(table: NumericTable, column: int) -> bool:
    """Whether the column's values are distinct integers, while the next three columns hold non-integers."""
    values = table.get_column(column)
    if column + 3 >= table.column_count or len(values) < _MIN_INDEXED_ROWS or (values != np.floor(values)).any():
        return False
    fractional = all((table.get_column(column + step) % 1 > 0).any() for step in (1, 2, 3))
    return fractional and len(np.unique(values)) == len(values)
