"""The progress bar of every long stage."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def bar(items: Iterable[Any] | None, stage: str, shown: bool, **settings: Any) -> tqdm:
    """A bar on standard error. A stage with nothing to do shows none."""
    empty = settings.get("total") == 0 or (isinstance(items, list) and not items)
    layout = "{desc:<13}|{bar:24}| {n}/{total} [{elapsed}<{remaining}{postfix}]"
    counted = "total" in settings or isinstance(items, list)
    hidden = empty or not shown
    settings |= {"mininterval": 0.5, "bar_format": layout if counted else None}
    return tqdm(items, stage, disable=hidden, **settings)
