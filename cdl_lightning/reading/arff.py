"""Weka's ARFF files, with dense or sparse rows.

They are read as Weka's ``ArffLoader`` reads them. Beyond that, a bare cell may hold spaces, and a
nominal cell may hold a level that was not declared.
"""

import math
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from cdl_lightning.reading.columns.parsing import Cells, from_values
from cdl_lightning.reading.source import LoadedTable
from cdl_lightning.reading.text import TextFile

Value: TypeAlias = "float | str | datetime | list[Row] | None"
"""A cell. That of a relational attribute is a list of inner rows."""

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(
    rf"@attribute\s+(?P<name>{_QUOTED}|[^\s{{]+)\s*(?P<type>[^\s%].*)", re.IGNORECASE
)
_NOMINAL_TYPE = re.compile(rf"\{{(?P<levels>(?:{_QUOTED}|[^}}])*)\}}")
_SPARSE_ROW = re.compile(r"\{(?P<pairs>.*)\}")
_WEIGHT = re.compile(r"\{\s*(?P<weight>[^\s{}'\"]+)\s*\}$")
# A quote opens a text only where a token starts, so that the apostrophe in O'Neil does not.
_QUOTED_OR_COMMENT = re.compile(rf"(?<![^\s,{{])(?P<quoted>{_QUOTED})|%.*")
# Each of these matches a quoted token or a bare token.
_TOKEN = re.compile(rf"({_QUOTED})|([^\s,][^,\t ]*)")
_TOKEN_WITH_SPACES = re.compile(rf"({_QUOTED})|([^\s,][^,\t]*)")
# The escapes of Java's StreamTokenizer, with which Weka reads. Any other stands for its character.
_ESCAPE = re.compile(r"\\(?:(?P<octal>[0-3][0-7]{2}|[0-7]{1,2})|(?P<character>.))")
_CONTROL_CHARACTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))

# A time zone as Java writes it, where strptime needs an offset: GMT+02:00, +02, or a name.
_ZONE_BEFORE_OFFSET = re.compile(r"(GMT|UTC)(?=[-+]\d)")
_OFFSET_IN_HOURS = re.compile(r"(:\d\d(?:\.\d+)? ?[-+]\d\d)$")
_ZONE_HOURS = {
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "BST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "EST": -5,
    "EDT": -4,
    "CST": -6,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
    "JST": 9,
    "AEST": 10,
    "AEDT": 11,
    "NZST": 12,
    "NZDT": 13,
}
_ZONE_NAME = re.compile(rf"(?<![A-Z])({'|'.join(_ZONE_HOURS)})\b")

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
    "z": "%z",
    "Z": "%z",
    "X": "%z",
}


class _Token(NamedTuple):
    text: str
    is_quoted: bool


class Row(NamedTuple):
    values: list[Value]
    weight: float


@dataclass(frozen=True)
class Attribute:
    """A column, as its @attribute line declares it."""

    name: str
    kind: Literal["number", "text", "nominal", "date", "relational"]
    levels: Sequence[str] = ()
    date_format: str = ""
    """A date's format for strptime."""
    inner: Sequence["Attribute"] = ()
    """The columns of a relational attribute's cells."""

    @property
    def omitted_value(self) -> Value:
        """The value of a cell that a sparse row omits, which Weka stores as 0."""
        if self.kind == "number":
            return 0.0
        if self.kind == "date":
            return datetime(1970, 1, 1, tzinfo=UTC if "%z" in self.date_format else None)
        return self.levels[0] if self.levels else None

    def parse(self, token: _Token) -> Value:
        """Return the value of one of this column's cells, or None if it is missing."""
        if token.text == "?" and not token.is_quoted:
            return None
        if self.kind == "number":
            return float(token.text)
        if self.kind == "date":
            return _parse_date(token.text, self.date_format)
        if self.kind == "relational":
            lines = map(_without_comment, token.text.splitlines())
            return [_parse_row(line, self.inner) for line in lines if line]
        return token.text

    def to_cells(self, values: Sequence[object]) -> Cells:
        """Make a column of parsed values. A nominal one gets Arrow's categorical type."""
        cells = from_values(values)
        if self.kind == "nominal":
            return cells.cast("string").dictionary_encode()
        return cells


