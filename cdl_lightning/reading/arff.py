"""Weka's ARFF files, with dense or sparse rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from cdl_lightning.reading.columns.parsing import Cells, from_values
from cdl_lightning.reading.source import LoadedTable
from cdl_lightning.reading.text import TextFile

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(
    rf"@attribute\s+(?P<name>{_QUOTED}|[^\s{{]+)\s*(?P<type>[^\s%].*)", re.IGNORECASE
)
_NOMINAL_TYPE = re.compile(rf"\{{(?P<levels>(?:{_QUOTED}|[^}}])*)\}}")
_SPARSE_ROW = re.compile(r"\{(?P<pairs>.*?)\}\s*(%.*)?$")
# Each of these matches a comment, a quoted token or a bare token.
_TOKEN = re.compile(rf"%.*|({_QUOTED})|([^\s,][^,\t ]*)")
_TOKEN_WITH_SPACES = re.compile(rf"%.*|({_QUOTED})|([^\s,][^,\t]*)")

# strptime's directives for the letters of Java's SimpleDateFormat. A run of one letter that is
# not listed means what the single letter does.
_JAVA_TO_STRPTIME = {
    "yy": "%y",
    "y": "%Y",
    "MMMM": "%B",
    "MMM": "%b",
    "M": "%m",
    "d": "%d",
    "D": "%j",
    "EEEE": "%A",
    "E": "%a",
    "H": "%H",
    "h": "%I",
    "m": "%M",
    "s": "%S",
    "S": "%f",
    "a": "%p",
    "z": "%Z",
    "Z": "%z",
    "X": "%z",
}


@dataclass(frozen=True)
class _Attribute:
    """A column, as its @attribute line declares it."""

    name: str
    kind: Literal["number", "text", "nominal", "date"]
    levels: Sequence[str] = ()
    date_format: str = ""
    """A date's format for strptime."""

    def parse(self, cell: str) -> float | str | datetime | None:
        """Return the value of one of this column's cells, or None if it is missing."""
        if cell == "?":
            return None
        if self.kind == "number":
            return float(cell)
        if self.kind == "date":
            return datetime.strptime(cell, self.date_format).replace(tzinfo=None)
        return cell

    def to_cells(self, values: Sequence[object]) -> Cells:
        """Make a column of parsed values. A nominal one gets Arrow's categorical type."""
        cells = from_values(values)
        if self.kind == "nominal":
            return cells.cast("string").dictionary_encode()
        return cells


def read_arff(file: TextFile) -> LoadedTable:
    """Read the whole of an ARFF ``file``."""
    attributes: list[_Attribute] = []
    rows = []
    is_in_data = False
    for line_number, line in enumerate(map(str.strip, file.lines()), 1):
        try:
            if not is_in_data:
                declaration = _ATTRIBUTE.fullmatch(line)
                if declaration:
                    attributes.append(_parse_attribute(declaration["name"], declaration["type"]))
                is_in_data = line.lower().startswith("@data")
            elif has_content(line):
                rows.append(_parse_row(line, attributes))
        except (ValueError, IndexError) as error:
            message = f"{file.path}, line {line_number}: this is not ARFF ({error})"
            raise ValueError(message) from error
    if not rows:
        raise ValueError(f"{file.path} has no rows: it needs @attribute lines, @data and rows")

    values_by_column = zip(attributes, zip(*rows, strict=True), strict=True)
    return LoadedTable(
        title=str(file.path),
        names=[attribute.name for attribute in attributes],
        columns=[attribute.to_cells(values) for attribute, values in values_by_column],
        notes=file.notes,
    )


def has_content(line: str) -> bool:
    """Whether a stripped line is neither blank nor a comment."""
    return bool(line) and not line.startswith("%")


def _split_tokens(text: str, keep_spaces: bool = False) -> list[str]:
    """Split text at commas, tabs and, unless ``keep_spaces``, spaces. A comment ends it."""
    pattern = _TOKEN_WITH_SPACES if keep_spaces else _TOKEN
    tokens = []
    for quoted, bare in pattern.findall(text):
        if bare:
            tokens.append(bare.strip())
        elif quoted:
            tokens.append(re.sub(r"\\(.)", r"\1", quoted[1:-1]))  # Backslashes escape characters.
    return tokens


def _parse_attribute(name_text: str, type_text: str) -> _Attribute:
    """Parse the two parts of an @attribute line."""
    name = ",".join(_split_tokens(name_text))
    nominal = _NOMINAL_TYPE.match(type_text)
    if nominal:
        levels = _split_tokens(nominal["levels"], keep_spaces="," in nominal["levels"])
        return _Attribute(name, "nominal", levels=levels)

    type_name, *java_format = _split_tokens(type_text)
    if type_name.lower() not in ("numeric", "real", "integer", "string", "date"):
        raise ValueError(f"attributes of the type {type_name!r} are not read")
    if java_format and not java_format[0].startswith("yyyy-MM-dd"):
        return _Attribute(name, "date", date_format=_strptime_format(" ".join(java_format)))

    # Dates in ISO's format stay text, and are recognised as a CSV's are.
    if type_name.lower() in ("string", "date"):
        return _Attribute(name, "text")
    return _Attribute(name, "number")


def _strptime_format(java_format: str) -> str:
    """Translate a format of Java's SimpleDateFormat, in which quotes enclose literal text."""

    def translate(piece: re.Match[str]) -> str:
        if piece["literal"]:
            return piece["literal"]
        run = piece[0]
        if run in _JAVA_TO_STRPTIME:
            return _JAVA_TO_STRPTIME[run]
        return _JAVA_TO_STRPTIME.get(piece["letter"], run)

    return re.sub(r"'(?P<literal>[^']*)'|(?P<letter>[a-zA-Z])(?P=letter)*", translate, java_format)


def _parse_row(line: str, attributes: list[_Attribute]) -> list[float | str | datetime | None]:
    """Parse a dense or sparse row into one value for each attribute."""
    sparse_row = _SPARSE_ROW.match(line)
    if sparse_row:
        cells = _sparse_cells(sparse_row["pairs"], attributes)
    else:
        cells = _dense_cells(line, len(attributes))
    return [attribute.parse(cell) for attribute, cell in zip(attributes, cells, strict=True)]


def _sparse_cells(pairs: str, attributes: list[_Attribute]) -> list[str]:
    """Expand "position value" pairs. A cell that they omit is 0, or a nominal's first level."""
    cells = [column.levels[0] if column.kind == "nominal" else "0" for column in attributes]
    tokens = _split_tokens(pairs)
    for position, cell in zip(tokens[::2], tokens[1::2], strict=True):
        cells[int(position)] = cell
    return cells


def _dense_cells(line: str, n_attributes: int) -> list[str]:
    """Split a row. If that gives the wrong number of cells, its bare cells may hold spaces."""
    cells = _split_tokens(line)
    if len(cells) != n_attributes:
        cells = _split_tokens(line, keep_spaces=True)
    if len(cells) != n_attributes:
        raise ValueError(f"{len(cells)} values for {n_attributes} attributes")
    return cells
