"""Finding columns and keys by name, however they were typed."""

from __future__ import annotations

import difflib
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def is_numbered(names: Sequence[str]) -> bool:
    """Whether these are the names that a table without a header gets."""
    return bool(names) and all(re.fullmatch(r"column_\d+", name) for name in names)


class Names:
    """An exact match wins; otherwise letter case, spaces and underscores do not matter."""

    def __init__(self, path: Path | str, names: Sequence[str], kind: str = "column") -> None:
        self.path, self.names, self.kind = path, list(names), kind
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(names):
            self._places.setdefault(fold(name), []).append(place)

    def get(self, name: str) -> int | None:
        places = self._places.get(fold(name), [])
        places = [place for place in places if self.names[place] == name] or places
        if len(places) > 1:
            raise ValueError(
                f"{self.path} has {len(places)} {self.kind}s named {name!r}; rename one"
            )
        return places[0] if places else None

    def require(self, name: str, purpose: str) -> int:
        place = self.get(name)
        if place is None:
            raise self.absence([name], purpose)
        return place

    def absence(self, absent: Sequence[str], purpose: str) -> ValueError:
        close = difflib.get_close_matches(absent[0], self.names[:2000], n=1)
        hint = f"did you mean {close[0]!r}? " if close else ""
        return ValueError(
            f"{self.path} has no {self.kind} {_listed(absent)} ({purpose}); {hint}it has "
            f"{_listed(self.names)}"
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:20])) + ", ..." * (len(names) > 20)