class ArffTable(LoadedTable):
    """The whole of an ARFF file."""

    options = frozenset({"encoding"})
    may_have_totals = False

    def __init__(self, file: TextFile) -> None:
        attributes, rows = parse_file(file)
        for attribute in attributes:
            if attribute.kind == "relational":
                raise ValueError(
                    f"{file.path} is no table, since its attribute {attribute.name!r} is "
                    "'relational'. Named .arff, it is read as sequences, to classify or cluster"
                )
        self.nominal_columns = [i for i, column in enumerate(attributes) if column.levels]

        notes = file.notes
        if any(row.weight != 1 for row in rows):
            self.weights = np.array([row.weight for row in rows])
            notes += (f"{file.path} gives its rows weights, which only train a classifier.",)

        columns = zip(*(row.values for row in rows), strict=True)
        super().__init__(
            title=str(file.path),
            names=[attribute.name for attribute in attributes],
            columns=list(map(Attribute.to_cells, attributes, columns)),
            notes=notes,
        )


def parse_header(file: TextFile) -> list[Attribute]:
    """The file's attributes. Its rows are not read."""
    with closing(_numbered_lines(file)) as lines:
        return _parse_attributes(lines, file)


def parse_file(file: TextFile) -> tuple[list[Attribute], list[Row]]:
    """The file's attributes and its rows. It must have both."""
    lines = _numbered_lines(file)
    attributes = _parse_attributes(lines, file)
    rows = []
    for line_number, line in lines:
        with _errors_naming(file, line_number):
            rows.append(_parse_row(line, attributes))
    if not rows or not attributes:
        raise ValueError(f"{file.path} has no rows: it needs @attribute lines, @data and rows")
    return attributes, rows


def _numbered_lines(file: TextFile) -> Generator[tuple[int, str], None, None]:
    """The lines that hold more than a comment."""
    for line_number, line in enumerate(map(_without_comment, file.lines()), 1):
        if line:
            yield line_number, line


