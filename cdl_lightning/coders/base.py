"""What a coder is."""

import copy
from abc import ABC, abstractmethod
from dataclasses import fields, is_dataclass
from typing import Any, Self

from torch import Tensor

from cdl_lightning.base.codes import Codes


class Coder(ABC):
    """Maps ``(signals, atoms, mask)`` to codes, compact or dense.

    Any callable with the arguments of ``__call__`` will do as a coder. Only one that a YAML config
    names must subclass this.
    """

    @abstractmethod
    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes | Tensor:
        """The codes of the signals, as ``Codes`` or as a tensor of shape (rows, n_atoms).

        Args:
            signals: (rows, n_features). The layer passes finite, contiguous rows of the atoms'
                float type, with hidden entries set to zero.
            atoms: (n_atoms, n_features), each of length 1.
            mask: None, or booleans of the signals' shape that are True where observed.
        """

    def check(self, n_features: int, n_atoms: int) -> None:  # noqa: B027
        """Raise ValueError if this coder cannot serve a dictionary of these sizes."""

    def encode_unchecked(self, x: Tensor, weight: Tensor) -> Codes | None:
        """A shortcut on the CPU, which skips the layer's checks and its copy of the atoms.

        Args:
            x: Contiguous rows with no mask, which have not been checked for NaN or infinity.
            weight: The atoms, at any length. The codes are those on its rows at length 1.

        Returns:
            None if the coder has no shortcut, or if a row is not finite.
        """
        return None

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The fields of a dataclass, so that scikit-learn can search over ``coder__alpha``.

        ``deep`` is part of scikit-learn's protocol, and makes no difference here.
        """
        if not is_dataclass(self):
            return {}
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def set_params(self, **settings: object) -> Self:
        """Change these fields in place, with the same checks as for a new coder."""
        current = self.get_params()
        unknown = sorted(settings.keys() - current.keys())
        if unknown:
            raise ValueError(f"{self!r} has no setting {unknown[0]!r}; it has {', '.join(current)}")
        checked = type(self)(**(current | settings))
        vars(self).update(vars(checked))
        return self

    def __sklearn_clone__(self) -> Self:
        """A deep copy, since ``get_params`` cannot rebuild a coder that is no dataclass."""
        return copy.deepcopy(self)


def require_sparsity_fits(sparsity: int, n_features: int, n_atoms: int) -> None:
    """Refuse a sparsity that no set of independent atoms can reach."""
    if sparsity > n_atoms:
        raise ValueError(f"sparsity={sparsity} cannot exceed n_atoms={n_atoms}")
    if sparsity > n_features:
        raise ValueError(f"sparsity={sparsity} cannot exceed n_features={n_features}")


def code_with(coder: Coder, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
    """Call ``coder``, and make its codes compact if they are dense."""
    codes = coder(signals, atoms, mask)
    if isinstance(codes, Codes):
        return codes
    return Codes.from_dense(codes)
