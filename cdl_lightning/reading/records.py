"""Text formats that name their own fields: JSON records, and Weka's ARFF."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from cdl_lightning.reading.columns.cells import from_values
from cdl_lightning.reading.source import Batch, Loaded, Source, numbered
from cdl_lightning.reading.text import TextFile

_BLOCK_ROWS = 2048
# liac-arff reads text, sparse rows and any alphabet, which SciPy's reader does not, but no dates.
_DATE = re.compile(r"""^(\s*@attribute\s+(?:'.*?'|".*?"|\S+)\s+)date\b.*""", re.IGNORECASE)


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


def read_arff(file: TextFile) -> Loaded:
    import arff

    lines = (_DATE.sub(r"\1string", line.rstrip()) for line in file.lines())
    try:
        content = arff.load(io.StringIO("\n".join(lines)))
    except arff.ArffException as error:
        raise ValueError(f"{file.path} cannot be read as ARFF: {error}") from error
    names, columns = [], []
    for c, (name, kind) in enumerate(content["attributes"]):
        cells = from_values([row[c] for row in content["data"]])
        names.append(name)
        columns.append(
            cells.cast("string").dictionary_encode() if isinstance(kind, list) else cells
        )
    table = Loaded(str(file.path), names, columns)
    table.notes = file.notes
    return table
