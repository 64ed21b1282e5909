"""JSON records as a table: one on each line, or one list of them."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from cdl_lightning.reading.columns.parsing import from_values
from cdl_lightning.reading.layout import default_names
from cdl_lightning.reading.source import Batch, Source
from cdl_lightning.reading.text import TextFile

JsonRecord: TypeAlias = dict[str, object]

_BLOCK_ROWS = 2048


class JsonTable(Source):
    """A table whose columns are all the keys that any record has.

    It is parsed by ``json``, because pyarrow refuses a key that holds both 13 and "13" or "N/A".
    """

    options = frozenset({"encoding"})

    def __init__(self, file: TextFile) -> None:
        self.file = file
        self.title = str(file.path)
        self.notes = file.notes

        first_line = next(filter(None, map(str.strip, file.head)), "")
        starts_list_of_records = first_line.replace(" ", "").startswith("[{")
        self.is_one_document = starts_list_of_records or first_line in ("[", "{")

        self.names = list(dict.fromkeys(name for _, record in self._records() for name in record))
        if not self.names:
            raise ValueError(f"{self.title} has no rows")
        self.headerless = self.names == default_names(len(self.names))

    def batches(self, columns: Sequence[int]) -> Iterator[Batch]:
        names = [self.names[position] for position in columns]
        records = (record for _, record in self._records())
        while block := list(islice(records, _BLOCK_ROWS)):
            yield [from_values([record.get(name) for record in block]) for name in names]

    def locate_row(self, row: int) -> str:
        location, _ = next(islice(self._records(), row, None))
        return location

    def _records(self) -> Iterator[tuple[str, JsonRecord]]:
        """Yield each row's location in the file, and its values by the names of their columns."""
        values = self._list_items() if self.is_one_document else self._line_values()
        is_one_line = len(self.file.head) == 1
        for location, value in values:
            if isinstance(value, list):
                value = dict(zip(default_names(len(value)), value, strict=True))
            if not isinstance(value, dict):
                raise ValueError(f"{self.title}, {location}: {value!r:.40} is no record of columns")
            if is_one_line and all(isinstance(field, dict) for field in value.values()):
                raise ValueError(
                    f"{self.title} holds columns, not records; in pandas, save it with "
                    'orient="records"'
                )
            yield location, dict(_flatten(value))

    def _line_values(self) -> Iterator[tuple[str, object]]:
        """Yield the location and the JSON value of each line that is not blank."""
        for line, text in enumerate(map(str.strip, self.file.lines()), 1):
            if text:
                yield f"line {line}", self._parse(text, first_line=line)

    def _list_items(self) -> Iterator[tuple[str, object]]:
        """Yield the location and the JSON value of each item of a file that is one list."""
        with self.file.open() as file:
            document = self._parse(file.read().removeprefix("\ufeff"), first_line=1)
        if not isinstance(document, list):
            raise ValueError(f"{self.title} is JSON, but not a list of records, so is not read")
        for number, value in enumerate(document, 1):
            yield f"record {number}", value

    def _parse(self, text: str, first_line: int) -> object:
        """Parse JSON that starts on ``first_line`` of the file, so that errors name their line."""
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            line = first_line + error.lineno - 1
            raise ValueError(
                f"{self.title}, line {line}: this is not JSON ({error.msg}); "
                "write one whole record on each line"
            ) from error


def _flatten(record: JsonRecord, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the record's keys and values. Those of nested records get keys such as ``a.b``."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
