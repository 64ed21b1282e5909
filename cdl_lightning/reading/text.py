"""A file, packed or not, as text."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

MAX_LINE = 2**24
_HEAD_CHARACTERS = 2**18
# A table is no prose: judged by its letters, "°C" is Big5 and "£1" is Korean. So only one byte is.
_FIRST_THAT_DECODES: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252"],
    "preemptive_behaviour": False,
    "steps": 1,
    "chunk_size": 1,
    "threshold": 100,
}


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not m.is_dir() and "__MACOSX" not in m.filename]
        if len(members) != 1:
            raise ValueError(f"{path} holds {len(members)} files; unpack it and give one")
        return archive.open(members[0])


OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


class TextFile:
    def __init__(self, path: Path, encoding: str | None) -> None:
        import charset_normalizer

        self.path = path
        with self.binary() as file:
            sample = file.read(2**20) + file.readline(MAX_LINE)
        sample += bytes(-len(sample) % 4)  # In UTF-16 a line ends half a character later.
        found = charset_normalizer.from_bytes(sample, **_FIRST_THAT_DECODES).best()
        self.encoding = encoding or (found.encoding if found else "utf-8")
        self.notes = (
            f"{path} is not UTF-8, and was read as windows-1252. If its letters look wrong, "
            "name its encoding with --data.encoding.",
        ) * (self.encoding == "cp1252" and not encoding)
        self.head, size = list[str](), 0
        for line in self.lines():
            self.head.append(line)
            size += len(line)
            if size > _HEAD_CHARACTERS and len(self.head) >= 12:
                break

    def binary(self) -> IO[bytes]:
        opener = OPENERS.get(self.path.suffix.lower())
        return opener(self.path) if opener else self.path.open("rb")

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with self.binary() as raw, io.TextIOWrapper(raw, self.encoding, newline="") as file:
                yield file
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{self.path} is not all {self.encoding} text; save it as UTF-8, or name "
                "its encoding with --data.encoding, such as cp1250 or shift_jis"
            ) from error

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            while line := file.readline(MAX_LINE):
                if len(line) == MAX_LINE or "\0" in line:
                    raise ValueError(
                        f"{self.path} is in a format that is not read (it is binary, or a line is "
                        f"over {MAX_LINE:,} characters); save it as CSV or Parquet"
                    )
                yield line.removeprefix("\ufeff")
