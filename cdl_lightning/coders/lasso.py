"""The two l1 coders. Both follow the lasso's exact path, in a compiled kernel on the CPU."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cdl_lightning.base import checks
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.tensors import as_tensor, untraced
from cdl_lightning.coders.base import Coder
from cdl_lightning.coders.gradient import with_gradient

# By default a support may change this many times for each atom that it can hold, and some more.
_CHANGES_PER_SLOT = 20
_EXTRA_CHANGES = 100
# Basis pursuit takes a code for exact if the residual's norm is at most this share of the row's.
_EXACT_CODE_ERROR = 1e-3
# A weight of 0 counts as this share of the least other, since each atom is divided by its own.
_ZERO_WEIGHT = 1e-7
# Beyond this ratio between the longest and the shortest divided atom, float32 is too coarse.
_MOST_FLOAT32_SPREAD = 100


class _Penalty(NamedTuple):
    """``Lasso`` describes the fields."""

    alpha: float
    non_negative: bool = False
    l2: float = 0.0
    weights: Sequence[float] | None = None


class ConvergenceWarning(UserWarning):
    """A solver stopped before it reached the optimum.

    ``Lasso`` and ``GroupLasso`` warn if they reach ``max_iter``. ``BasisPursuit`` also warns if the
    atoms do not span a row.

    >>> import warnings
    >>> import cdl_lightning as cdl
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     codes = cdl.sparse_encode([[1.0, 1.0]], [[1.0, 0.0]], cdl.BasisPursuit())
    >>> cdl.ConvergenceWarning in [warning.category for warning in caught]
    True
    """


@dataclass
class Lasso(Coder):
    """Minimises ``||x - z D||^2 / 2 + alpha * sum(weights * |z|) + l2 * ||z||^2 / 2``, exactly.

    It follows the solution's path by homotopy (LARS). Choose it when codes should change smoothly
    with the input, or be non-negative.

    >>> import numpy as np
    >>> import cdl_lightning as cdl
    >>> cdl.sparse_encode([[3.0, 0.5, -2.0]], np.eye(3), cdl.Lasso(alpha=1.0)).round(3)
    array([[ 2.,  0., -1.]])

    Args:
        alpha: In the units of x. It equals the ``alpha`` of scikit-learn's ``sparse_encode``
            and ``DictionaryLearning``, and that of its ``linear_model.Lasso`` times the number of
            features.
        non_negative: Keep every coefficient at or above zero.
        max_iter: The most changes of a row's support; by default enough for any usual path.
        l2: Above 0 this is the elastic net, in which like atoms share their values.
        weights: One for each atom, by default 1. An atom of weight 0 is not penalised.
    """

    alpha: float = 0.1
    non_negative: bool = False
    max_iter: int | None = None
    _: KW_ONLY
    l2: float = 0.0
    weights: Sequence[float] | None = None
    needs_unit_atoms = False

    def __post_init__(self) -> None:
        self.alpha = checks.positive("alpha", self.alpha)
        self.l2 = checks.within("l2", self.l2)
        if isinstance(self.non_negative, float):
            raise ValueError(f"the second argument is non_negative: give l2={self.non_negative}")
        self.non_negative = bool(checks.one_of("non_negative", self.non_negative, False, True))
        if self.max_iter is not None:
            self.max_iter = checks.whole("max_iter", self.max_iter)
        if self.weights is not None:
            self.weights = _checked_weights(self.weights)

    def check(self, n_features: int, n_atoms: int) -> None:
        if self.weights is not None and len(self.weights) != n_atoms:
            raise ValueError(f"there are {len(self.weights)} weights, but n_atoms={n_atoms}")

    def for_atoms(self, atom_indices: Tensor, n_atoms: int) -> Self:
        if self.weights is None:
            return self
        return replace(self, weights=[self.weights[atom] for atom in atom_indices.tolist()])

    def penalties(self, codes: Codes) -> Tensor:
        sizes = codes.values.abs()
        if self.weights is not None:
            sizes = sizes * torch.tensor(self.weights, dtype=sizes.dtype).to(sizes)[codes.indices]
        return self.alpha * sizes.sum(1) + self.l2 / 2 * codes.values.square().sum(1)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        refuse_complex("Lasso", signals, atoms)
        self.check(atoms.shape[1], len(atoms))
        penalty = _Penalty(self.alpha, self.non_negative, self.l2, self.weights)
        codes = _follow_path(signals, atoms, mask, penalty, self.max_iter)
        return with_gradient(codes, signals, atoms, mask, self._curvature if self.l2 else None)

    def _curvature(self, codes: Codes) -> Tensor:
        return torch.diag_embed(torch.full_like(codes.values, self.l2))


def _checked_weights(weights: object) -> tuple[float, ...]:
    """As plain numbers, which a model file and a checkpoint can hold."""
    values = as_tensor(weights, torch.float64).detach()
    if values.ndim != 1:
        raise ValueError(f"weights must have one number for each atom, got {tuple(values.shape)}")
    invalid = (~((values >= 0) & values.isfinite())).nonzero()
    if len(invalid):
        atom = int(invalid[0])
        raise ValueError(
            f"weights must be finite and not negative, but atom {atom} has {float(values[atom]):g}"
        )
    return tuple(values.tolist())


@dataclass
class BasisPursuit(Coder):
    """Minimises ``||z||_1`` subject to ``z D = x`` on the visible entries: the lasso as alpha -> 0.

    Choose it to recover the code of a signal that has no noise.

    >>> import cdl_lightning as cdl
    >>> atoms = [[1.0, 0.0], [0.0, 1.0], [0.6, 0.8]]
    >>> cdl.sparse_encode([[4.0, 4.0]], atoms, cdl.BasisPursuit()).round(3)
    array([[1., 0., 5.]])

    Args:
        max_iter: The most changes of a row's support; by default enough for any usual path.
    """

    max_iter: int | None = None
    needs_unit_atoms = False

    def __post_init__(self) -> None:
        if self.max_iter is not None:
            self.max_iter = checks.whole("max_iter", self.max_iter)

    def __call__(self, signals: Tensor, atoms: Tensor, mask: Tensor | None = None) -> Codes:
        refuse_complex("BasisPursuit", signals, atoms)
        # The kernel's margins suit atoms of about length 1, and a common weight changes no code.
        scale = _length_as_power_of_two(atoms)
        penalty = _Penalty(alpha=0.0, weights=None if scale == 1 else [scale] * len(atoms))
        codes = _follow_path(signals, atoms, mask, penalty, self.max_iter)

        x = signals.detach()
        residual = codes.residual(x, mask, atoms.detach())
        n_inexact = int((residual.norm(dim=1) > _EXACT_CODE_ERROR * x.norm(dim=1)).sum())
        if n_inexact:
            warnings.warn(
                f"basis pursuit did not converge to an exact code for {n_inexact} of {len(x)} "
                "rows: if the atoms do not span them, use Lasso",
                ConvergenceWarning,
                stacklevel=2,
            )
        return with_gradient(codes, signals, atoms, mask)


def _length_as_power_of_two(atoms: Tensor) -> float:
    """About the longest atom's length, or 1 if all are zero. Dividing by it rounds nothing."""
    # The squares of a float32 may lie outside its range.
    lengths = torch.linalg.vector_norm(atoms.detach().cpu(), dim=1, dtype=torch.float64)
    return 2.0 ** round(math.log2(float(lengths.max()) or 1))


