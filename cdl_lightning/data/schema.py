"""What the rows of a data set look like."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schema:
    """Rows are kept flat; ``shape`` is that of one sample as it was given."""

    shape: tuple[int, ...]
    columns: tuple[str, ...] | None = None
    id_column: str | None = None
    image_shape: tuple[int, ...] | None = None
    column_major: bool = False
    """Whether images were flattened column by column, as MATLAB does."""

    @property
    def n_features(self) -> int:
        return math.prod(self.shape)

    def shape_of(self, width: int) -> tuple[int, ...]:
        """The shape in which users' code gets a preprocessed row of ``width`` values."""
        return self.shape if width == self.n_features else (width,)
