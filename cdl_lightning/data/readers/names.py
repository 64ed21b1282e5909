"""Finding columns and keys by name, however they were typed."""

from __future__ import annotations

import difflib
import unicodedata
from collections.abc import Sequence
from pathlib import Path


def fold(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


class Names:
    """An exact match wins; otherwise letter case, spaces and underscores do not matter."""

    def __init__(self, path: Path, names: Sequence[str], kind: str = "column") -> None:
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
            close = difflib.get_close_matches(name, self.names[:2000], n=1)
            shown = ", ".join(map(repr, self.names[:20])) + (
                ", ..." if len(self.names) > 20 else ""
            )
            hint = f"did you mean {close[0]!r}? " if close else ""
            raise ValueError(
                f"{self.path} has no {self.kind} {name!r} ({purpose}); {hint}it has {shown}"
            )
        return place
