"""What a coder is."""

import copy
from abc import ABC, abstractmethod
from dataclasses import fields, is_dataclass
from typing import Any, Self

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

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """A dataclass's settings, so that scikit-learn can search over ``coder__alpha``."""
        if not is_dataclass(self):
            return {}
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **settings: Any) -> Self:
        known = self.get_params()
        if unknown := sorted(settings.keys() - known.keys()):
            raise ValueError(f"{self!r} has no setting {unknown[0]!r}; it has {', '.join(known)}")
        vars(self).update(vars(type(self)(**known | settings)))  # A new one checks the values.
        return self

    def __sklearn_clone__(self) -> Self:
        return copy.deepcopy(self)

    def encode_unchecked(self, x: Tensor, weight: Tensor) -> Codes | None:
        """A shortcut on the CPU: the codes on ``weight``'s unit rows, with no copy of those.

        None means that there is no shortcut, or that a row is not finite.
        """
        return None


def require_sparsity_fits(sparsity: int, n_features: int, n_atoms: int) -> None:
    for name, limit in (("n_atoms", n_atoms), ("n_features", n_features)):
        if sparsity > limit:
            raise ValueError(f"sparsity={sparsity} cannot exceed {name}={limit}")


def code_with(coder: Coder, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
    codes = coder(signals, atoms, mask)
    return codes if isinstance(codes, Codes) else Codes.from_dense(codes)
