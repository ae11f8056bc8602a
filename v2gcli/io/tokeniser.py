"""A compiled tokeniser that splits text into numeric fields without the GIL, and reports errors by line number.

A number of up to 15 significant digits and ordinary magnitude equals what `float` gives; others are within a few ULPs.
"""

import re
from dataclasses import dataclass, replace

import numpy as np

from v2gcli.errors import InputError
from v2gcli.geometry.jit import jit_helper, jit_in_place, jit_inline
from v2gcli.io.errors import quote_excerpt

# Token types. The first three are numbers: with no decimal mark, with a point and with a comma.
TOKEN_INTEGER, TOKEN_DECIMAL_POINT, TOKEN_DECIMAL_COMMA, TOKEN_TEXT, TOKEN_EMPTY = range(5)
WHITESPACE = 32  # As a separator: any run of spaces and tabs.

_LF, _CR, _QUOTE, _HASH, _PLUS, _COMMA, _MINUS, _DOT, _SLASH, _ZERO, _A, _D, _E, _N = b'\n\r"#+,-./0aden'
_LOWERCASE_BIT = 0x20
# Typed constants for use as arguments: numba compiles a specialisation for each literal.
_WHITESPACE_DELIMITER, _LINE_DELIMITER, _QUOTE_DELIMITER = np.array([WHITESPACE, _LF, _QUOTE], np.int64)
_POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])
_MAX_MANTISSA = 10**17


@jit_inline
def _get_byte(text: np.ndarray, position: int) -> int:
    """Return the byte at `position`, or a line feed past the end."""
    return text[np.uint64(position)] if position < len(text) else _LF


@jit_inline
def _is_line_end(byte: int) -> bool:
    return (byte == _LF) | (byte == _CR)


@jit_inline
def _is_digit(byte: int) -> bool:
    return (byte >= _ZERO) & (byte <= _ZERO + 9)


@jit_inline
def _is_whitespace(byte: int, separator: int) -> bool:
    return (
        (byte > 0) & (byte <= WHITESPACE) & (not _is_line_end(byte)) & ((separator == WHITESPACE) | (byte != separator))
    )


@jit_helper
def _skip_whitespace(text: np.ndarray, position: int, separator: int) -> int:
    while _is_whitespace(_get_byte(text, position), separator):
        position += 1
    return position


@jit_helper
def _find_field_end(text: np.ndarray, position: int, separator: int) -> int:
    while True:
        byte = _get_byte(text, position)
        if _is_line_end(byte) or byte == separator or (separator == WHITESPACE and 0 < byte < WHITESPACE):
            return position
        position += 1


@jit_helper
def _parse_exponent(text: np.ndarray, start: int) -> tuple[int, int]:
    """Return the exponent whose letter is at `start`, and its end; (0, start) if no digits follow."""
    sign = _get_byte(text, start + 1)
    position = start + 1 + ((sign == _MINUS) | (sign == _PLUS))
    if not _is_digit(_get_byte(text, position)):
        return 0, start
    power = 0
    while _is_digit(_get_byte(text, position)):
        power = min(power * 10 + _get_byte(text, position) - _ZERO, 9999)
        position += 1
    return (-power if sign == _MINUS else power), position


@jit_helper
def _scale_mantissa(mantissa: int, power: int) -> float:
    if power >= 0:
        return mantissa * _POWERS_OF_TEN[min(power, 308)] * _POWERS_OF_TEN[min(max(power - 308, 0), 308)]
    return mantissa / _POWERS_OF_TEN[-power] if power >= -308 else 0.0


@jit_helper
def _is_nan(text: np.ndarray, position: int) -> bool:
    first, second, third = _get_byte(text, position), _get_byte(text, position + 1), _get_byte(text, position + 2)
    return (first | _LOWERCASE_BIT == _N) & (second | _LOWERCASE_BIT == _A) & (third | _LOWERCASE_BIT == _N)


@jit_inline
def _parse_number(text: np.ndarray, position: int, decimal_comma: bool) -> tuple[float, int, int]:
    """Return the value, token type and end of the number at `position`."""
    sign = _get_byte(text, position)
    position += (sign == _MINUS) | (sign == _PLUS)
    mantissa, power, digits, token_type = np.int64(0), np.int64(0), 0, TOKEN_INTEGER
    while True:
        byte = _get_byte(text, position)
        if _is_digit(byte):
            digits += 1
            power -= token_type != TOKEN_INTEGER
            if mantissa < _MAX_MANTISSA:
                mantissa = mantissa * 10 + byte - _ZERO
            else:
                power += 1
        elif token_type == TOKEN_INTEGER and (byte == _DOT or (decimal_comma and byte == _COMMA)):
            token_type = TOKEN_DECIMAL_POINT if byte == _DOT else TOKEN_DECIMAL_COMMA
        else:
            break
        position += 1
    if digits == 0:
        return (
            (np.nan, TOKEN_INTEGER, position + 3)
            if token_type == TOKEN_INTEGER and _is_nan(text, position)
            else (np.nan, TOKEN_TEXT, position)
        )
    if byte | _LOWERCASE_BIT == _E or byte | _LOWERCASE_BIT == _D:
        exponent, position = _parse_exponent(text, position)
        power += exponent
    value = _scale_mantissa(mantissa, power)
    return (-value if sign == _MINUS else value), token_type, position


