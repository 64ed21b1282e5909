"""Keeping what an object has cached out of its pickles and copies."""

from functools import cached_property


class PicklesWithoutCaches:
    """Pickles and copies leave out each ``cached_property``, which is computed again on use."""

    def __getstate__(self) -> dict[str, object]:
        return {
            name: value
            for name, value in vars(self).items()
            if not isinstance(getattr(type(self), name, None), cached_property)
        }
