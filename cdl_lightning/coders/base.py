"""What a coder is."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from cdl_lightning.codes import Codes


class Coder(Protocol):
    """Maps ``(signals, atoms, mask)`` to codes, compact or dense.

    The layer passes finite, contiguous rows of the atoms' float type, with hidden entries set to
    zero, and unit atoms. ``mask`` is None or a boolean tensor like ``signals``, True where
    observed. A coder may also have ``check(n_features, n_atoms)``, to refuse sizes early.
    """

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes | Tensor: ...


def code_with(coder: Coder, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
    codes = coder(signals, atoms, mask)
    return codes if isinstance(codes, Codes) else Codes.from_dense(codes)
