"""A file, packed or not, as text."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zip")
MAX_LINE_LENGTH = 2**24
# The encoding is judged by this many bytes, and the rest of their last line.
_ENCODING_SAMPLE_BYTES = 2**20
# The head of a file has at least this many characters and lines, if the file does.
_HEAD_CHARACTERS = 2**18
_HEAD_LINES = 12


class TextFile:
    """A text file that can be read several times.

    Args:
        path: The file, which may be packed as one of ``PACKED_SUFFIXES``.
        encoding: Its encoding, or None to recognise UTF-8, UTF-16, UTF-32 or Windows-1252.
    """

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.encoding = encoding or self._detect_encoding()

        self.notes: tuple[str, ...] = ()
        """What was assumed in order to read the file, for the run to say."""
        if not encoding and self.encoding == "cp1252":
            self.notes = (
                f"{path} is not UTF-8, and was read as windows-1252. If its letters look wrong, "
                "name its encoding with --data.encoding.",
            )

        self.head = self._read_head()
        """The first lines, by which the format and the header are recognised."""

    def open_binary(self) -> IO[bytes]:
        """Open the file's bytes, unpacking them if need be."""
        match self.path.suffix.lower():
            case ".gz":
                return cast(IO[bytes], gzip.open(self.path))
            case ".bz2":
                return bz2.open(self.path)
            case ".xz":
                return lzma.open(self.path)
            case ".zip":
                return _open_only_member(self.path)
            case _:
                return self.path.open("rb")

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Open the file as text, with its line ends as they are."""
        try:
            with (
                self.open_binary() as binary,
                io.TextIOWrapper(binary, self.encoding, newline="") as file,
            ):
                yield file
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{self.path} is not all {self.encoding} text; save it as UTF-8, or name "
                "its encoding with --data.encoding, such as cp1250 or shift_jis"
            ) from error

    def lines(self) -> Iterator[str]:
        """Yield each line with its line end, and without a byte-order mark."""
        with self.open() as file:
            while line := file.readline(MAX_LINE_LENGTH):
                if len(line) == MAX_LINE_LENGTH or "\0" in line:
                    raise ValueError(
                        f"{self.path} is in a format that is not read (it is binary, or a line is "
                        f"over {MAX_LINE_LENGTH:,} characters); save it as CSV or Parquet"
                    )
                yield line.removeprefix("\ufeff")

    def _detect_encoding(self) -> str:
        """Return the first of the usual encodings that decodes the start of the file."""
        import charset_normalizer

        with self.open_binary() as file:
            sample = file.read(_ENCODING_SAMPLE_BYTES) + file.readline(MAX_LINE_LENGTH)
        # The line's last byte may be in the middle of a UTF-16 or UTF-32 character.
        sample += bytes(-len(sample) % 4)

        # The library judges letters as if they were prose, and would take "°C" for Big5 and "£1"
        # for Korean. These options let it judge only one byte, and accept whatever decodes.
        best_match = charset_normalizer.from_bytes(
            sample,
            cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"],
            preemptive_behaviour=False,
            steps=1,
            chunk_size=1,
            threshold=100,
        ).best()
        if not best_match:
            return "utf-8"  # Reading the file will then fail, with advice.
        return best_match.encoding

    def _read_head(self) -> list[str]:
        head = []
        n_characters = 0
        for line in self.lines():
            head.append(line)
            n_characters += len(line)
            if n_characters > _HEAD_CHARACTERS and len(head) >= _HEAD_LINES:
                break
        return head


def _open_only_member(path: Path) -> IO[bytes]:
    """Open the one file in a zip archive. The metadata that macOS adds does not count."""
    with zipfile.ZipFile(path) as archive:
        members = [
            member
            for member in archive.infolist()
            if not member.is_dir() and "__MACOSX" not in member.filename
        ]
        if len(members) != 1:
            raise ValueError(f"{path} holds {len(members)} files; unpack it and give one")
        return archive.open(members[0])