@untraced
def _follow_path(
    signals: Tensor, atoms: Tensor, mask: Tensor | None, penalty: _Penalty, max_iter: int | None
) -> Codes:
    """The codes with no gradient, and a warning if some did not converge.

    They are found on the CPU, and returned on the signals' device. With the weights w, the values
    ``u = w z`` solve a plain lasso on the atoms ``D / w``, whose l2 is ``l2 / w^2``.
    """
    from cdl_lightning.kernels.lasso_cpu import lasso

    x = signals.detach().cpu().contiguous()
    dictionary = atoms.detach().cpu().contiguous()
    cpu_mask = None if mask is None else mask.cpu()
    if max_iter is None:
        n_slots = len(atoms) if penalty.l2 else min(atoms.shape)
        max_iter = _CHANGES_PER_SLOT * n_slots + _EXTRA_CHANGES

    ridges = torch.full((len(atoms),), penalty.l2, dtype=torch.float64)
    weights = None
    if penalty.weights is not None:
        weights = torch.tensor(penalty.weights, dtype=torch.float64)
        least_weight = min((weight for weight in penalty.weights if weight > 0), default=1)
        weights.clamp_min_(_ZERO_WEIGHT * least_weight)
        dictionary = dictionary / weights[:, None]
        ridges /= weights**2

    def solve(dtype: torch.dtype) -> tuple[Codes, int]:
        return lasso(
            x.to(dtype),
            dictionary.to(dtype),
            cpu_mask,
            l2=ridges.to(dtype),
            alpha=penalty.alpha,
            non_negative=penalty.non_negative,
            max_iter=max_iter,
        )

    # float32 serves most paths. Those that end at alpha = 0, or fail their check, need float64.
    tries_float32 = x.dtype == torch.float32 and penalty.alpha > 0 and _suit_float32(dictionary)
    codes, n_failed = solve(torch.float32 if tries_float32 else torch.float64)
    if n_failed and tries_float32:
        codes, n_failed = solve(torch.float64)
    warn_of_failures(n_failed, len(x), max_iter)

    values = codes.values if weights is None else codes.values / weights.take(codes.indices)
    return Codes(codes.indices.to(signals.device), values.to(signals), len(atoms))


def _suit_float32(atoms: Tensor) -> bool:
    """Whether the lengths of the atoms that are not zero are alike enough for float32."""
    lengths = torch.linalg.vector_norm(atoms, dim=1).numpy()
    return lengths.max() <= _MOST_FLOAT32_SPREAD * lengths[lengths > 0].min(initial=math.inf)


def warn_of_failures(n_failed: int, n_rows: int, max_iter: int) -> None:
    if n_failed:
        warnings.warn(
            f"the l1 solver did not converge for {n_failed} of {n_rows} rows within "
            f"max_iter={max_iter}; raise it, or alpha",
            ConvergenceWarning,
            stacklevel=5,
        )
