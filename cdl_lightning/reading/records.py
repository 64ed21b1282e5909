"""Text formats that name their own fields: JSON records, and Weka's ARFF."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any

from cdl_lightning.reading.columns.parsing import from_values
from cdl_lightning.reading.source import Batch, Source, numbered
from cdl_lightning.reading.text import TextFile

_BLOCK_ROWS = 2048
_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*([^\s%].*)", re.IGNORECASE)
# From Java's SimpleDateFormat to strptime: by a whole run of one letter, or else by the letter.
_JAVA = {"yy": "%y", "y": "%Y", "MMMM": "%B", "MMM": "%b", "M": "%m", "d": "%d", "D": "%j"}
_JAVA |= {"EEEE": "%A", "E": "%a", "H": "%H", "h": "%I", "m": "%M", "s": "%S", "S": "%f"}
_JAVA |= {"a": "%p", "z": "%Z", "Z": "%z", "X": "%z"}


class JsonTable(Source):
    """Parsed by ``json``, as pyarrow refuses a key that holds both 13 and "13" or "N/A"."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.title, self.notes = file, str(file.path), file.notes
        first = next((line.strip() for line in file.head if line.strip()), "")
        self.one_document = first in ("[", "{") or first.replace(" ", "").startswith("[{")
        self.names = list({name: None for _, record in self._records() for name in record})
        if not self.names:
            raise ValueError(f"{self.title} has no rows")
        self.headerless = self.names == numbered(len(self.names))

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        records = self._records()
        while block := [record for _, record in islice(records, _BLOCK_ROWS)]:
            yield [from_values([record.get(self.names[c]) for record in block]) for c in columns]

    def place(self, row: int) -> str:
        return next(islice(self._records(), row, None))[0]

    def _records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for place, value in self._values():
            if isinstance(value, list):
                value = dict(zip(numbered(len(value)), value, strict=True))
            if not isinstance(value, dict):
                raise ValueError(f"{self.title}, {place}: {value!r:.40} is no record of columns")
            if len(self.file.head) == 1 and all(isinstance(v, dict) for v in value.values()):
                raise ValueError(
                    f"{self.title} holds columns, not records; in pandas, save it with "
                    'orient="records"'
                )
            yield place, dict(_flat(value))

    def _values(self) -> Iterator[tuple[str, Any]]:
        line = 0
        try:
            if not self.one_document:
                for line, text in enumerate(self.file.lines()):
                    if text.strip():
                        yield f"line {line + 1}", json.loads(text.strip())
                return
            with self.file.open() as file:
                value = json.loads(file.read().removeprefix("\ufeff"))
            if not isinstance(value, list):
                raise ValueError(f"{self.title} is JSON, but not a list of records, so is not read")
            yield from ((f"record {i}", record) for i, record in enumerate(value, 1))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{self.title}, line {line + error.lineno}: this is not JSON ({error.msg}); "
                "write one whole record on each line"
            ) from error


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def read_arff(file: TextFile) -> Source:
    names, kinds, rows, in_data = [], list[str | list[str]](), [], False
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        try:
            if in_data and line[:1] not in "%":
                cells = zip(_arff_row(line, kinds), kinds, strict=True)
                rows.append([_arff_value(cell, kind) for cell, kind in cells])
            elif attribute := _ATTRIBUTE.fullmatch(line):
                names += _tokens(attribute[1])
                kinds.append(_arff_kind(attribute[2]))
            in_data |= line.lower().startswith("@data")
        except (ValueError, IndexError) as error:
            raise ValueError(f"{file.path}, line {number}: this is not ARFF ({error})") from error
    if not rows:
        raise ValueError(f"{file.path} has no rows: it needs @attribute lines, @data and rows")
    columns = [from_values(cells) for cells in zip(*rows, strict=True)]
    for c, kind in enumerate(kinds):
        if isinstance(kind, list):
            columns[c] = columns[c].cast("string").dictionary_encode()
    return Source(str(file.path), names, columns, *file.notes)


def _tokens(text: str, spaces: bool = False) -> list[str]:
    """Up to a comment. With ``spaces``, only commas and tabs separate them."""
    found = re.findall(rf"%.*|({_QUOTED})|([^\s,][^,\t{'' if spaces else ' '}]*)", text)
    return [bare.strip() or re.sub(r"\\(.)", r"\1", q[1:-1]) for q, bare in found if q or bare]


def _arff_kind(text: str) -> str | list[str]:
    """The levels of a nominal attribute, a date's format for strptime, "number" or "text"."""
    if levels := re.match(rf"\{{((?:{_QUOTED}|[^}}])*)\}}", text):
        return _tokens(levels[1], spaces="," in levels[1])
    kind, *pattern = _tokens(text)
    if kind.lower() not in ("numeric", "real", "integer", "string", "date"):
        raise ValueError(f"attributes of the type {kind!r} are not read")
    if not pattern or pattern[0].startswith("yyyy-MM-dd"):
        return "text" if kind.lower() in ("string", "date") else "number"

    def directive(run: re.Match) -> str:
        return run[1] or _JAVA.get(run[0]) or _JAVA.get(run[2], run[0])

    return re.sub(r"'([^']*)'|([a-zA-Z])\2*", directive, " ".join(pattern))


def _arff_row(line: str, kinds: list[Any]) -> list[str]:
    if sparse := re.match(r"\{(.*?)\}\s*(%.*)?$", line):  # It leaves out zeros and first levels.
        cells, pairs = [k[0] if isinstance(k, list) else "0" for k in kinds], _tokens(sparse[1])
        for place, cell in zip(pairs[::2], pairs[1::2], strict=True):
            cells[int(place)] = cell
        return cells
    for spaces in (False, True):
        if len(cells := _tokens(line, spaces)) == len(kinds):
            return cells
    raise ValueError(f"{len(cells)} values for {len(kinds)} attributes")


def _arff_value(cell: str, kind: str | list[str]) -> Any:
    if cell == "?" or kind == "text" or isinstance(kind, list):
        return None if cell == "?" else cell
    return float(cell) if kind == "number" else datetime.strptime(cell, kind).replace(tzinfo=None)
