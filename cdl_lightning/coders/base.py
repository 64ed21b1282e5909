"""What a coder is."""

from __future__ import annotations

from abc import ABC, abstractmethod

from torch import Tensor

from cdl_lightning.base.codes import Codes


class Coder(ABC):
    """Maps ``(signals, atoms, mask)`` to codes, compact or dense.

    The layer passes finite, contiguous rows of the atoms' float type, with hidden entries set to
    zero, and unit atoms. ``mask`` is None or a boolean tensor like ``signals``, True where
    observed. Any such callable will do; only one that a YAML config names must subclass this.
    """

    @abstractmethod
    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes | Tensor: ...

    def check(self, n_features: int, n_atoms: int) -> None:  # noqa: B027
        """Raise ValueError for sizes that this coder cannot serve."""


def code_with(coder: Coder, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
    codes = coder(signals, atoms, mask)
    return codes if isinstance(codes, Codes) else Codes.from_dense(codes)