@jit_helper
def _parse_quoted_field(text: np.ndarray, start: int, separator: int) -> tuple[float, int, int]:
    first = _skip_whitespace(text, start + 1, _WHITESPACE_DELIMITER)
    value, token_type, position = _parse_number(text, first, np.bool_(True))
    if _get_byte(text, _skip_whitespace(text, position, _WHITESPACE_DELIMITER)) != _QUOTE:
        value, token_type = np.nan, TOKEN_TEXT
    position = _find_field_end(text, position, _QUOTE_DELIMITER)
    while _get_byte(text, position) == _QUOTE and _get_byte(text, position + 1) == _QUOTE:
        position = _find_field_end(text, position + 2, _QUOTE_DELIMITER)
    end = _find_field_end(text, position, separator)
    if _skip_whitespace(text, position + 1, separator) < end:
        return np.nan, TOKEN_TEXT, end
    return value, (TOKEN_EMPTY if position == first else token_type), end


@jit_helper
def _consume_field_remainder(
    text: np.ndarray, position: int, separator: int, ignore_after_slash: bool
) -> tuple[bool, int]:
    """Return whether the number that ends at `position` is the entire field, and the field's end."""
    if ignore_after_slash and _get_byte(text, position) == _SLASH:
        return True, _find_field_end(text, position, separator)
    if separator != WHITESPACE:
        position = _skip_whitespace(text, position, separator)
    preceding = _get_byte(text, position - (position > 0))
    if (
        _get_byte(text, position) == _HASH and preceding != _DOT and preceding != separator
    ):  # Not 1.#QNAN, nor a hexadecimal colour.
        return True, _find_field_end(text, position, _LINE_DELIMITER)
    end = _find_field_end(text, position, separator)
    return end == position, end


