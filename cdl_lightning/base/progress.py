"""The progress bar of every long stage."""

from collections.abc import Iterable

from tqdm import tqdm

_FORMAT_WITH_TOTAL = "{desc:<13}|{bar:24}| {n}/{total} [{elapsed}<{remaining}{postfix}]"
_SECONDS_BETWEEN_UPDATES = 0.5


def bar(items: Iterable[object] | None, stage: str, is_shown: bool, **settings: object) -> tqdm:
    """A bar on standard error. A stage with nothing to do shows none.

    Args:
        items: What the bar iterates over, or None if the caller updates it.
        stage: The title.
        is_shown: Whether to show the bar at all.
        settings: Further arguments of ``tqdm``, such as ``total``.
    """
    has_total = "total" in settings or isinstance(items, list)
    is_empty = settings.get("total") == 0 or (isinstance(items, list) and not items)
    return tqdm(
        items,
        desc=stage,
        disable=is_empty or not is_shown,
        mininterval=_SECONDS_BETWEEN_UPDATES,
        bar_format=_FORMAT_WITH_TOTAL if has_total else None,
        **settings,
    )
