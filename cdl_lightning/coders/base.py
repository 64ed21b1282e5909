"""What a coder is."""

import copy
from abc import ABC, abstractmethod
from dataclasses import fields, is_dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from cdl_lightning.base.codes import Codes


class Coder(ABC):
    """Maps ``(signals, atoms, mask)`` to codes, compact or dense.

    Any callable with the arguments of ``__call__`` will do as a coder. Only one that a YAML config
    names must subclass this.

    >>> import torch
    >>> import cdl_lightning as cdl
    >>> class Strongest(cdl.Coder):
    ...     def __call__(self, signals, atoms, mask):
    ...         correlations = signals @ atoms.T
    ...         sizes = correlations.abs()
    ...         return correlations * (sizes == sizes.amax(1, keepdim=True))
    >>> cdl.sparse_encode([[1.0, 3.0]], torch.eye(2), Strongest())
    array([[0., 3.]])
    """

    needs_unit_atoms: ClassVar[bool] = True
    """If so, ``sparse_encode`` scales a user's atoms to length 1 for it, and its codes back."""
    takes_groups: ClassVar[bool] = False
    """If so, an input with three or more axes reaches it as (groups, signals, n_features). It
    still returns one code for each row, (groups * signals, n_atoms)."""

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
        """Raise ValueError if this coder cannot serve ``n_atoms`` atoms of ``n_features``."""

    def penalties(self, codes: Codes) -> Tensor | None:
        """What each row of ``codes`` adds to the objective ``||x - z D||^2 / 2``, or None."""
        return None

    def for_atoms(self, atom_indices: Tensor, n_atoms: int) -> "Coder":
        """The coder for only some of the atoms, such as those of one class.

        Args:
            atom_indices: The numbers of those atoms.
            n_atoms: The number of atoms in the whole dictionary.
        """
        return self

    def encode_unchecked(self, x: Tensor, weight: Tensor) -> Codes | None:
        """A shortcut on the CPU, which skips the layer's checks and its copy of the atoms.

        :meta private:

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
        """Change the fields in ``settings`` in place, with the same checks as for a new coder."""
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
    sizes = {"n_atoms": n_atoms, "n_features": n_features}
    exceeded = [f"{name}={size}" for name, size in sizes.items() if sparsity > size]
    if exceeded:
        raise ValueError(f"sparsity={sparsity} cannot exceed {' or '.join(exceeded)}")


def code_with(coder: Coder, signals: Tensor, atoms: Tensor, mask: Tensor | None) -> Codes:
    """Call ``coder``, and make its codes compact if they are dense."""
    return Codes.of(coder(signals, atoms, mask))


def coder_for_atoms(coder: Coder, atom_indices: Tensor, n_atoms: int) -> Coder:
    """``coder.for_atoms``; a plain function serves any atoms as it is."""
    return coder.for_atoms(atom_indices, n_atoms) if isinstance(coder, Coder) else coder


def penalties_of(coder: Coder, codes: Codes) -> Tensor | None:
    """``coder.penalties``; a plain function has none."""
    return coder.penalties(codes) if isinstance(coder, Coder) else None