@contextmanager
def _errors_naming(file: TextFile, line_number: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{file.path}, line {line_number}: this is not ARFF ({error})") from error


def _parse_attributes(lines: Iterator[tuple[int, str]], file: TextFile) -> list[Attribute]:
    """Take the lines up to @data. Those between a relational attribute and @end declare its own."""
    attributes: list[Attribute] = []
    open_relations: list[int] = []
    for line_number, line in lines:
        keyword = line.lower()
        with _errors_naming(file, line_number):
            if keyword.startswith("@attribute"):
                attributes.append(_parse_attribute(line))
                if attributes[-1].kind == "relational":
                    open_relations.append(len(attributes) - 1)
            elif keyword.startswith("@end") and open_relations:
                position = open_relations.pop()
                inner = attributes[position + 1 :]
                attributes[position:] = [replace(attributes[position], inner=inner)]
            elif keyword.startswith("@data"):
                if open_relations:
                    name = attributes[open_relations[-1]].name
                    raise ValueError(f"the relational attribute {name!r} has no @end")
                break
    return attributes


def has_content(line: str) -> bool:
    """Whether a stripped line is neither blank nor a comment."""
    return bool(line) and not line.startswith("%")


def _without_comment(line: str) -> str:
    """Strip a line, which ends at any % outside quotes."""
    if "%" in line:
        line = _QUOTED_OR_COMMENT.sub(lambda match: match["quoted"] or "", line)
    return line.strip()


def _split_tokens(text: str, keep_spaces: bool = False) -> list[_Token]:
    """Split text at commas, tabs and, unless ``keep_spaces``, spaces."""
    pattern = _TOKEN_WITH_SPACES if keep_spaces else _TOKEN
    tokens = []
    for quoted, bare in pattern.findall(text):
        if bare:
            tokens.append(_Token(bare.strip(), is_quoted=False))
        else:
            tokens.append(_Token(_ESCAPE.sub(_unescape, quoted[1:-1]), is_quoted=True))
    return tokens


def _split_words(text: str, keep_spaces: bool = False) -> list[str]:
    return [token.text for token in _split_tokens(text, keep_spaces)]


def _unescape(escape: re.Match[str]) -> str:
    if escape["octal"]:
        return chr(int(escape["octal"], 8))
    return _CONTROL_CHARACTERS.get(escape["character"], escape["character"])


def _parse_attribute(line: str) -> Attribute:
    """Parse an @attribute line. Weka passes over a range such as [1,10]."""
    declaration = _ATTRIBUTE.fullmatch(line)
    if not declaration:
        raise ValueError("an attribute needs a name and a type")
    name = ",".join(_split_words(declaration["name"]))
    type_text = declaration["type"]
    nominal = _NOMINAL_TYPE.match(type_text)
    if nominal:
        levels = _split_words(nominal["levels"], keep_spaces="," in nominal["levels"])
        return Attribute(name, "nominal", levels=levels)

    type_name, *other_words = _split_words(type_text)
    match type_name.lower().partition("[")[0]:
        case "numeric" | "real" | "integer":
            return Attribute(name, "number")
        case "string":
            return Attribute(name, "text")
        case "date":
            return _date_attribute(name, java_format=" ".join(other_words))
        case "relational":
            return Attribute(name, "relational")
    raise ValueError(f"attributes of the type {type_name!r} are not read")


def _date_attribute(name: str, java_format: str) -> Attribute:
    """Dates in ISO's format with no time zone stay text, and are recognised as a CSV's are."""
    date_format = _strptime_format(java_format)
    is_iso = not java_format or java_format.startswith("yyyy-MM-dd")
    if is_iso and "%z" not in date_format:
        return Attribute(name, "text")
    return Attribute(name, "date", date_format=date_format)


def _parse_date(text: str, date_format: str) -> datetime:
    """Parse a date. One with a time zone is an instant, as in Weka, and is returned in UTC."""
    if "%z" not in date_format:
        return datetime.strptime(text, date_format)
    text = _ZONE_BEFORE_OFFSET.sub("", text)
    text = _ZONE_NAME.sub(lambda name: f"{_ZONE_HOURS[name[0]]:+03}00", text)
    text = _OFFSET_IN_HOURS.sub(r"\g<1>00", text)
    return datetime.strptime(text, date_format).astimezone(UTC)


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


def _parse_row(line: str, attributes: Sequence[Attribute]) -> Row:
    """Parse a dense or sparse row, which may end in a weight such as {5}."""
    weight = 1.0
    written_weight = _WEIGHT.search(line) if line.endswith("}") else None
    if written_weight and written_weight.start() > 0:
        weight = float(written_weight["weight"])
        if not 0 <= weight < math.inf:
            raise ValueError(f"a row's weight must be finite and at least 0, got {weight:g}")
        line = line[: written_weight.start()].rstrip(", \t")

    sparse_row = _SPARSE_ROW.fullmatch(line)
    if sparse_row:
        return Row(_sparse_values(sparse_row["pairs"], attributes), weight)
    return Row(_dense_values(line, attributes), weight)


def _sparse_values(pairs: str, attributes: Sequence[Attribute]) -> list[Value]:
    """Expand "position value" pairs into one value for each attribute."""
    values = [attribute.omitted_value for attribute in attributes]
    tokens = _split_tokens(pairs)
    if len(tokens) % 2:
        raise ValueError("a sparse row needs a value after each index")
    for index, token in zip(tokens[::2], tokens[1::2], strict=True):
        position = int(index.text)
        if not 0 <= position < len(attributes):
            raise ValueError(f"the index {position} is none of the {len(attributes)} attributes")
        values[position] = attributes[position].parse(token)
    return values


def _dense_values(line: str, attributes: Sequence[Attribute]) -> list[Value]:
    """Split a row. If that gives the wrong number of cells, its bare cells may hold spaces."""
    tokens = _split_tokens(line)
    if len(tokens) != len(attributes):
        tokens = _split_tokens(line, keep_spaces=True)
    if len(tokens) != len(attributes):
        raise ValueError(f"{len(tokens)} values for {len(attributes)} attributes")
    return list(map(Attribute.parse, attributes, tokens))