def tokenise_fields(
    text: np.ndarray, separator: int, ignore_after_slash: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Split every line that is neither blank nor a # comment into fields.

    Args:
        text: (bytes,) uint8.
        separator: the byte between fields, or WHITESPACE.
        ignore_after_slash: read `7/2/3` as 7.

    Returns:
        Each field's value (NaN unless it is a number) and token type, (fields,); the index of each line's first
        field, (lines + 1,); and each line's byte offset, (lines,).
    """
    max_lines = 1 + np.count_nonzero(text == _LF) + np.count_nonzero(text == _CR)
    max_fields = (
        1 + np.count_nonzero(text <= WHITESPACE) + (separator > WHITESPACE and np.count_nonzero(text == separator))
    )
    values, token_types = np.empty(max_fields, np.float64), np.empty(max_fields, np.uint8)
    starts, offsets = np.zeros(max_lines + 1, np.int64), np.empty(max_lines, np.int64)
    line_count = _fill_token_arrays(text, separator, ignore_after_slash, values, token_types, starts, offsets)
    return (
        values[: starts[line_count]],
        token_types[: starts[line_count]],
        starts[: line_count + 1],
        offsets[:line_count],
    )


@jit_in_place
def _fill_token_arrays(
    text: np.ndarray,
    separator: int,
    ignore_after_slash: bool,
    values: np.ndarray,
    token_types: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
) -> np.int64:
    """Fill the arrays that `tokenise_fields` returns, and return the line count."""
    field_count = line_count = position = np.int64(0)
    while position < len(text):
        offsets[line_count] = position = _skip_whitespace(text, position, separator)
        while True:
            position = _skip_whitespace(text, position, separator)
            byte = _get_byte(text, position)
            if separator == WHITESPACE or field_count == starts[line_count]:
                if byte == _HASH:
                    position = _find_field_end(text, position, _LINE_DELIMITER)
                if byte == _HASH or _is_line_end(byte):
                    break
            if byte == _QUOTE:
                value, token_type, position = _parse_quoted_field(text, position, separator)
            elif byte == separator or _is_line_end(byte):
                value, token_type = np.nan, TOKEN_EMPTY
            else:
                value, token_type, position = _parse_number(text, position, separator != _COMMA)
                byte = _get_byte(text, position)
                if byte != separator and not _is_line_end(byte):
                    is_entire_field, position = _consume_field_remainder(text, position, separator, ignore_after_slash)
                    if not is_entire_field or token_type == TOKEN_TEXT:
                        value, token_type = np.nan, TOKEN_TEXT
            values[field_count], token_types[field_count] = value, token_type
            field_count += 1
            if _is_line_end(_get_byte(text, position)):
                break
            position += 1
        position += 1
        if field_count > starts[line_count]:
            line_count += 1
            starts[line_count] = field_count
    return line_count


_LINE_PATTERN = re.compile(rb"[^\r\n]*")
_NON_FINITE_PATTERN = re.compile(rb"(?i)\b(inf(inity)?\b|nan\(\w+\)|1\.#(qnan|snan|ind|inf)0*\b)")


def normalise_nan_tokens(text: bytes) -> bytes:
    """Replace with `nan`, at equal length, `inf` and Windows' spellings such as `1.#QNAN` and `nan(ind)`."""
    if not any(substring in text for substring in (b"inf", b"Inf", b"INF", b".#", b"nan(")):
        return text
    return _NON_FINITE_PATTERN.sub(lambda word: b"nan".ljust(len(word[0])), text)


@dataclass(frozen=True)
class TokenisedLines:
    """A selection of a text's lines, split into fields.

    Attributes:
        text: the whole text.
        values: (fields,) float64 for the whole text; NaN where a field is not a number.
        token_types: (fields,) one of the TOKEN_ constants each.
        starts: (lines,) the index of each line's first field.
        field_counts: (lines,).
        offsets: (lines,) each line's byte offset in `text`.
    """

    text: bytes
    values: np.ndarray
    token_types: np.ndarray
    starts: np.ndarray
    field_counts: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: slice | np.ndarray) -> "TokenisedLines":
        return replace(
            self,
            starts=self.starts[selection],
            field_counts=self.field_counts[selection],
            offsets=self.offsets[selection],
        )

    def get_line(self, line_index: int) -> bytes:
        return next(_LINE_PATTERN.finditer(self.text, self.offsets[line_index]))[0]

    def get_lowercase_bytes(self, byte_index: int) -> np.ndarray:
        """Return each line's byte at `byte_index` in lower case, (lines,); a space for whitespace or past the end."""
        positions = self.offsets + byte_index
        characters = np.frombuffer(self.text, np.uint8).take(positions, mode="clip")
        return np.where((characters <= WHITESPACE) | (positions >= len(self.text)), WHITESPACE, characters | 0x20)

    def make_line_error(
        self, line_index: int, cause: str, remedy: str = "fix that line or export the file again"
    ) -> InputError:
        preceding = self.text[: self.offsets[line_index]]
        number = 1 + preceding.count(b"\n") + preceding.count(b"\r") - preceding.count(b"\r\n")
        return InputError(f"line {number:,} ({quote_excerpt(self.get_line(line_index))}) {cause}; {remedy}")

    def make_extra_line_error(self, line_index: int, item_name: str) -> InputError:
        return self.make_line_error(
            line_index, f"comes after the last {item_name} that the header declares", "fix the header's counts"
        )

    def check_lines(self, valid_mask: np.ndarray, cause: str) -> None:
        """Raise InputError for the first line where `valid_mask`, (lines,) or (lines, columns), is false."""
        if not valid_mask.all():
            raise self.make_line_error(int(np.nonzero(~valid_mask)[0][0]), cause)

    def read_columns(self, columns: list[int], column_offset: int | np.ndarray = 0) -> np.ndarray:
        """Return (lines, columns) numbers, with `columns` relative to `column_offset`. A literal NaN is accepted."""
        self.check_lines(self.field_counts > column_offset + max(columns), "has too few values")
        cells = (self.starts + column_offset + np.array(columns)[:, None]).T
        numbers = np.ascontiguousarray(self.values.take(cells))
        if np.isnan(numbers).any():
            self.check_lines(
                self.token_types[cells] < TOKEN_TEXT, "has a value that is missing or not a plain number like -1234.5"
            )
        return numbers

    def read_list_lengths(self, column: int | np.ndarray) -> np.ndarray:
        """Return the (lines,) list lengths stored at `column`, which may differ between lines."""
        self.check_lines(self.field_counts > column, "has too few values")
        counts = self.values[self.starts + column]
        self.check_lines((counts >= 0) & (counts == np.floor(counts)), "does not give a count where one belongs")
        self.check_lines(counts < self.field_counts - column, "has fewer values than it declares")
        return counts.astype(np.int64)

    def read_index_lists(self, column: int | np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return (sum of sizes,) integers: from each line, the `sizes[line]` values that start at `column`."""
        ends = np.cumsum(sizes)
        cells = np.repeat(self.starts + column - (ends - sizes), sizes)
        cells += np.arange(len(cells))
        numbers = self.values.take(cells)
        is_integer = (np.abs(numbers) < 2**53) & (numbers == np.floor(numbers))
        if not is_integer.all():
            raise self.make_line_error(
                int(np.searchsorted(ends, np.argmin(is_integer), "right")), "has an index that is not an integer"
            )
        return numbers.astype(np.int64)


def tokenise_lines(
    text: bytes, start: int = 0, separator: int = WHITESPACE, ignore_after_slash: bool = False
) -> TokenisedLines:
    """Tokenise `text` from byte `start` on, without blank lines and # comments."""
    values, token_types, starts, offsets = tokenise_fields(
        np.frombuffer(text, np.uint8)[start:], separator, ignore_after_slash
    )
    return TokenisedLines(text, values, token_types, starts[:-1], np.diff(starts), offsets + start)
